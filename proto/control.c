#include "proto/control.h"

#include "base/error.h"
#include "base/wait.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define OPERATION_TEXT 128

static const char *describe(int64_t signature, int64_t origin, char text[OPERATION_TEXT])
{
    uint32_t format = signature >> 4 & 15, mode = signature >> 8 & 255;
    if ((signature & 15) == XPD_KIND_BARRIER)
        return "a barrier";
    if ((signature & 15) == XPD_KIND_EXCHANGE)
        return "an exchange";
    if ((signature & 15) == XPD_KIND_ALL_REDUCE) {
        snprintf(text, OPERATION_TEXT, "an all-reduce (%s of %" PRId64 " %s elements)",
                 mode == XPD_REDUCE_MAX ? "max" : "sum", origin,
                 format <= XPD_FP32 ? xpd_dtype_names[format] : "unknown");
        return text;
    }
    if ((signature & 15) == XPD_KIND_COMBINE) {
        snprintf(text, OPERATION_TEXT, "%s combine of dispatch %" PRId64 "%s",
                 mode & XPD_JOB_UNFOLDED ? "an unfolded" : "a folded", origin,
                 mode & XPD_JOB_IN_PLACE ? " in place" : "");
        return text;
    }
    int length = mode & XPD_JOB_REPEAT
                     ? snprintf(text, OPERATION_TEXT, "a repeat of dispatch %" PRId64, origin)
                     : snprintf(text, OPERATION_TEXT, "a dispatch");
    snprintf(text + length, (size_t)(OPERATION_TEXT - length), " (%s rows, %u scale words)",
             format <= XPD_FORMAT_PREQUANTISED ? xpd_format_names[format] : "unknown",
             (uint32_t)signature >> 16);
    return text;
}

static xpd_status_t explain_size(const xpd_fault_t *fault, uint32_t rank, uint32_t number,
                                 uint32_t sent, uint32_t expected)
{
    return xpd_fail(fault->status,
                    "ranks disagree at epoch %" PRIu64 ": send %u from rank %" PRId64
                    " to rank %u has %u bytes, but its receive has %u",
                    fault->epoch, number, fault->values[0], rank, sent, expected);
}

/* An exchange's origin is its number of moves above the size of the first. */
static xpd_status_t explain_exchange(const xpd_fault_t *fault, uint32_t rank)
{
    uint64_t theirs = (uint64_t)fault->values[2], ours = (uint64_t)fault->values[4];
    if (theirs >> 32 == ours >> 32)
        return explain_size(fault, rank, 0, (uint32_t)theirs, (uint32_t)ours);
    return xpd_fail(fault->status,
                    "ranks disagree at epoch %" PRIu64 ": the sends from rank %" PRId64
                    " to rank %u number %" PRIu64 ", but their receives number %" PRIu64,
                    fault->epoch, fault->values[0], rank, theirs >> 32, ours >> 32);
}

static const char *tag_text(int64_t tags, bool theirs, char text[OPERATION_TEXT])
{
    snprintf(text, OPERATION_TEXT, " with tag %d", (int32_t)((uint64_t)tags >> (theirs ? 32 : 0)));
    return tags ? text : "";
}

static xpd_status_t explain_mismatch(const xpd_fault_t *fault, uint32_t rank)
{
    const int64_t *v = fault->values;
    char theirs[OPERATION_TEXT], ours[OPERATION_TEXT], tags[2][OPERATION_TEXT];
    bool same_tag = (uint64_t)v[5] >> 32 == (uint32_t)v[5];
    if (v[1] == XPD_KIND_EXCHANGE && v[3] == XPD_KIND_EXCHANGE && same_tag)
        return explain_exchange(fault, rank);
    return xpd_fail(fault->status,
                    "ranks disagree at epoch %" PRIu64 ": rank %u runs %s%s, but rank %" PRId64
                    " runs %s%s",
                    fault->epoch, rank, describe(v[3], v[4], ours), tag_text(v[5], false, tags[0]),
                    v[0], describe(v[1], v[2], theirs), tag_text(v[5], true, tags[1]));
}

xpd_status_t xpd_fault_explain(const xpd_fault_t *fault, const xpd_shape_t *shape, uint32_t rank)
{
    const int64_t *v = fault->values;
    switch (fault->kind) {
    case XPD_FAULT_SEND_SIZE:
        return explain_size(fault, rank, (uint32_t)v[1], (uint32_t)v[2], (uint32_t)v[3]);
    case XPD_FAULT_MISMATCH:
        return explain_mismatch(fault, rank);
    case XPD_FAULT_DROPPED:
        return xpd_fail(fault->status,
                        "rank %" PRId64 " dropped rows of rank %u, for which its capacity had no "
                        "room, so their tokens are NaN",
                        v[0], rank);
    case XPD_FAULT_MASKED:
        return xpd_fail(fault->status,
                        "rank %u was masked: rank %" PRId64 " has gone on without it", rank, v[0]);
    case XPD_FAULT_OUTGROWN:
        return xpd_fail(fault->status,
                        "rank %u replayed a graph with arrays for %" PRId64 " local experts, but a "
                        "readmit has given it %" PRId64 "; capture it again after such a readmit",
                        rank, v[0], v[1]);
    case XPD_FAULT_BAD_ID:
        return xpd_fail(fault->status,
                        "on rank %u, ids[%" PRId64 "][%" PRId64 "] is %" PRId64
                        ", but must be -1 or from 0 to %u",
                        rank, v[0], v[1], v[2], shape->experts - 1);
    case XPD_FAULT_CAPACITY:
        return xpd_fail(fault->status,
                        "rank %u receives %" PRId64 " rows%s, but the capacity is %" PRId64, rank,
                        v[0], v[2] == XPD_LAYOUT_BY_EXPERT_PADDED ? " for one expert" : "", v[1]);
    default:
        return xpd_fail(fault->status, "epoch %" PRIu64 " failed on rank %u: %s", fault->epoch,
                        rank, xpd_status_name(fault->status));
    }
}

void xpd_control_fail(xpd_control_t *control, const xpd_fault_t *fault)
{
    xpd_fault_t *failure = &control->failure;
    if (xpd_acquire(&failure->status))
        return;
    failure->kind = fault->kind;
    failure->epoch = fault->epoch;
    memcpy(failure->values, fault->values, sizeof failure->values);
    /* Pairs with the library's acquire of the status, publishing the fields above. */
    xpd_release(&failure->status, fault->status);
}

void xpd_control_abort(xpd_control_t *control, uint64_t from)
{
    uint64_t seen = 0;
    /* Pairs with the acquire in waiting kernels and in the library, publishing the cause. */
    for (int tries = 0; tries < 4 && (seen == 0 || from < seen);
         tries++) /* A client may scribble. */
        if (__atomic_compare_exchange_n(&control->abort_from, &seen, from, false, __ATOMIC_RELEASE,
                                        __ATOMIC_RELAXED))
            return;
}

void xpd_control_ring(xpd_control_t *control)
{
    /* Pairs with the executor's acquire, which comes before it looks for work. */
    __atomic_fetch_add(&control->doorbell, 1, __ATOMIC_SEQ_CST);
    xpd_wake(&control->doorbell);
}
