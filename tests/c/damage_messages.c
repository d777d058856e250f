/*
 * Linked into a daemon, it damages the chunks that the daemon sends, by either transport. $DAMAGE
 * is a word and a number, N, and every Nth chunk is hit:
 *
 *   repeat, truncate, cut_header, lengthen, overrun, rekey, resource, garble
 *               such a copy goes first, and then the chunk itself
 *   replace     only a truncated copy goes
 *   fail        the send fails
 *   disconnect  the shipper's sockets are shut down, with the chunk half sent
 *   stale       the data of the last such message goes instead; this hits rows, and probes too
 *   hold        N is ignored: while the file $DAMAGE_FILE exists, one receipt goes for each byte
 *
 * With $DAMAGE_TRACE, each chunk adds a line to that file: how many chunks its parcel has.
 */
#include "proto/wire.h"
#include "server/transports/transport.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define COPIES 64
#define MOST_DESCRIPTORS 1024

/* NOLINTNEXTLINE(bugprone-reserved-identifier): the linker gives these names. */
__typeof__(xpd_endpoint_send) __real_xpd_endpoint_send, __wrap_xpd_endpoint_send;

/* A daemon with only TCP has one shipper, so these need no lock. */
static bool sockets[MOST_DESCRIPTORS];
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

/* Only a transport sends on the shipper's thread, so these find its sockets. */
ssize_t sendmsg(int fd, const struct msghdr *message, int flags)
{
    if (is_shipper && fd < MOST_DESCRIPTORS)
        sockets[fd] = true;
    return syscall(SYS_sendmsg, fd, message, flags);
}

ssize_t send(int fd, const void *buf, size_t n, int flags)
{
    struct iovec all = {(void *)buf, n};
    return sendmsg(fd, &(struct msghdr){.msg_iov = &all, .msg_iovlen = 1}, flags);
}

static void disconnect(void)
{
    for (int fd = 0; fd < MOST_DESCRIPTORS; fd++) {
        if (sockets[fd])
            shutdown(fd, SHUT_RDWR);
        sockets[fd] = false;
    }
}

static void ignore(xpd_completion_t *transfer, bool ok)
{
    (void)transfer, (void)ok;
}

static void send_copy(xpd_endpoint_t *endpoint, const xpd_wire_header_t *original,
                      const xpd_bytes_t *data, xpd_send_mode_t mode)
{
    static xpd_completion_t ignored = {ignore};
    static struct {
        xpd_wire_header_t header;
        char data[XPD_PIECE_BYTES + 8];
    } copies[COPIES];
    static unsigned next;
    xpd_wire_header_t *header = &copies[next % COPIES].header;
    size_t bytes = data->bytes;
    char *copy = memcpy(copies[next++ % COPIES].data, data->at, bytes);
    *header = *original;
    header->mark = 0;
    if (!is("repeat")) /* So that a copy which was not dropped would show in the results. */
        memset(copy, 0xff, bytes);
    bytes -= is("truncate") || is("replace") ? 1 : 0;
    bytes += is("lengthen") ? 8 : 0;
    header->offset += is("overrun") ? (uint64_t)1 << 40 : 0;
    header->key += is("rekey");
    header->source += is("resource") ? XPD_MAX_RANKS : 0;
    __real_xpd_endpoint_send(endpoint, header, sizeof *header - (is("cut_header") ? 8 : 0),
                             &(xpd_bytes_t){copy, .bytes = bytes}, mode, &ignored);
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
    FILE *file = header->kind == XPD_WIRE_PIECE ? fopen(variable("DAMAGE_TRACE"), "ae") : NULL;
    if (!file)
        return;
    fprintf(file, "%u\n", header->pieces);
    fclose(file);
}

static xpd_bytes_t stale_data(const xpd_wire_header_t *header, const xpd_bytes_t *data)
{
    static char copies[COPIES][XPD_PIECE_BYTES];
    static unsigned last;
    if (header->kind != XPD_WIRE_PROBE && (header->kind != XPD_WIRE_PIECE || !header->section))
        return *data;
    if (is_next_in_turn())
        return (xpd_bytes_t){copies[last % COPIES], .bytes = data->bytes};
    memcpy(copies[++last % COPIES], data->at, data->bytes);
    return *data;
}

/* NOLINTNEXTLINE(bugprone-reserved-identifier) */
void __wrap_xpd_endpoint_send(xpd_endpoint_t *endpoint, const void *header, size_t header_bytes,
                              const xpd_bytes_t *data, xpd_send_mode_t mode,
                              xpd_completion_t *transfer)
{
    const xpd_wire_header_t *ours = header;
    is_shipper = true;
    trace(ours);
    if (is("hold") && ours->kind == XPD_WIRE_RECEIPT && !may_send_receipt()) {
        transfer->done(transfer, true);
        return;
    }
    const xpd_bytes_t sent = is("stale") ? stale_data(ours, data) : *data;
    /* Garbled rows cannot be told from good ones, and one manifest must be the whole parcel. */
    bool hit = ours->kind == XPD_WIRE_PIECE && !is("hold") && !is("stale") &&
               (!is("garble") || ours->pieces == 1) && is_next_in_turn();
    if (hit && !is("disconnect") && !is("fail"))
        send_copy(endpoint, ours, data, mode);
    if (hit && (is("fail") || is("replace")))
        transfer->done(transfer, is("replace"));
    else
        __real_xpd_endpoint_send(endpoint, header, header_bytes, &sent, mode, transfer);
    if (hit && is("disconnect"))
        disconnect();
}
