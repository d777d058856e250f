/* How kernels report trouble. They never trap. */
#pragma once

#include "kernels/cuda/warp.cuh"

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
    /* Pairs with the library's acquire of the status, on the host. */
    __threadfence_system();
    store_relaxed(&to->status, fault.status);
}

XPD_INLINE void report_failure(const xpd_view_t &view, const xpd_fault_t &fault)
{
    if (atomicExch(&state_of(view)->failed, 1) == 0)
        write_fault(&control_of(view)->failure, fault);
}

XPD_INLINE void report_skipped(const xpd_view_t &view, const xpd_fault_t &fault)
{
    if (atomicExch((unsigned long long *)&state_of(view)->skipped, fault.epoch) != fault.epoch)
        write_fault(&control_of(view)->skipped, fault);
}

/* Reads host memory, so only a wait that has already been long calls it. */
XPD_INLINE bool must_abort(const xpd_view_t &view, uint64_t epoch)
{
    if (load_relaxed(&state_of(view)->failed))
        return true;
    /* Pairs with the daemon's or the library's release, after the cause. */
    uint64_t from = load_acquire(&control_of(view)->abort_from);
    if (from == 0 || epoch < from)
        return false;
    uint32_t status = load_relaxed(&control_of(view)->cause_status);
    report_failure(view, {status ? status : XPD_ERR_RANK_LOST, XPD_FAULT_ABORTED, epoch, {}});
    return true;
}
