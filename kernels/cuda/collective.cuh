/*
 * A barrier, a step of an all-reduce, or an exchange. A rank waits for its own flag too, so all of
 * its input has been read before any output is written, and the two may overlap.
 */
#pragma once

#include "kernels/cuda/protocol.cuh"
#include "kernels/cuda/reduce.cuh"

/* A warp copies the whole Words from byte `done` on. Returns how far that got. */
template <class Word>
XPD_INLINE uint32_t copy_words(const xpd_copy_t &copy, uint32_t done)
{
    if ((copy.to | copy.from) % sizeof(Word))
        return done;
    uint32_t count = copy.bytes / sizeof(Word);
#pragma unroll 1
    for (uint32_t i = done / sizeof(Word) + lane_id(); i < count; i += 32 * LOADS) {
        const Word *from = (const Word *)copy.from + i;
        Word *to = (Word *)copy.to + i;
        __builtin_assume(__isGlobal(to));
        Word held[LOADS] = {};
#pragma unroll
        for (int j = 0; j < LOADS; j++)
            if (i + 32 * j < count)
                held[j] = __ldcg(from + 32 * j);
#pragma unroll
        for (int j = 0; j < LOADS; j++)
            if (i + 32 * j < count)
                to[32 * j] = held[j];
    }
    return count * sizeof(Word);
}

/* A warp copies in the widest words that the addresses allow, and the rest in narrower ones. */
XPD_INLINE void copy_page(const xpd_copy_t &copy)
{
    copy_words<uint8_t>(copy, copy_words<uint32_t>(copy, copy_words<uint4>(copy, 0)));
}

struct Sources {
    const char *terms[XPD_MAX_RANKS];
    uint32_t first_wrong; /* Of the receives. */
    uint32_t kept;
};

/* All threads. Drops the terms that are lacking, and returns how many are left. */
XPD_INLINE uint32_t keep_terms(const xpd_view_t &view, const Turn &turn, Sources &sources)
{
    if (!xpd_masks(&view.shape))
        return view.shape.ranks;
    if (threadIdx.x == 0) {
        sources.kept = 0;
#pragma unroll 1
        for (uint32_t source = 0; source < view.shape.ranks; source++)
            if (!lacks(view, turn, source))
                sources.terms[sources.kept++] = sources.terms[source];
    }
    __syncthreads();
    return sources.kept;
}

/* All threads. Fails the rank, and returns false, if a source disagrees with it. */
XPD_INLINE bool check_sources(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                              uint32_t &first_wrong)
{
    for_threads(view.shape.ranks, [&](uint32_t source) {
        check_header(view, job, turn, source, xpd_expected_origin(&view, &job, source));
    });
    if (blockIdx.x == 0)
        report_lacking(view, job, turn);
    __syncthreads();
    if (turn.spoiled)
        return false;
    uint32_t receives = xpd_move_count(&job, XPD_RECEIVES);
    if (receives == 0)
        return true;
    for_threads(receives, [&](uint32_t receive) {
        if (!lacks(view, turn, xpd_move(&view, &job, XPD_RECEIVES, receive).peer) &&
            !xpd_size_matches(&view, &job, turn.slot, receive))
            atomicMin(&first_wrong, receive);
    });
    __syncthreads();
    if (threadIdx.x == 0 && first_wrong != XPD_NONE) {
        turn.spoiled = true;
        report_failure(view, xpd_size_fault(&view, &job, turn.slot, turn.epoch, first_wrong));
    }
    return first_wrong == XPD_NONE;
}

struct Collective {
    using Shared = Sources;

    XPD_INLINE void prepare(const xpd_view_t &, const xpd_job_t &, Turn &)
    {
    }
    XPD_INLINE void preload(const xpd_view_t &, const xpd_job_t &, Shared &)
    {
    }
    XPD_INLINE void divide(const xpd_view_t &view, const xpd_job_t &job, Turn &turn)
    {
        turn.publishing.total = xpd_publish_pages(&view, &job);
        turn.parts = parts_for(turn.publishing, gridDim.x);
    }
    XPD_INLINE void publish(const xpd_view_t &view, const xpd_job_t &job, Turn &turn, Shared &)
    {
        if (turn.part == 0) {
            for_threads(view.shape.ranks, [&](uint32_t vrank) {
                xpd_head_collective(&view, &job, turn.slot, vrank);
            });
            for_threads(xpd_move_count(&job, XPD_SENDS),
                        [&](uint32_t send) { xpd_write_size(&view, &job, turn.slot, send); });
        }
        deal(turn.publishing.total, turn.part, turn.parts,
             [&](uint32_t page) { copy_page(xpd_publish_page(&view, &job, turn.slot, page)); });
    }
    XPD_INLINE void collect(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                            Sources &sources)
    {
        /* The barrier that ends await_flags() publishes these to the block. */
        for_threads(xpd_reduces(&job) ? view.shape.ranks : 0, [&](uint32_t source) {
            sources.terms[source] = xpd_vector_from(&view, &job, turn.slot, source);
        });
        if (threadIdx.x == 0)
            sources.first_wrong = XPD_NONE;
        await_flags(view, job, turn);
        if (!turn.arrived || !check_sources(view, job, turn, sources.first_wrong))
            return;

        if (!xpd_reduces(&job)) {
            deal(xpd_collect_pages(&view, &job), blockIdx.x, gridDim.x, [&](uint32_t page) {
                xpd_copy_t copy = xpd_collect_page(&view, &job, turn.slot, page);
                if (lacks(view, turn, copy.source))
                    for_lanes(copy.bytes, [&](uint32_t i) { ((char *)copy.to)[i] = 0; });
                else
                    copy_page(copy);
            });
            return;
        }
        uint32_t count = keep_terms(view, turn, sources);
        with_type<AnyType>(job.dtype,
                           [&](auto type) { reduce<decltype(type)>(job, sources.terms, count); });
    }
};
