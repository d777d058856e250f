/*
 * Preloaded into a daemon, it damages the chunks that the daemon sends. $DAMAGE is a word and a
 * number, N, and every Nth chunk is hit:
 *
 *   repeat, truncate, cut_header, lengthen, overrun, rekey, regenerate, resource, garble
 *               such a copy goes first, and then the chunk itself
 *   replace     only a truncated copy goes
 *   fail        the send fails
 *   disconnect  the daemon's UCX sockets are shut down, with the chunk half sent
 *   stale       the data of the last such message goes instead; this hits rows, and probes too
 *   hold        N is ignored: while the file $DAMAGE_FILE exists, one receipt goes for each byte
 *
 * With $DAMAGE_TRACE, each chunk adds a line to that file: how many chunks its parcel has.
 */
#include "proto/wire.h"

#include <dlfcn.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <ucp/api/ucp.h>

#define COPIES 64
#define MOST_DESCRIPTORS 1024

typedef ucs_status_ptr_t send_t(ucp_ep_h, unsigned, const void *, size_t, const void *, size_t,
                                const ucp_request_param_t *);

/* A daemon with only TCP has one shipper, so these need no lock. */
static send_t *real_send;
static bool ucx_sockets[MOST_DESCRIPTORS];
static _Thread_local bool is_shipper;

static const char *variable(const char *name)
{
    const char *value = getenv(name);
    return value ? value : "";
}

static bool is(const char *word)
{
    const char *damage = variable("DAMAGE");
    return strncmp(damage, word, strlen(word)) == 0 && damage[strlen(word)] == ' ';
}

static bool is_next_in_turn(void)
{
    static long chunks;
    const char *damage = variable("DAMAGE");
    if (++chunks < strtol(damage + strcspn(damage, " "), NULL, 10))
        return false;
    chunks = 0;
    return true;
}

/* Only UCX sends on the shipper's thread, so this finds its sockets. */
ssize_t send(int fd, const void *buf, size_t n, int flags)
{
    if (is_shipper && fd < MOST_DESCRIPTORS)
        ucx_sockets[fd] = true;
    return sendto(fd, buf, n, flags, NULL, 0);
}

static void disconnect(void)
{
    for (int fd = 0; fd < MOST_DESCRIPTORS; fd++) {
        if (ucx_sockets[fd])
            shutdown(fd, SHUT_RDWR);
        ucx_sockets[fd] = false;
    }
}

static void send_copy(ucp_ep_h endpoint, unsigned id, const xpd_wire_header_t *original,
                      const void *data, size_t bytes)
{
    static struct {
        xpd_wire_header_t header;
        char data[XPD_CHUNK_BYTES + 8];
    } copies[COPIES];
    static unsigned next;
    xpd_wire_header_t *header = &copies[next % COPIES].header;
    char *copy = memcpy(copies[next++ % COPIES].data, data, bytes);
    *header = *original;
    header->mark = 0;
    if (!is("repeat")) /* So that a copy which was not dropped would show in the results. */
        memset(copy, 0xff, bytes);
    bytes -= is("truncate") || is("replace") ? 1 : 0;
    bytes += is("lengthen") ? 8 : 0;
    header->offset += is("overrun") ? (uint64_t)1 << 40 : 0;
    header->key += is("rekey");
    header->generation -= is("regenerate");
    header->source += is("resource") ? XPD_MAX_RANKS : 0;
    const ucp_request_param_t eager = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                       .flags = UCP_AM_SEND_FLAG_EAGER};
    void *request = real_send(endpoint, id, header, sizeof *header - (is("cut_header") ? 8 : 0),
                              copy, bytes, &eager);
    if (UCS_PTR_IS_PTR(request))
        ucp_request_free(request);
}

static bool may_send_receipt(void)
{
    static off_t sent;
    struct stat file;
    if (stat(variable("DAMAGE_FILE"), &file) != 0)
        return true;
    bool may = sent < file.st_size;
    sent += may;
    return may;
}

static void trace(const xpd_wire_header_t *header)
{
    FILE *file = header->kind == XPD_WIRE_CHUNK ? fopen(variable("DAMAGE_TRACE"), "ae") : NULL;
    if (!file)
        return;
    fprintf(file, "%u\n", header->chunks);
    fclose(file);
}

static const void *stale_data(const xpd_wire_header_t *header, const void *data, size_t bytes)
{
    static char copies[COPIES][XPD_CHUNK_BYTES];
    static unsigned last;
    if (header->kind != XPD_WIRE_PROBE && (header->kind != XPD_WIRE_CHUNK || !header->section))
        return data;
    if (is_next_in_turn())
        return copies[last % COPIES];
    memcpy(copies[++last % COPIES], data, bytes);
    return data;
}

ucs_status_ptr_t ucp_am_send_nbx(ucp_ep_h ep, unsigned id, const void *header, size_t header_length,
                                 const void *buffer, size_t count, const ucp_request_param_t *param)
{
    const xpd_wire_header_t *ours = header;
    is_shipper = true;
    if (!real_send)
        *(void **)&real_send = dlsym(RTLD_NEXT, "ucp_am_send_nbx");
    trace(ours);
    if (is("hold") && ours->kind == XPD_WIRE_RECEIPT && !may_send_receipt())
        return NULL;
    if (is("stale"))
        return real_send(ep, id, header, header_length, stale_data(ours, buffer, count), count,
                         param);
    /* Garbled rows cannot be told from good ones, and one manifest must be the whole parcel. */
    bool hit = ours->kind == XPD_WIRE_CHUNK && !is("hold") &&
               (!is("garble") || ours->chunks == 1) && is_next_in_turn();
    if (hit && is("fail"))
        return UCS_STATUS_PTR(UCS_ERR_IO_ERROR);
    if (hit && !is("disconnect"))
        send_copy(ep, id, ours, buffer, count);
    if (hit && is("replace"))
        return NULL;
    void *request = real_send(ep, id, header, header_length, buffer, count, param);
    if (hit && is("disconnect"))
        disconnect();
    return request;
}
