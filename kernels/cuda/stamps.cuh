/* Stamps for the records of operations, and marks. They go to the host, never awaited. */
#pragma once

#include "kernels/cuda/turn.cuh"
#include "proto/record.h"

/* The daemon executor does the waiting for its kernels, and so stamps that itself. */
XPD_INLINE bool stamps_waits(const xpd_view_t &view)
{
    return STAMPS && view.shape.executor == XPD_EXECUTOR_INLINE;
}

/* A source was last seen to be missing at `ns`. For a later chunk, it counts as that much later. */
XPD_INLINE void stamp_missed(const xpd_view_t &view, const Turn &turn, uint32_t chunk,
                             uint32_t source, uint64_t since_ns, uint64_t ns)
{
    if (!ns || source == view.rank || !stamps_waits(view))
        return;
    uint64_t *kept = &state_of(view)->missed[source];
    if (chunk)
        ns = xpd_larger(load_relaxed(kept), turn.entered_ns) + ns - since_ns;
    if (xpd_streams(&view.shape))
        store_relaxed(kept, ns);
    xpd_missed(xpd_record(&view, turn.epoch))[source] = ns;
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
