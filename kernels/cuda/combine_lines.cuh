/* A combine's collect of lines, and a combine that has only those. */
#pragma once

#include "kernels/cuda/combine_push.cuh"

/* The source in whose inbox a term lies, as lines. Any other term gives no rank. */
XPD_INLINE uint32_t source_at(const xpd_view_t &view, const Turn &turn, const char *row)
{
    uint64_t offset = row - (const char *)xpd_inbox_from(&view, turn.slot, 0);
    return offset < view.shape.ranks * view.inbox_bytes
               ? (uint32_t)offset / (uint32_t)view.inbox_bytes
               : XPD_NONE;
}

/* As sum_strips(), where terms on the rank's board are lines. */
XPD_COLD void sum_any_lines(const xpd_view_t &view, Turn &turn, uint32_t dtype, const Term *terms,
                            uint32_t n, uint32_t levels, Range range, char *to)
{
    uint32_t tag = xpd_line_tag(turn.epoch);
#pragma unroll 1
    for (uint32_t at = range.lane_begin(); at < range.end; at += STRIP_BYTES) {
        float sums[XPD_ENDS_NODE + 1][8] = {};
#pragma unroll 1
        for (uint32_t r = 0; r <= n; r++) {
            const char *row = r < n ? terms[r].row : nullptr;
            uint4 vector = {};
            uint32_t source = source_at(view, turn, row);
            if (source != XPD_NONE) {
                Lined lined = {};
                if (!await_lines(
                        view, turn, [&] { return lined.differs(tag) ? 1U << source : 0; },
                        [&] { lined.load(row + at / STRIP_BYTES * LINED_STRIP); }))
                    return;
                vector = lined.vector();
            } else if (row) {
                vector = load_any<true>(row + at);
            }
            with_type<AnyType>(dtype, [&](auto type) {
                using Type = decltype(type);
                if (!row)
                    return store_any<true>(to + at, levels == 0   ? narrow<Type>(sums[0])
                                                    : levels == 1 ? narrow<Type>(sums[1])
                                                                  : narrow<Type>(sums[2]));
                add<Type>(vector, terms[r].weight, sums[0]);
#pragma unroll
                for (int level = 0; level < XPD_ENDS_NODE; level++)
                    if (xpd_min(terms[r].ends, levels) > level)
                        carry<Type>(sums[level], sums[level + 1]);
            });
        }
    }
}

/* Whether a rank sums its own rows where they lie. Folded ones go as lines, so that all terms are
 * alike. */
XPD_INLINE bool sums_own_rows(const xpd_job_t &job)
{
    return (job.flags & XPD_JOB_WHOLE) && !folds_answers(job);
}

/* A warp's strip of one of the rank's own tokens. Lane k brings choice k. */
struct Summing {
    uint32_t token, strip;
    xpd_sent_t sent;
    float weight;
    uint32_t own_row;

    __device__ __forceinline__ Summing(const xpd_job_t &job, uint32_t i)
        : sent{}, weight(1), own_row(0)
    {
        token = small_div(i, job.lines.row_strips);
        strip = i - token * job.lines.row_strips;
        uint32_t choice = token * job.top_k + lane_id();
        sent.expert = -1;
        if (lane_id() >= job.top_k)
            return;
        sent = load_record(xpd_sent(&job, 0) + choice);
        if (job.flags & XPD_JOB_UNFOLDED)
            weight = __ldcg((const float *)job.at[XPD_ARG_WEIGHTS] + choice);
    }

    __device__ __forceinline__ void find_own(const xpd_view_t &view, const xpd_job_t &job,
                                             const Turn &turn)
    {
        own_row = turn.own_first + sent.rows.folded;
        if ((job.flags & XPD_JOB_UNFOLDED) && sent.expert >= 0 && sent.rank == view.rank)
            own_row = __ldcg(&xpd_places(&job, own_row)[lane_id()].row);
    }

