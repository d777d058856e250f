/* Lands a peer's probe as a chunk would land, checks it and answers. */
#include "server/process.h"
#include "server/shippers/probe.h"

#include <string.h>

static void answer(xpd_link_t *link, const xpd_wire_header_t *probe, uint64_t offset)
{
    xpd_link_send_bare(link, &(xpd_wire_header_t){.kind = XPD_WIRE_ANSWER,
                                                  .key = probe->key,
                                                  .epoch = probe->epoch,
                                                  .offset = offset});
}

static void on_pulled(xpd_completion_t *transfer, bool ok)
{
    xpd_packet_t *packet = (xpd_packet_t *)transfer;
    const xpd_wire_header_t *header = &packet->header;
    const xpd_probe_buffer_t *buffer =
        &packet->link->probe_buffers[true][header->kind == XPD_WIRE_GPU_PROBE];
    if (ok)
        answer(packet->link, header, xpd_probe_check(buffer, header));
    xpd_link_pulled(packet, ok);
}

xpd_drop_t xpd_probe_land(xpd_link_t *link, const xpd_wire_header_t *header, xpd_arrival_t *arrival)
{
    bool on_gpu = header->kind == XPD_WIRE_GPU_PROBE;
    if (header->bytes > XPD_PIECE_BYTES || header->offset > XPD_PROBE_BUFFER_BYTES - header->bytes)
        return XPD_DROP_TOO_LONG;
    if (!header->bytes || header->section > XPD_PIECE_BYTES ||
        (on_gpu ? !arrival->rendezvous : !header->section) ||
        (header->bytes | header->offset | header->section) % sizeof(uint64_t))
        return XPD_DROP_MALFORMED;
    const xpd_probe_buffer_t *buffer = xpd_probe_buffer(link, true, on_gpu);
    if (on_gpu && !buffer) {
        xpd_log("rail %u cannot land peer %s's probe in a GPU: %s", link->rail->index,
                link->peer->card->node, xpd_last_error());
        answer(link, header, XPD_WIRE_NO_GPU);
        return XPD_KEEP;
    }
    xpd_packet_t *packet = buffer && arrival->rendezvous ? xpd_packet_take(link, NULL) : NULL;
    if (!buffer || (arrival->rendezvous && !packet))
        return XPD_DROP_TOO_LONG;
    xpd_bytes_t to = xpd_probe_place(buffer, header);
    if (packet) {
        packet->header = *header;
        packet->transfer.done = on_pulled;
        xpd_link_pull(packet, arrival, &to);
    } else {
        memcpy(to.at, arrival->data, to.bytes);
        answer(link, header, xpd_probe_check(buffer, header));
    }
    return XPD_KEEP;
}
