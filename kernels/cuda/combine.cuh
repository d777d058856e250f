/* A combine, as protocol.cuh runs it. */
#pragma once

#include "kernels/cuda/combine_waves.cuh"

struct CombineShared {
    Terms terms[WARPS];
    Runs runs;
};

XPD_COLD void prepare_side_data(const xpd_job_t &job, Turn &turn)
{
#pragma unroll 4 /* An assignment would go by way of the stack. */
    for (uint32_t i = 0; i < sizeof job / sizeof(uint4); i++)
        ((uint4 *)&turn.side)[i] = ((const uint4 *)&job)[i];
    xpd_turn_to_side_data(&turn.side);
}

/* All threads. What a part does before it moves rows. Returns false if the rank has failed. */
XPD_INLINE bool plan_part(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                          CombineShared &shared, uint32_t step, Part part, uint32_t waves = 1)
{
    uint32_t chunk = xpd_step_chunk(step);
    if (xpd_step_action(step) == XPD_COLLECTING) {
        /* Once: a relay may then vouch for the terms of a rank whose header never came. */
        if (!chunk && warp_id() == 1 && !turn.checked)
            check_answers(view, job, turn);
        __syncthreads();
        if (threadIdx.x == 32)
            turn.checked = true;
        hear_relays(view, job, turn);
        if (part.number == 0)
            report_lacking(view, job, turn);
        return !turn.spoiled;
    }
    if (xpd_step_action(step) == XPD_PUBLISHING)
        find_answered(view, job, turn, chunk, part, shared.runs);
    else
        find_relayed(view, job, turn, chunk, part, shared.runs);
    __syncthreads();
    if (warp_id() == 0)
        shared.runs.add_up(view.shape.ranks, waves);
    __syncthreads();
    return true;
}

template <class Type>
struct Combine {
    using Shared = CombineShared;

    XPD_INLINE Stage run_lined(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                               Shared &shared)
    {
        return combine_lines(view, job, turn, shared.terms[warp_id()]);
    }
    XPD_INLINE void prepare(const xpd_view_t &, const xpd_job_t &job, Turn &turn)
    {
        turn.collecting.cut_bytes(job.tokens, job.row_bytes);
        if (XPD_WITH_WAVES && job.extra_bytes)
            prepare_side_data(job, turn);
    }
    XPD_INLINE void preload(const xpd_view_t &, const xpd_job_t &, Shared &)
    {
    }
    XPD_INLINE void divide(const xpd_view_t &view, const xpd_job_t &job, Turn &turn)
    {
        divide_answers(view, job, turn);
        if (XPD_WITH_STEPS && !answers_at_once(view, job, turn))
            turn.parts = gridDim.x;
    }
    XPD_INLINE void publish(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                            Shared &shared)
    {
        Terms &terms = shared.terms[warp_id()];
        Part part = {turn.part, turn.parts};
        uint32_t waves = xpd_job_is_in_place(&job) ? 1 : count_waves(view, turn, part.count);
        uint32_t tokens = turn.received - turn.own_tokens;
        if (XPD_WITH_STEPS &&
            (!answers_at_once(view, job, turn) || rows_in_wave(view, job, tokens) < tokens)) {
            take(view, job, turn, shared, xpd_publish_step(0), part);
        } else if (waves > 1) {
            plan_part(view, job, turn, shared, xpd_publish_step(0), part, waves);
            bool sums = (job.phases & XPD_PHASE_COLLECT) && is_simple(view, job, turn);
            answer_in_waves<Type>(view, job, turn, shared.runs, sums, terms);
        } else {
            publish_answers<Type>(view, job, turn, terms);
        }
        if (lined_readers(view, turn))
            answer_in_lines<Type>(view, job, turn, part, terms);
    }
    XPD_INLINE bool is_simple(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn)
    {
        return answers_at_once(view, job, turn) && !xpd_folds_nodes(&view.shape) &&
               !is_answered_in_lines<Type>(view, turn) &&
               !(xpd_masks(&view.shape) && xpd_job_is_in_place(&job));
    }
    XPD_INLINE void collect(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                            Shared &shared)
    {
        collect_combine<Type>(view, job, turn, shared.terms[warp_id()]);
    }
    XPD_INLINE void take(const xpd_view_t &view, const xpd_job_t &job, Turn &turn, Shared &shared,
                         uint32_t step, Part part)
    {
        if (!plan_part(view, job, turn, shared, step, part))
            return;
        Terms &terms = shared.terms[warp_id()];
        if (xpd_step_action(step) == XPD_PUBLISHING)
            answer_runs<Type>(view, job, turn, xpd_step_chunk(step), shared.runs, part, terms);
        else if (xpd_step_action(step) == XPD_COLLECTING)
            sum_chunk<Type>(view, job, turn, xpd_step_chunk(step), part, terms);
        else if (xpd_relays(&view, &job))
            relay_runs<Type>(view, job, turn, xpd_step_chunk(step), shared.runs, part, terms);
    }
};