    /* Lists the terms, by choice if unfolded and otherwise by rank. A term `ends` if it is lines.
     */
    __device__ __forceinline__ uint32_t list(const xpd_view_t &view, const xpd_job_t &job,
                                             const Turn &turn, const Input &input, uint32_t lacking,
                                             Terms &terms) const
    {
        uint32_t rank = xpd_min(sent.rank, view.shape.ranks - 1);
        bool unfolded = job.flags & XPD_JOB_UNFOLDED, bad = sent.expert == XPD_BAD_EXPERT;
        bool counts = sent.expert >= 0 && !(lacking >> rank & 1);
        uint32_t key = unfolded ? lane_id() : rank;
        uint32_t keys = __reduce_or_sync(ALL_LANES, (uint32_t)counts << key);
        Term term = {region_from(view, turn, rank) + strip * LINED_STRIP +
                         answers_at(view, job, unfolded ? sent.rows.unfolded : sent.rows.folded, 1),
                     weight, 1U << rank};
        if (rank == view.rank && sums_own_rows(job))
            term = {input.row(view, job, own_row) + strip * STRIP_BYTES, weight, 0};
        if (__any_sync(ALL_LANES, bad)) {
            term = {xpd_nan_row(&view), 1, 0};
            keys = counts = true;
            key = 0;
        }
        __syncwarp(); /* The last strip's terms have been read. */
        if (counts)
            terms[__popc(keys & lanes_below(key))] = term;
        __syncwarp();
        return __popc(keys);
    }
};

/* LOADS of a lane's terms. */
struct Addends {
    uint4 vectors[LOADS];
    uint32_t missing; /* The sources of those that have not arrived. */

    __device__ __forceinline__ void load(const Term *terms, uint32_t n, uint32_t tag)
    {
        uint2 halves[LOADS] = {};
        uint32_t line = line_at(lane_id()), half = half_at(lane_id());
#pragma unroll
        for (int r = 0; r < LOADS; r++) {
            Term term = terms[r];
            vectors[r] = {};
            if (r < n)
                vectors[r] = load_line(term.row + line);
            if (r < n && term.ends)
                halves[r] = load_half(term.row + half);
        }
        missing = 0;
#pragma unroll
        for (int r = 0; r < LOADS; r++) {
            uint32_t source = r < n ? load_relaxed(&terms[r].ends) : 0;
            missing |= (vectors[r].w ^ tag) | (halves[r].y ^ tag) ? source : 0;
            vectors[r].w = source ? halves[r].x : vectors[r].w;
        }
    }
};

XPD_INLINE void sum_terms(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                          const Term *terms, uint32_t n, char *to)
{
    uint32_t tag = xpd_line_tag(turn.epoch);
    volatile float parked[8]; /* Between rounds, because the loads take the registers. */
#pragma unroll 1
    for (bool resumes = false;; resumes = true, terms += LOADS, n -= LOADS) {
        Addends addends;
        addends.missing = 1U << view.rank;
        if (!await_lines(
                view, turn, [&] { return addends.missing; }, [&] { addends.load(terms, n, tag); }))
            return;
        float sums[8] = {};
        if (resumes)
            for (int i = 0; i < 8; i++)
                sums[i] = parked[i];
        with_type<AnyType>(job.dtype, [&](auto type) {
#pragma unroll
            for (int r = 0; r < LOADS && r < n; r++)
                add<decltype(type)>(addends.vectors[r], terms[r].weight, sums);
            if (n <= LOADS)
                store_vector(to, narrow<decltype(type)>(sums));
        });
        if (n <= LOADS)
            return;
        for (int i = 0; i < 8; i++)
            parked[i] = sums[i];
    }
}

