/* Under the daemon executor, the caller's stream stages rows, posts the job and waits for it. */
#pragma once

#include "kernels/cuda/protocol.cuh"

/* Returns false if the rank has failed first. */
XPD_INLINE bool await_done(const xpd_view_t &view, uint32_t sequence)
{
    /* An acquire pattern for finish(). This kernel's end carries it to the rest of the stream. */
    const uint32_t *done = &state_of(view)->done[sequence % XPD_RING_CELLS];
    for (uint32_t polls = 1; load_acquire(done) != sequence; polls++) {
        if (polls % POLLS_PER_LOOK)
            continue;
        store_relaxed(&control_of(view)->waited, (uint32_t)clock_ns());
        if (load_relaxed(&control_of(view)->failure.status))
            return false;
    }
    return true;
}

/* `own` is the same job, with this process's addresses in place of references. */
XPD_INLINE void ring(const xpd_view_t &given, const xpd_job_t &job, const xpd_job_t &own)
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
    for_lanes(sizeof job / sizeof(uint4),
              [&](uint32_t i) { ((uint4 *)&cell->job)[i] = ((const uint4 *)&job)[i]; });
    __syncwarp();
    bool done = true;
    if (lane_id() == 0) {
        cell->posted_ns = entered_ns;
        fence_system(); /* A release pattern for the daemon's acquire of `posted`. */
        store_relaxed(&cell->posted, sequence);
        done = await_done(view, sequence);
        if (!done) /* With spoil()'s fence, a release pattern for may_have_misread(). */
            store_relaxed(&state->left, 1U);
    }
    if (!__all_sync(ALL_LANES, done))
        spoil(view, own, 32);
}

/* Blocks take slices of the runs, so that few long ones are shared as well as many short ones. */
template <class Word>
XPD_INLINE void copy_runs(const xpd_runs_copy_t &copy)
{
    uint32_t slices = max(gridDim.x / copy.run_count, 1U);
    for (uint32_t item = blockIdx.x; item < copy.run_count * slices; item += gridDim.x) {
        xpd_byte_run_t run = xpd_copied_run(&copy, item / slices);
        auto *to = (Word *)(copy.to + run.offset);
        auto *from = (const Word *)(copy.from + run.offset);
#pragma unroll 4
        for (uint64_t i = item % slices * blockDim.x + threadIdx.x; i < run.bytes / sizeof(Word);
             i += slices * blockDim.x)
            to[i] = __ldcg(from + i);
    }
}
