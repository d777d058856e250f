/* How kernels wait and report trouble. They never trap. Reports are kept out of the hot code. */
#pragma once

#include "kernels/collective.h"
#include "kernels/cuda/warp.cuh"

#define XPD_COLD static __device__ __noinline__

XPD_INLINE xpd_state_t *state_of(const xpd_view_t &view)
{
    return (xpd_state_t *)view.state;
}

XPD_INLINE xpd_control_t *control_of(const xpd_view_t &view)
{
    return (xpd_control_t *)view.control;
}

/* Keeps an earlier fault that the library has not taken yet. */
XPD_INLINE void write_fault(xpd_fault_t *to, const xpd_fault_t &fault)
{
    if (load_relaxed(&to->status))
        return;
    to->kind = fault.kind;
    to->epoch = fault.epoch;
    for (int i = 0; i < 7; i++)
        to->values[i] = fault.values[i];
    /* A release pattern for the library's acquire of the status, on the host. */
    fence_system();
    store_relaxed(&to->status, fault.status);
}

/* What the state's `failed` becomes. */
XPD_INLINE uint32_t failure_in(uint64_t epoch)
{
    return (uint32_t)epoch << 1 | 1;
}

/*
 * The daemon's kernels only, after their reads of the input. A ring kernel lets its stream go on
 * once the rank has failed, so what they have read may have been overwritten, and must not count.
 */
XPD_INLINE bool may_have_misread(const xpd_view_t &view)
{
    return view.shape.executor == XPD_EXECUTOR_DAEMON && load_relaxed(&state_of(view)->left);
}

XPD_INLINE void report_failure(const xpd_view_t &view, const xpd_fault_t &fault)
{
    if (atomicCAS(&state_of(view)->failed, 0, failure_in(fault.epoch)) == 0)
        write_fault(&control_of(view)->failure, fault);
}

/* Reads the source's header again, to keep the callers' registers free. */
XPD_COLD void report_mismatch(const xpd_view_t &view, const xpd_job_t &job, uint64_t epoch,
                              uint32_t slot, uint32_t source, uint64_t origin)
{
    const xpd_header_t *theirs = &xpd_inbox_from(&view, slot, source)->header;
    report_failure(view,
                   xpd_mismatch(epoch, source, load_record(&theirs->signature),
                                load_record(&theirs->contents).origin, job.signature, origin));
}

XPD_COLD void report_tokens(const xpd_view_t &view, uint64_t epoch, uint32_t source,
                            uint32_t tokens, uint32_t most)
{
    report_failure(view, {XPD_ERR_MISMATCH, XPD_FAULT_TOKENS, epoch, {source, tokens, most}});
}

/* `kind` is XPD_FAULT_BAD_ID, XPD_FAULT_CAPACITY or XPD_FAULT_DROPPED, and the values are its. */
XPD_COLD void report_skipped(const xpd_view_t &view, uint64_t epoch, uint32_t kind, uint32_t first,
                             uint32_t second, int64_t third, uint32_t fourth = 0)
{
    uint32_t status = kind == XPD_FAULT_BAD_ID ? XPD_ERR_INVALID : XPD_ERR_CAPACITY;
    if (atomicExch((unsigned long long *)&state_of(view)->skipped, epoch) != epoch)
        write_fault(&control_of(view)->skipped,
                    {status, kind, epoch, {first, second, third, fourth}});
}

XPD_INLINE void report_abort(const xpd_view_t &view, uint64_t epoch)
{
    uint32_t status = load_relaxed(&control_of(view)->cause_status);
    report_failure(view, {status ? status : XPD_ERR_RANK_LOST, XPD_FAULT_ABORTED, epoch, {}});
}

/* Polls between two looks for a failure: some 65 us. */
constexpr uint32_t POLLS_PER_LOOK = 256;
/* In place of the polls, for a wait that no other block shares. */
constexpr uint32_t ALONE = 0;

/*
 * Whether this look may read host memory. Reads of one line there queue, for over 1 us each, and a
 * block in that queue cannot see its flag. So the blocks take turns, and tell each other.
 */
XPD_COLD bool has_turn(uint32_t polls)
{
    return polls == ALONE || (polls / POLLS_PER_LOOK - 1) % gridDim.x == blockIdx.x;
}