/* All threads. Returns false, with nothing sent, if some rank is to get chunks. */
XPD_INLINE bool push_combine(const xpd_view_t &view, const xpd_job_t &job, Turn &turn, Terms &terms,
                             bool held)
{
    bool skips_own = sums_own_rows(job);
    uint32_t others = xpd_min(view.shape.ranks - skips_own, job.top_k);
    bool wide = job.tokens * others * job.lines.row_strips > workers() * WARPS / 2;
    bool entered = false, does_all = false;
#pragma unroll 1
    for (uint32_t i = first_job(warp_from_top());;) {
        Input input(view, job);
        Answering answering(job, wide, 0, i);
        __syncwarp();
        if (!entered)
            await_last_kernel();
        answering.load(job);
        if (!entered) {
            uint2 troubles = warp_id() == 2 ? load_troubles(view, job) : uint2{};
            if (!enter_publish(view, job, turn, held) || turn.lines.readers != all_ranks(view))
                return false;
            if (leads(turn) && warp_id() == 2)
                head_lined_answers(view, job, turn, troubles, 0);
            begin_pushing(view, job, turn);
            entered = true;
        }
        uint32_t jobs = others ? turn.received * Answering::per_token(job, wide) : 0;
        if (i < jobs && (answering.received.source != view.rank || !skips_own)) {
            if (wide)
                answering.push<AnyType, 4, 2, false>(view, job, turn, input, terms);
            else
                answering.push<AnyType, 8, 1, false>(view, job, turn, input, terms);
        }
        i += does_all ? WARPS : workers() * WARPS;
        if (i < jobs)
            continue;
        if (!(does_all = end_pushing(view, job, turn, jobs, does_all)))
            return true;
        i = warp_id();
    }
}

XPD_INLINE Stage combine_lines(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                               Terms &terms)
{
    uint64_t biases = job.at[XPD_ARG_BIAS_0] | job.at[XPD_ARG_BIAS_1];
    if ((job.at[XPD_ARG_ROWS] | job.at[XPD_ARG_OUT_ROWS]) % sizeof(uint4))
        return Stage::NEW;
    bool held = begin_lined(view, job, turn);
    if (!(job.phases & XPD_PHASE_PUBLISH))
        enter_collect(view, job, turn);
    else if (!push_combine(view, job, turn, terms, held))
        return Stage::CLAIMED;
    if (!(job.phases & XPD_PHASE_COLLECT))
        return Stage::ENDED;
    if (!turn.live || biases || turn.lines.readers != all_ranks(view))
        return Stage::PUBLISHED;

    /* From the other end of the block, so that few warps both answer and sum. */
    uint32_t i = first_job((warp_id() + WARPS - JOBS_TOGETHER) % WARPS), lacking = 0;
    uint32_t jobs = job.tokens * job.lines.row_strips;
#pragma unroll 1
    for (bool heard = false; !heard || i < jobs;) {
        uint32_t count = 0, at = 0;
        char *to = nullptr;
        if (i < jobs) {
            Summing summing(job, i);
            Input input(view, job);
            summing.find_own(view, job, turn);
            count = summing.list(view, job, turn, input, lacking, terms);
            at = summing.strip * STRIP_BYTES + line_at(lane_id());
            to = (char *)job.at[XPD_ARG_OUT_ROWS] + (uint64_t)summing.token * job.row_bytes + at;
            settle(to);
        }
        if (!heard) {
            if (warp_id() == 0)
                watch_lines(view, job, turn, !(job.flags & XPD_JOB_WHOLE));
            __syncthreads();
            if (!has_only_lines(view, job, turn))
                return Stage::PUBLISHED;
            heard = true;
            if (xpd_masks(&view.shape) && (lacking = turn.lacking[0])) /* It has listed them. */
                continue;
        }
        if (i < jobs && at < job.row_bytes)
            sum_terms(view, job, turn, terms, count, to);
        i += workers() * WARPS;
    }
    if (leads(turn) && threadIdx.x == 32 && __ldcg(&xpd_counterpart(&job, view.rank)->dropped))
        report_skipped(view, turn.epoch, XPD_FAULT_DROPPED, view.rank, 0, 0);
    return end_lined(view, job, turn);
}
