/* Lands a peer's probe as a chunk would land, checks it and answers. */
#include "server/shippers/probe.h"

#include <string.h>

static void answer(xpd_link_t *link, const xpd_wire_header_t *probe)
{
    const char *data = (const char *)link->probe_buffers[true].at + probe->offset;
    xpd_link_send_bare(link, &(xpd_wire_header_t){.kind = XPD_WIRE_ANSWER,
                                                  .key = probe->key,
                                                  .epoch = probe->epoch,
                                                  .offset = xpd_probe_check(probe, data)});
}

static void on_pulled(xpd_completion_t *transfer, bool ok)
{
    xpd_letter_t *letter = (xpd_letter_t *)transfer;
    if (ok)
        answer(letter->link, &letter->header);
    xpd_link_pulled(letter, ok);
}

xpd_drop_t xpd_probe_land(xpd_link_t *link, const xpd_wire_header_t *header, xpd_arrival_t *arrival)
{
    if (header->bytes > XPD_CHUNK_BYTES || header->offset > XPD_PROBE_BUFFER_BYTES - header->bytes)
        return XPD_DROP_TOO_LONG;
    if (!header->bytes || !header->section || header->section > XPD_CHUNK_BYTES ||
        (header->bytes | header->offset | header->section) % sizeof(uint64_t))
        return XPD_DROP_MALFORMED;
    const xpd_bytes_t *buffer = xpd_probe_buffer(link, true);
    xpd_letter_t *letter = buffer && arrival->rendezvous ? xpd_letter_take(link, NULL) : NULL;
    if (!buffer || (arrival->rendezvous && !letter))
        return XPD_DROP_TOO_LONG;
    xpd_bytes_t to = {(char *)buffer->at + header->offset, header->bytes,
                      .registration = buffer->registration};
    if (letter) {
        letter->header = *header;
        letter->transfer.done = on_pulled;
        xpd_link_pull(letter, arrival, &to);
    } else {
        memcpy(to.at, arrival->data, to.bytes);
        answer(link, header);
    }
    return XPD_KEEP;
}