/* A look. The daemon sees for itself whom the rank awaits, except `for_slot`. */
XPD_COLD bool must_abort(const xpd_view_t &view, uint64_t epoch, uint32_t polls,
                         bool for_slot = false)
{
    xpd_control_t *control = control_of(view);
    if (load_relaxed(&state_of(view)->failed))
        return true;
    if (!has_turn(polls))
        return false;
    store_relaxed(&control->waited, (uint32_t)clock_ns());
    if (for_slot)
        store_relaxed(&control->held_epoch, epoch);
    /* An acquire pattern for the daemon's or the library's release, after the cause. */
    if (!xpd_lacks(load_acquire(&control->abort_from), epoch))
        return false;
    report_abort(view, epoch);
    return true;
}

/* Waits until *word has reached `value`, as an acquire pattern. Returns false if it gives up. */
template <class Word>
XPD_INLINE bool await(const xpd_view_t &view, uint64_t epoch, const Word *word, Word value)
{
#pragma unroll 1
    for (uint32_t polls = 1; load_acquire(word) < value; polls++)
        if (polls % POLLS_PER_LOOK == 0 && must_abort(view, epoch, polls))
            return false;
    return true;
}

XPD_INLINE void fill(uint64_t array, uint64_t bytes, uint8_t value, uint32_t threads)
{
#pragma unroll 1
    for (uint64_t i = threadIdx.x; array && i < bytes; i += threads)
        ((uint8_t *)array)[i] = value;
}

/* The caller's stream may now overwrite them, and a daemon that is frozen or away tells nobody. */
XPD_INLINE void withdraw_rows(const xpd_view_t &view)
{
    for_lanes(view.locals, [&](uint32_t vrank) {
        store_relaxed(&xpd_board_inbox(&view, vrank, 0, view.rank)->withdrawn, 1U);
    });
    fence_system(); /* A release pattern for has_withdrawn(). */
}

/* After the reads of a neighbour's rows in place. */
XPD_INLINE uint32_t has_withdrawn(const xpd_view_t &view, uint32_t rank)
{
    return load_relaxed(&xpd_inbox_from(&view, 0, rank)->withdrawn);
}

/*
 * A failed collect must not leave an earlier step's values, or half of its own, for a caller who
 * has long gone on. Each block that learns of the failure overwrites the whole output, after its
 * own stores. So blocks need no order among them.
 *
 * For the block's first `threads`. A dispatch gets no rows, and other outputs all ones: NaN.
 */
XPD_COLD void spoil(const xpd_view_t &view, const xpd_job_t &job, uint32_t threads)
{
    uint64_t rows = job.at[XPD_ARG_OUT_ROWS];
    __syncwarp();
    fence_gpu(); /* After `failed` is set: see share_failure(). */
    if (xpd_job_lends(&job) && view.shape.executor == XPD_EXECUTOR_INLINE)
        withdraw_rows(view);
    if (job.kind == XPD_KIND_DISPATCH) {
        uint64_t id_bytes = job.flags & XPD_JOB_OUT_IDS_64 ? 8 : 4;
        fill(job.at[XPD_ARG_OUT_COUNTS], job.local_experts * sizeof(uint32_t), 0, threads);
        fill(job.at[XPD_ARG_OUT_SOURCE_COUNTS], view.shape.ranks * sizeof(uint32_t), 0, threads);
        fill(job.at[XPD_ARG_OUT_ALL_COUNTS], xpd_count_shares(&view) * sizeof(uint32_t), 0,
             threads);
        fill(job.at[XPD_ARG_OUT_IDS], id_bytes * job.capacity * job.top_k, 0xff, threads);
    } else if (job.kind == XPD_KIND_COMBINE) {
        fill(rows, (uint64_t)job.tokens * job.row_bytes, 0xff, threads);
        fill(job.at[XPD_ARG_OUT_EXTRA], (uint64_t)job.tokens * job.extra_bytes, 0xff, threads);
    } else if (job.kind == XPD_KIND_ALL_REDUCE) {
        fill(rows, job.out_bytes, 0xff, threads);
    }
#pragma unroll 1
    for (uint32_t i = 0; rows && i < xpd_move_count(&job, XPD_RECEIVES); i++) {
        xpd_move_t move = xpd_move(&view, &job, XPD_RECEIVES, i);
        fill(rows + move.offset, move.bytes, 0xff, threads);
    }
}

/*
 * One warp, after a fence that follows its block's stores. Another block may have given up a wait
 * that this one did not need. Either that shows here, or its spoil() comes after those stores.
 */
XPD_INLINE void share_failure(const xpd_view_t &view, const xpd_job_t &job)
{
    if (__any_sync(ALL_LANES, load_relaxed(&state_of(view)->failed)))
        spoil(view, job, 32);
}
