/* The bytes of a pool's request or answer. Once filled, any thread may hold and read them. */
#ifndef XPD_SERVER_PAYLOAD_H
#define XPD_SERVER_PAYLOAD_H

#include <stdatomic.h>
#include <stddef.h>

typedef struct {
    atomic_uint references;
    size_t bytes, room;
    max_align_t data[];
} xpd_payload_t;

/* NULL for want of memory. */
xpd_payload_t *xpd_payload_new(size_t bytes);
/* Both take NULL. */
xpd_payload_t *xpd_payload_hold(xpd_payload_t *payload);
void xpd_payload_release(xpd_payload_t *payload);
/* Frees those that are kept for reuse. */
void xpd_payloads_trim(void);

#endif
