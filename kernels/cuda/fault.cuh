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

/*
 * Reads host memory, so only a wait that has already been long calls it. The daemon sees for itself
 * whom the rank awaits, except `for_slot`.
 */
XPD_COLD bool must_abort(const xpd_view_t &view, uint64_t epoch, bool for_slot = false)
{
    xpd_control_t *control = control_of(view);
    if (load_relaxed(&state_of(view)->failed))
        return true;
    store_relaxed(&control->waited, (uint32_t)clock_ns());
    if (for_slot)
        store_relaxed(&control->held_epoch, epoch);
    /* An acquire pattern for the daemon's or the library's release, after the cause. */
    if (!xpd_lacks(load_acquire(&control->abort_from), epoch))
        return false;
    uint32_t status = load_relaxed(&control->cause_status);
    report_failure(view, {status ? status : XPD_ERR_RANK_LOST, XPD_FAULT_ABORTED, epoch, {}});
    return true;
}

/* Polls between two looks at the abort word: some 100 us. */
constexpr uint32_t POLLS_PER_LOOK = 256;

/*
 * Waits until *word has reached `value`, as an acquire pattern. Returns false if the wait is given
 * up. `missed_ns` gets the time of the last poll that failed, if any.
 */
template <class Word>
XPD_INLINE bool await(const xpd_view_t &view, uint64_t epoch, const Word *word, Word value,
                      bool for_slot = false, uint64_t *missed_ns = nullptr)
{
#pragma unroll 1
    for (uint32_t polls = 1; load_acquire(word) < value; polls++) {
        if (missed_ns)
            *missed_ns = clock_ns();
        if (polls % POLLS_PER_LOOK == 0 && must_abort(view, epoch, for_slot))
            return false;
    }
    return true;
}
