/* Stamps for the records of operations, and marks. They go to the host, never awaited. */
#pragma once

#include "kernels/cuda/fault.cuh"
#include "proto/record.h"

/* The daemon executor does the waiting for its kernels, and so stamps that itself. */
XPD_INLINE bool stamps_waits(const xpd_view_t &view)
{
    return STAMPS && view.shape.executor == XPD_EXECUTOR_INLINE;
}

XPD_INLINE void stamp_missed(const xpd_view_t &view, uint64_t epoch, uint32_t source, uint64_t ns)
{
    if (ns && source != view.rank)
        xpd_missed(xpd_record(&view, epoch))[source] = ns;
}

/* One thread. */
XPD_INLINE void mark(const xpd_view_t &view, uint32_t label)
{
    await_last_kernel();
    uint64_t ns = clock_ns();
    xpd_state_t *state = state_of(view);
    uint32_t sequence = atomicInc(&state->marks, UINT32_MAX) + 1;
    uint32_t number = atomicInc(&state->spans[xpd_min(label, XPD_MAX_LABELS)], UINT32_MAX) + 1;
    store_record(&control_of(view)->marks[sequence % XPD_MARKS],
                 {ns, xpd_mark_tag(label, number), sequence});
}
