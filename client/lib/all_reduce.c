/* The public all-reduce, and the barrier, which is an operation with nothing in its parcels. */
#include "client/lib/group.h"

/* A direct pass reads ranks - 2 more vectors than two steps do. This much costs about a pass. */
#define SPARE_TRAFFIC_BYTES (1 << 20)

/* How a call is cut. It depends only on what the ranks agree on. */
typedef struct {
    uint64_t bytes, piece_bytes, pieces;
    bool direct;
} cut_t;

xpd_status_t xpd_tagged_barrier(xpd_group_t *group, int32_t tag, void *stream)
{
    xpd_turn_t turn = {group, stream, .tag = tag};
    XPD_TRY(xpd_end_call(group, xpd_turn_begin(&turn, 1)));
    xpd_status_t status = xpd_turn_run(&turn, (xpd_job_t){.kind = XPD_KIND_BARRIER});
    return xpd_end_call(group, xpd_turn_end(&turn, status));
}

xpd_status_t xpd_barrier(xpd_group_t *group, void *stream)
{
    return xpd_tagged_barrier(group, 0, stream);
}

/* All of it is checked here, because a job sees only its piece. */
static xpd_status_t check_call(const xpd_all_reduce_t *call)
{
    XPD_TRY(xpd_check_range("dtype", (int32_t)call->dtype, 0, XPD_FP32));
    XPD_TRY(xpd_check_range("op", (int32_t)call->op, 0, XPD_REDUCE_MAX));
    XPD_TRY(xpd_check_range("count", (int64_t)call->count, 0, INT64_MAX / 4));
    XPD_TRY(xpd_check_range("reserved", call->reserved, 0, 0));
    if (call->count == 0)
        return XPD_OK;
    uint32_t element = xpd_dtype_bytes(call->dtype);
    uint64_t in = (uint64_t)call->in, out = (uint64_t)call->out;
    if (!in || !out)
        return xpd_fail(XPD_ERR_INVALID, "%s is NULL, but %zu elements are needed",
                        in ? "out" : "in", call->count);
    if ((in | out) % element)
        return xpd_fail(XPD_ERR_INVALID, "%s is not aligned to %u bytes",
                        in % element ? "in" : "out", element);
    uint64_t apart = in < out ? out - in : in - out;
    if (apart && apart < call->count * element)
        return xpd_fail(XPD_ERR_INVALID,
                        "in and out overlap, %llu bytes apart; they must be the same or separate",
                        (unsigned long long)apart);
    return XPD_OK;
}

static cut_t cut_call(const xpd_shape_t *shape, const xpd_all_reduce_t *call)
{
    uint64_t room = shape->exchange_bytes & ~15U, ranks = shape->ranks;
    cut_t cut = {.bytes = call->count * xpd_dtype_bytes(call->dtype)};
    /* A rank that was masked between two steps would take its slice with it. */
    cut.direct = ranks <= 2 || xpd_masks(shape) ||
                 cut.bytes <= xpd_smaller(room, SPARE_TRAFFIC_BYTES / (ranks - 2));
    cut.piece_bytes = cut.direct ? room : xpd_smaller(ranks * room, XPD_MAX_EXCHANGE_BYTES);
    /* An empty vector is still an operation, so that a rank with another length finds out. */
    cut.pieces = cut.bytes ? (cut.bytes - 1) / cut.piece_bytes + 1 : 1;
    return cut;
}

static xpd_status_t run_pass(xpd_turn_t *turn, const xpd_all_reduce_t *call, uint32_t pass,
                             uint64_t in, uint64_t in_bytes, uint64_t out, uint64_t out_bytes)
{
    return xpd_turn_run(turn, (xpd_job_t){.kind = XPD_KIND_ALL_REDUCE,
                                          .in_bytes = in_bytes,
                                          .out_bytes = out_bytes,
                                          .dtype = call->dtype,
                                          .reduce = {call->count, call->op, pass},
                                          .at = {[XPD_ARG_ROWS] = in, [XPD_ARG_OUT_ROWS] = out}});
}

/* The first gather can need more staging than the scatter before it, and is too late to refuse. */
static xpd_status_t reserve_staging(const xpd_turn_t *turn, uint64_t out, const cut_t *cut)
{
    xpd_group_t *group = turn->group;
    const xpd_shape_t *shape = &group->extents.shape;
    if (cut->direct || shape->executor == XPD_EXECUTOR_INLINE ||
        xpd_buffer_reference(group, out, cut->bytes))
        return XPD_OK;
    uint32_t piece = (uint32_t)xpd_smaller(cut->bytes, cut->piece_bytes);
    uint64_t bytes = xpd_round_up(piece, XPD_STAGING_ALIGNMENT) +
                     xpd_round_up(xpd_slice(piece, shape->ranks, 0).bytes, XPD_STAGING_ALIGNMENT);
    xpd_staging_t *staging;
    XPD_TRY(xpd_staging_take(group, turn->stream, bytes, bytes, &staging));
    xpd_staging_return(staging);
    return XPD_OK;
}

static xpd_status_t run_pieces(xpd_turn_t *turn, const xpd_all_reduce_t *call, const cut_t *cut)
{
    const xpd_group_t *group = turn->group;
    XPD_TRY(reserve_staging(turn, (uint64_t)call->out, cut));
    for (uint64_t piece = 0; piece < cut->pieces; piece++) {
        uint64_t at = piece * cut->piece_bytes;
        uint64_t in = (uint64_t)call->in + at, out = (uint64_t)call->out + at;
        uint32_t bytes = (uint32_t)xpd_smaller(cut->bytes - at, cut->piece_bytes);
        if (cut->direct) {
            XPD_TRY(run_pass(turn, call, XPD_PASS_DIRECT, in, bytes, out, bytes));
            continue;
        }
        xpd_slice_t own = xpd_slice(bytes, group->extents.shape.ranks, group->rank);
        XPD_TRY(run_pass(turn, call, XPD_PASS_SCATTER, in, bytes, out + own.start, own.bytes));
        XPD_TRY(run_pass(turn, call, XPD_PASS_GATHER, out + own.start, own.bytes, out, bytes));
    }
    return XPD_OK;
}

static xpd_status_t all_reduce(xpd_group_t *group, const xpd_all_reduce_t *call, void *stream)
{
    xpd_all_reduce_t own;
    XPD_TRY(XPD_NEED(group));
    XPD_TRY(XPD_READ_STRUCT(call, &own));
    XPD_TRY(check_call(&own));
    cut_t cut = cut_call(&group->extents.shape, &own);
    xpd_turn_t turn = {group, stream, own.lacking, .tag = own.tag};
    XPD_TRY(xpd_turn_begin(&turn, cut.pieces * (cut.direct ? 1 : 2)));
    return xpd_turn_end(&turn, run_pieces(&turn, &own, &cut));
}

xpd_status_t xpd_all_reduce(xpd_group_t *group, const xpd_all_reduce_t *call, void *stream)
{
    return xpd_end_call(group, all_reduce(group, call, stream));
}
