/*
 * The daemon leaves remote sources' flags and routes in host memory. One block of a collect waits
 * for them and brings them to the board, where the others find them as they would a local rank's.
 */
#pragma once

#include "kernels/cuda/stamps.cuh"
#include "kernels/cuda/turn.cuh"

/* All threads. Copies the first `vectors` after each flag, with many reads in flight. */
XPD_INLINE void fetch_routes(const xpd_view_t &view, uint32_t slot, uint32_t vectors)
{
    constexpr uint32_t AT_ONCE = 4;
    uint32_t per_source = xpd_ceil_div(vectors, AT_ONCE);
    for_threads(xpd_remotes(&view) * per_source, [&](uint32_t i) {
        uint32_t seat = view.locals + i / per_source, first = i % per_source;
        auto *from = (const uint4 *)xpd_counts(xpd_landed_inbox(&view, slot, seat));
        auto *to = (uint4 *)xpd_counts(xpd_inbox_from(&view, slot, xpd_seated(&view, seat)));
        uint4 held[AT_ONCE] = {};
#pragma unroll
        for (uint32_t j = 0; j < AT_ONCE; j++)
            if (first + j * per_source < vectors)
                held[j] = __ldcv(from + first + j * per_source);
#pragma unroll
        for (uint32_t j = 0; j < AT_ONCE; j++)
            if (first + j * per_source < vectors)
                to[first + j * per_source] = held[j];
    });
}

/* Calls work(seat, source) for each remote source that the operation does not lack. */
template <class Work>
XPD_INLINE void for_remotes(const xpd_view_t &view, const Turn &turn, Work work)
{
    for_threads(xpd_remotes(&view), [&](uint32_t remote) {
        uint32_t seat = view.locals + remote, source = xpd_seated(&view, seat);
        if (!lacks(view, turn, source))
            work(seat, source);
    });
}

/* All threads. turn.most_tokens starts at 0. */
XPD_INLINE void fetch(const xpd_view_t &view, Turn &turn, bool routes)
{
    uint64_t epoch = turn.epoch;
    uint32_t slot = turn.slot, &most_tokens = turn.most_tokens;
    bool arrived = true;
    for_remotes(view, turn, [&](uint32_t seat, uint32_t source) {
        const xpd_flag_t *landed = xpd_landed_inbox(&view, slot, seat);
        xpd_flag_t *inbox = xpd_inbox_from(&view, slot, source);
        uint64_t missed_ns = 0;
        /* An acquire pattern for the shipper's release, after the mirror and the inbox. */
        arrived = arrived && await(view, epoch, &landed->epoch, epoch, XPD_NONE, &missed_ns);
        uint4 parcel = __ldcv((const uint4 *)&landed->parcel);
        uint4 label = __ldcv((const uint4 *)&landed->label);
        uint2 tag_and_dropped = __ldcv((const uint2 *)&landed->tag);
        *(uint2 *)&inbox->tag = tag_and_dropped;
        *(uint4 *)&inbox->parcel = parcel;
        *(uint4 *)&inbox->label = label;
        atomicMax(&most_tokens, xpd_min(parcel.y, view.shape.max_tokens));
        stamp_missed(view, epoch, source, missed_ns);
    });
    if (!__syncthreads_and(arrived))
        return;

    /* Acknowledgements ride on parcels, so this spares the next publish a trip to the host. */
    uint32_t last = XPD_CUDA_THREADS - 1 - threadIdx.x;
    uint64_t released = last < view.shape.depth ? load_acquire(xpd_released(&view, last)) : 0;
    if (routes) {
        fetch_routes(view, slot,
                     view.routes_offset / sizeof(uint4) + most_tokens * (view.shape.top_k + 1));
        __syncthreads();
    }
    for_remotes(view, turn, [&](uint32_t, uint32_t source) {
        fence_gpu(); /* A release pattern for every block's await() of the flag. */
        store_relaxed(&xpd_inbox_from(&view, slot, source)->epoch, epoch);
    });
    if (last < view.shape.depth) {
        fence_gpu(); /* Likewise, for claim_first(). */
        store_relaxed(&state_of(view)->released[last], released);
    }
}
