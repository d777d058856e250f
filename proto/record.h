/*
 * A rank's ring of records, in host memory: one for each operation, by epoch. Stamps are by the
 * rank's own clock. Nothing is ever cleared: a stamp that an operation does not write is left from
 * an earlier turn of the ring, and so lies before `entered_ns`. Only the daemon and its kernels
 * know this layout.
 *
 *   record    xpd_record_t, missed[source rank], experts, rows[local expert]
 */
#ifndef XPD_PROTO_RECORD_H
#define XPD_PROTO_RECORD_H

#include "proto/layout.h"

/* A GPU writes each part with one store, and no fence: the reader bounds what it finds. */
typedef struct {
    struct xpd_entry {
        alignas(16) uint64_t ns;
        uint32_t epoch; /* The low half. */
        uint16_t kind;
        uint16_t held_by; /* The vrank that freed the slot last. */
    } entered;
    struct xpd_publishing {
        alignas(16) uint64_t freed_ns; /* Only if it waited. */
        uint64_t published_ns;
    } publishing;
    uint64_t collecting_ns; /* Only for a half. */
    uint64_t resumed_ns;    /* Only after a count. */
    struct xpd_ending {
        alignas(16) uint64_t ns;
        uint64_t epoch; /* Stored last. */
    } done;
} xpd_record_t;

/* How the host writes a record: its reader may be there at any time, and holds no writer back. */
#define XPD_STAMP(word, value) __atomic_store_n(&(word), value, __ATOMIC_RELAXED)

XPD_INLINE xpd_record_t *xpd_record(const xpd_view_t *view, uint64_t epoch)
{
    return (xpd_record_t *)(view->records +
                            (uint64_t)(((uint32_t)epoch & (view->record_count - 1)) *
                                       view->record_bytes));
}

/*
 * By source: when its parcel was last seen to be missing. With lines, no block knows when the last
 * ends, so the rank's own place has the end of one that moved rows.
 */
XPD_INLINE uint64_t *xpd_missed(xpd_record_t *record)
{
    return (uint64_t *)(record + 1);
}

/* Of a dispatch: the experts that it had on all ranks. */
XPD_INLINE uint32_t *xpd_recorded_experts(const xpd_view_t *view, xpd_record_t *record)
{
    return (uint32_t *)(xpd_missed(record) + view->shape.ranks);
}

/* Of a dispatch, by local expert. */
XPD_INLINE uint32_t *xpd_expert_rows(const xpd_view_t *view, xpd_record_t *record)
{
    return xpd_recorded_experts(view, record) + 1;
}

#endif
