/* Probes: checked messages on a link, outside any group. Only a rail's thread may call these. */
#ifndef XPD_SERVER_SHIPPERS_PROBE_H
#define XPD_SERVER_SHIPPERS_PROBE_H

#include "server/shippers/rail.h"
#include "server/shippers/shippers.h"

#define XPD_PROBE_LEVEL XPD_LEVEL_NORMAL

/* Messages leave from such a buffer and land in one, at the same offset, over and over. */
#define XPD_PROBE_BUFFER_BYTES (4U << 20)

/* probe_buffers.c */
/* Makes the link's buffer if it has none. Returns NULL, with the thread's error, if it cannot. */
const xpd_probe_buffer_t *xpd_probe_buffer(xpd_link_t *link, bool incoming, bool on_gpu);
/* Once the transport has none of the link's transfers. */
void xpd_probe_buffers_free(xpd_link_t *link);
/* Where the header's message lies in a buffer. */
xpd_bytes_t xpd_probe_place(const xpd_probe_buffer_t *buffer, const xpd_wire_header_t *header);
/* The contents follow from the header, and differ from those of every other message. */
void xpd_probe_fill(const xpd_wire_header_t *header, void *data);
/* The same, at its place in either kind of buffer. */
xpd_status_t xpd_probe_write(const xpd_probe_buffer_t *buffer, const xpd_wire_header_t *header);
/* The offset of the first wrong word there, or the length if there is none. */
uint32_t xpd_probe_check(const xpd_probe_buffer_t *buffer, const xpd_wire_header_t *header);

/* probe_answer.c */
xpd_drop_t xpd_probe_land(xpd_link_t *link, const xpd_wire_header_t *header,
                          xpd_arrival_t *arrival);

/* probe_run.c */
/* Sends the next message of the rail's run, if it has one and that is due. Returns whether so. */
bool xpd_probe_serve(xpd_rail_t *rail);
void xpd_probe_take_answer(xpd_link_t *link, const xpd_wire_header_t *header);

#endif
