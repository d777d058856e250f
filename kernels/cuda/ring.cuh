/* Under the daemon executor, one warp on the caller's stream posts the job and waits for it. */
#pragma once

#include "kernels/cuda/protocol.cuh"

XPD_INLINE void ring(const xpd_view_t &given, const xpd_job_t &job)
{
    await_last_kernel();
    const xpd_view_t &view = latest_view(given);
    if (is_outgrown(view, job))
        return;
    xpd_state_t *state = state_of(view);
    xpd_control_t *control = control_of(view);
    uint64_t entered_ns = clock_ns();
    uint32_t sequence = 0;
    while (lane_id() == 0 && sequence == 0) /* 0 is skipped, as in xpd_next_sequence(). */
        sequence = atomicAdd(&state->posted, 1) + 1;
    sequence = __shfl_sync(ALL_LANES, sequence, 0);

    xpd_ring_cell_t *cell = &control->cells[sequence % XPD_RING_CELLS];
    static_assert(sizeof job == 32 * sizeof(uint64_t), "a word for each lane");
    ((uint64_t *)&cell->job)[lane_id()] = ((const uint64_t *)&job)[lane_id()];
    __syncwarp();
    if (lane_id() != 0)
        return;
    cell->posted_ns = entered_ns;
    __threadfence_system(); /* Pairs with the daemon's acquire of `posted`, on the host. */
    store_relaxed(&cell->posted, sequence);

    /* Pairs with finish(). What follows on the stream sees the outputs once this kernel ends. */
    const uint32_t *done = &state->done[sequence % XPD_RING_CELLS];
    for (uint32_t polls = 1; load_relaxed(done) != sequence; polls++)
        if (polls % POLLS_PER_LOOK == 0 && load_relaxed(&control->failure.status))
            return;
}
