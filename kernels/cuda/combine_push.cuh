/* A combine's publish as lines. A warp pushes a piece of the answers to one received token. */
#pragma once

#include "kernels/cuda/lined_call.cuh"
#include "kernels/cuda/rows.cuh"

/* The offset in a region of `count` answers from the `first` on, kept within it. */
XPD_INLINE uint32_t answers_at(const xpd_view_t &view, const xpd_job_t &job, uint32_t first,
                               uint32_t count)
{
    uint32_t strips = job.lines.row_strips;
    return strip_at(view, (first + count) * strips <= view.lines.strips ? first * strips : 0);
}

XPD_INLINE bool folds_answers(const xpd_job_t &job)
{
    return !(job.flags & XPD_JOB_UNFOLDED) && !xpd_layout_is(job.layout, XPD_IS_BY_TOKEN);
}

/* As xpd_input_row(), but worked out ahead, and with NaNs for any row that is not there. */
struct Input {
    const char *first;
    uint32_t rows;

    __device__ __forceinline__ Input(const xpd_view_t &view, const xpd_job_t &job)
        : first(xpd_input_rows(&view, &job)), rows(xpd_output_rows(&view, &job))
    {
        settle(first);
        settle(rows);
    }

    __device__ __forceinline__ const char *row(const xpd_view_t &view, const xpd_job_t &job,
                                               uint32_t number) const
    {
        return number < rows ? first + (uint64_t)number * job.row_bytes : xpd_nan_row(&view);
    }
};

/* One warp, with a lane for each reader. `troubles` are its counterpart's `dropped` and `lacked`.
 */
XPD_INLINE uint2 load_troubles(const xpd_view_t &view, const xpd_job_t &job)
{
    return __ldcg(
        (const uint2 *)&xpd_counterpart(&job, xpd_min(lane_id(), view.shape.ranks - 1))->dropped);
}

XPD_INLINE void head_lined_answers(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn,
                                   uint2 troubles, uint32_t last_chunk)
{
    xpd_signature_t signature = job.signature;
    if (xpd_masks(&view.shape) && troubles.y)
        signature.operation = XPD_OPERATION_MASKED;
    if (turn.lines.readers >> lane_id() & 1)
        push_header(view, turn, lane_id(), signature,
                    {{turn.handle_origin, 0, last_chunk}, {troubles.x ? XPD_PARCEL_DROPPED : 0U}});
}

/* A warp's strip of the answers to one token, or two if it is `wide`. */
struct Answering {
    uint32_t strip;
    const xpd_received_t *record;
    xpd_received_t received;
    xpd_place_t place;

    XPD_INLINE uint32_t per_token(const xpd_job_t &job, bool wide)
    {
        return (job.lines.row_strips + wide) >> wide;
    }

    /* It is the `i`th job from the received token `first` on. */
    __device__ __forceinline__ Answering(const xpd_job_t &job, bool wide, uint32_t first,
                                         uint32_t i)
    {
        uint32_t number = small_div(i, per_token(job, wide));
        strip = (i - number * per_token(job, wide)) << wide;
        record = xpd_received(&job, first + number);
        settle(record);
        settle(strip);
    }

    __device__ __forceinline__ void load(const xpd_job_t &job)
    {
        received = load_record(record);
        place = load_record((const xpd_place_t *)(record + 1) + xpd_min(lane_id(), job.top_k - 1));
    }

    /* Takes ROWS choices at a time. */
    template <class Type, int ROWS, int STRIPS, bool ANY>
    __device__ __forceinline__ void push(const xpd_view_t &view, const xpd_job_t &job,
                                         const Turn &turn, const Input &input, Term *terms) const
    {
        uint32_t mask = received.mask & xpd_top_k_mask(&job), at = line_at(lane_id());
        bool unfolded = job.flags & XPD_JOB_UNFOLDED, folds = folds_answers(job), has[STRIPS];
        mask = unfolded || folds ? mask : mask & -mask;
        __syncwarp(); /* The last piece's terms have been read. */
        if (mask >> lane_id() & 1)
            terms[__popc(mask & lanes_below(lane_id()))] = {
                input.row(view, job, place.row) + strip * STRIP_BYTES, place.weight};
        __syncwarp();
#pragma unroll
        for (int s = 0; s < STRIPS; s++)
            has[s] = at + (strip + s) * STRIP_BYTES < job.row_bytes;
        float sums[STRIPS][8] = {};
        uint32_t sent = unfolded ? received.rows.unfolded : received.rows.folded;
#pragma unroll 1
        for (int n = __popc(mask); n > 0; n -= ROWS, terms += ROWS) {
            uint4 vectors[ROWS][STRIPS] = {};
#pragma unroll
            for (int r = 0; r < ROWS; r++) {
                const char *row = terms[r].row + at;
#pragma unroll
                for (int s = 0; s < STRIPS; s++)
                    if (r < n && has[s])
                        vectors[r][s] = load_any<ANY>(row + s * STRIP_BYTES);
            }
            uint32_t count = folds ? 1 : xpd_min(n, ROWS), tag = xpd_line_tag(turn.epoch);
            char *to = region_to(view, turn, xpd_min(received.source, view.shape.ranks - 1)) +
                       strip * LINED_STRIP + answers_at(view, job, sent, count);
            auto send = [&](const uint4 *row) {
#pragma unroll
                for (int s = 0; s < STRIPS; s++)
                    if (has[s])
                        push_vector(to + s * LINED_STRIP, row[s], tag);
                to += job.lines.row_strips * LINED_STRIP;
            };
            if (!folds) {
#pragma unroll
                for (int r = 0; r < ROWS && r < n; r++)
                    send(vectors[r]);
                sent += ROWS;
                continue;
            }
            with_type<Type>(job.dtype, [&](auto type) {
#pragma unroll
                for (int r = 0; r < ROWS && r < n; r++)
#pragma unroll
                    for (int s = 0; s < STRIPS; s++)
                        add<decltype(type)>(vectors[r][s], terms[r].weight, sums[s]);
#pragma unroll
                for (int s = 0; s < STRIPS; s++)
                    vectors[0][s] = narrow<decltype(type)>(sums[s]);
            });
            if (n <= ROWS)
                send(vectors[0]);
        }
    }
};

/* All threads. One part of the lines that go beside chunks. */
template <class Type>
XPD_COLD void answer_in_lines(const xpd_view_t &view, const xpd_job_t &job, const Turn &turn,
                              Part part, Terms &terms)
{
    if (part.number == 0 && warp_id() == 0)
        head_lined_answers(view, job, turn, load_troubles(view, job),
                           own_last_chunk(view, job, turn));
    uint32_t readers = turn.lines.readers & ~(job.flags & XPD_JOB_WHOLE ? 1U << view.rank : 0);
    xpd_intake_t owed = readers >> lane_id() & 1 ? xpd_owed(&job, lane_id()) : xpd_intake_t{};
    uint32_t tokens = 0, before = scan(xpd_min(owed.tokens, XPD_MAX_LINED_TOKENS), tokens);
    uint32_t each = Answering::per_token(job, true);
    deal(tokens * each, part.number, part.count, [&](uint32_t i) {
        uint32_t reader = __popc(__ballot_sync(ALL_LANES, before * each <= i)) - 1;
        Answering answering(job, true, __shfl_sync(ALL_LANES, owed.first - before, reader), i);
        answering.load(job);
        answering.push<Type, 2, 2, true>(view, job, turn, {view, job}, terms);
    });
}
