/* How kernels wait and report trouble. They never trap. Reports are kept out of the hot code. */
#pragma once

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
    for (int i = 0; i < 6; i++)
        to->values[i] = fault.values[i];
    /* A release pattern for the library's acquire of the status, on the host. */
    __threadfence_system();
    store_relaxed(&to->status, fault.status);
}

/* What the state's `failed` becomes. */
XPD_INLINE uint32_t failure_in(uint64_t epoch)
{
    return (uint32_t)epoch << 1 | 1;
}

XPD_INLINE void report_failure(const xpd_view_t &view, const xpd_fault_t &fault)
{
    if (atomicCAS(&state_of(view)->failed, 0, failure_in(fault.epoch)) == 0)
        write_fault(&control_of(view)->failure, fault);
}

XPD_COLD void report_mismatch(const xpd_view_t &view, uint64_t epoch, uint32_t source,
                              uint32_t their_signature, int64_t their_origin, uint32_t signature,
                              int64_t origin, int64_t tags)
{
    bool masked = xpd_masks(&view.shape) && their_signature == XPD_SIGNATURE_MASKED;
    report_failure(view, {(uint32_t)(masked ? XPD_ERR_RANK_LOST : XPD_ERR_MISMATCH),
                          (uint32_t)(masked ? XPD_FAULT_MASKED : XPD_FAULT_MISMATCH),
                          epoch,
                          {source, their_signature, their_origin, signature, origin, tags}});
}

/* `kind` is XPD_FAULT_BAD_ID, XPD_FAULT_CAPACITY or XPD_FAULT_DROPPED, and the values are its. */
XPD_COLD void report_skipped(const xpd_view_t &view, uint64_t epoch, uint32_t kind, uint32_t first,
                             uint32_t second, int64_t third)
{
    uint32_t status = kind == XPD_FAULT_BAD_ID ? XPD_ERR_INVALID : XPD_ERR_CAPACITY;
    if (atomicExch((unsigned long long *)&state_of(view)->skipped, epoch) != epoch)
        write_fault(&control_of(view)->skipped, {status, kind, epoch, {first, second, third}});
}

/*
 * Reads host memory, so only a wait that has already been long calls it. `reader` is the seat
 * whose acknowledgement is awaited, or XPD_NONE: who is late with a flag, the daemon sees for
 * itself.
 */
XPD_COLD bool must_abort(const xpd_view_t &view, uint64_t epoch, uint32_t reader)
{
    xpd_control_t *control = control_of(view);
    if (load_relaxed(&state_of(view)->failed))
        return true;
    store_relaxed(&control->waited, (uint32_t)clock_ns());
    if (reader != XPD_NONE) {
        store_relaxed(&control->held_by, reader);
        store_relaxed(&control->held_epoch, epoch);
    }
    /* An acquire pattern for the daemon's or the library's release, after the cause. */
    uint64_t from = load_acquire(&control->abort_from);
    if (from == 0 || epoch < from)
        return false;
    uint32_t status = load_relaxed(&control->cause_status);
    report_failure(view, {status ? status : XPD_ERR_RANK_LOST, XPD_FAULT_ABORTED, epoch, {}});
    return true;
}

/* Reads host memory too. An acquire pattern for the daemon's release, once it has failed that rank.
 */
XPD_INLINE uint64_t masked_from(const xpd_view_t &view, uint32_t rank)
{
    return load_acquire(&control_of(view)->masks.from[rank]);
}

/* Polls between two looks at the abort word: some 100 us. */
constexpr uint32_t POLLS_PER_LOOK = 256;

/*
 * Waits until *word has reached `value`, as an acquire pattern. Returns false if the wait is given
 * up. `missed_ns` gets the time of the last poll that failed, if any: after the loop, a lane has
 * waited for the others too. A reader that is masked is awaited no longer.
 */
template <class Word>
XPD_INLINE bool await(const xpd_view_t &view, uint64_t epoch, const Word *word, Word value,
                      uint32_t reader, uint64_t *missed_ns = nullptr)
{
#pragma unroll 1
    for (uint32_t polls = 1; load_acquire(word) < value; polls++) {
        if (missed_ns)
            *missed_ns = clock_ns();
        if (polls % POLLS_PER_LOOK)
            continue;
        if (xpd_masks(&view.shape) && reader < view.locals &&
            masked_from(view, xpd_seated(&view, reader)))
            break;
        if (must_abort(view, epoch, reader))
            return false;
    }
    return true;
}
