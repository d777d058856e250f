#include "proto/control.h"

#include "base/error.h"
#include "base/wait.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define OPERATION_TEXT 224

/* One side of a mismatch. */
typedef struct {
    uint32_t kind, format, mode, dtype, top_k, hidden, experts, scale_words, extra_bytes;
    int32_t tag;
    uint64_t origin;
} call_t;

static call_t unpack(const int64_t values[3])
{
    uint64_t a = (uint64_t)values[0], b = (uint64_t)values[1];
    return (call_t){a & 15,           a >> 4 & 15,        a >> 8 & 15,         a >> 12 & 15,
                    a >> 16 & 63,     a >> 32 & 0x7ffff,  (uint32_t)(a >> 51), b & 0xffff,
                    b >> 16 & 0xffff, (int32_t)(b >> 32), (uint64_t)values[2]};
}

static const char *dtype_name(const call_t *call)
{
    return call->dtype <= XPD_FP32 ? xpd_dtype_names[call->dtype] : "unknown";
}

static void name_operation(FILE *text, const call_t *call)
{
    const char *place = call->mode & XPD_MODE_IN_PLACE ? " in place" : "";
    if (call->kind == XPD_KIND_ALL_REDUCE) {
        fprintf(text, "%s (%s of %" PRIu64 " %s elements)", xpd_kind_phrases[call->kind],
                call->format == XPD_REDUCE_MAX ? "max" : "sum", call->origin, dtype_name(call));
    } else if (call->kind >= XPD_KIND_BARRIER && call->kind < XPD_KINDS) {
        fputs(xpd_kind_phrases[call->kind], text);
    } else if (call->kind == XPD_KIND_COMBINE) {
        const char *way = call->mode & XPD_MODE_WEIGHTS    ? "the weights of a"
                          : call->mode & XPD_MODE_UNFOLDED ? "an unfolded"
                                                           : "a folded";
        fprintf(text, "%s combine of dispatch %" PRIu64 "%s%s", way, call->origin, place,
                call->format ? " in FP8" : "");
    } else {
        if (call->mode & XPD_MODE_REPEAT)
            fprintf(text, "a repeat of dispatch %" PRIu64, call->origin);
        else
            fputs(xpd_kind_phrases[XPD_KIND_DISPATCH], text);
        fprintf(text, "%s (%s rows, %u scale words)", place,
                call->format < XPD_FORMAT_COUNT ? xpd_format_names[call->format] : "unknown",
                call->scale_words);
    }
}

/* Names the operation, and those parts of its shape in which the other differs. */
static const char *describe(const call_t *call, const call_t *other, char room[OPERATION_TEXT])
{
    FILE *text = fmemopen(room, OPERATION_TEXT, "w");
    if (!text)
        return "an operation";
    name_operation(text, call);
    const struct {
        const char *name;
        uint32_t ours, theirs;
    } parts[] = {{"experts", call->experts, other->experts},
                 {"top_k", call->top_k, other->top_k},
                 {"hidden", call->hidden, other->hidden},
                 {"extra_bytes", call->extra_bytes, other->extra_bytes}};
    bool alike = call->kind == other->kind && call->kind < XPD_KIND_BARRIER;
    for (size_t i = 0; alike && i < sizeof parts / sizeof *parts; i++)
        if (parts[i].ours != parts[i].theirs)
            fprintf(text, " with %s %u", parts[i].name, parts[i].ours);
    if (alike && call->dtype != other->dtype)
        fprintf(text, " with dtype %s", dtype_name(call));
    if (call->tag || other->tag)
        fprintf(text, " with tag %d", call->tag);
    fclose(text);
    return room;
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
    uint64_t theirs = (uint64_t)fault->values[3], ours = (uint64_t)fault->values[6];
    if (theirs >> 32 == ours >> 32)
        return explain_size(fault, rank, 0, (uint32_t)theirs, (uint32_t)ours);
    return xpd_fail(fault->status,
                    "ranks disagree at epoch %" PRIu64 ": the sends from rank %" PRId64
                    " to rank %u number %" PRIu64 ", but their receives number %" PRIu64,
                    fault->epoch, fault->values[0], rank, theirs >> 32, ours >> 32);
}

bool xpd_fault_is_mutual(const xpd_fault_t *fault)
{
    call_t theirs = unpack(fault->values + 1), ours = unpack(fault->values + 4);
    bool in_sizes = theirs.kind == XPD_KIND_EXCHANGE && ours.kind == XPD_KIND_EXCHANGE &&
                    theirs.tag == ours.tag;
    return fault->kind == XPD_FAULT_MISMATCH && !in_sizes;
}

static xpd_status_t explain_mismatch(const xpd_fault_t *fault, uint32_t rank)
{
    call_t theirs = unpack(fault->values + 1), ours = unpack(fault->values + 4);
    char texts[2][OPERATION_TEXT];
    return xpd_fail(fault->status,
                    "ranks disagree at epoch %" PRIu64 ": rank %u runs %s, but rank %" PRId64
                    " runs %s",
                    fault->epoch, rank, describe(&ours, &theirs, texts[0]), fault->values[0],
                    describe(&theirs, &ours, texts[1]));
}

xpd_status_t xpd_fault_explain(const xpd_fault_t *fault, uint32_t rank)
{
    const int64_t *v = fault->values;
    switch (fault->kind) {
    case XPD_FAULT_SEND_SIZE:
        return explain_size(fault, rank, (uint32_t)v[1], (uint32_t)v[2], (uint32_t)v[3]);
    case XPD_FAULT_MISMATCH:
        return (xpd_fault_is_mutual(fault) ? explain_mismatch : explain_exchange)(fault, rank);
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
                        ", but must be -1 or from 0 to %" PRId64,
                        rank, v[0], v[1], v[2], v[3] - 1);
    case XPD_FAULT_TOKENS:
        return xpd_fail(fault->status,
                        "ranks disagree at epoch %" PRIu64 ": rank %" PRId64 " dispatches %" PRId64
                        " tokens, but the call of rank %u has max_tokens %" PRId64,
                        fault->epoch, v[0], v[1], rank, v[2]);
    case XPD_FAULT_CAPACITY:
        return xpd_fail(fault->status,
                        "rank %u receives %" PRId64 " rows%s, but the capacity is %" PRId64, rank,
                        v[0], xpd_layout_is((uint32_t)v[2], XPD_IS_PADDED) ? " for one expert" : "",
                        v[1]);
    default:
        return xpd_fail(fault->status, "epoch %" PRIu64 " failed on rank %u: %s", fault->epoch,
                        rank, xpd_status_name(fault->status));
    }
}

uint64_t xpd_published(const xpd_control_t *control)
{
    uint64_t newest = 0;
    for (int slot = 0; slot < XPD_MAX_DEPTH; slot++) /* Pairs with the kernels' release. */
        newest = xpd_larger(newest, xpd_acquire(&control->progress[slot]));
    return xpd_epoch_at(newest);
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

void xpd_control_warn(xpd_control_t *control, uint64_t from)
{
    if (!xpd_lacks(xpd_acquire(&control->ending_from), from))
        __atomic_store_n(&control->ending_from, from, __ATOMIC_SEQ_CST);
}

void xpd_control_ring(xpd_control_t *control)
{
    /* Pairs with the executor's acquire, which comes before it looks for work. */
    __atomic_fetch_add(&control->doorbell, 1, __ATOMIC_SEQ_CST);
    xpd_wake(&control->doorbell);
}
