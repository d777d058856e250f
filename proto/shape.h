/* What the ranks of a group agree on when they join. */
#ifndef XPD_PROTO_SHAPE_H
#define XPD_PROTO_SHAPE_H

#include "expertd.h"

#include <stdbool.h>

/* For functions that CPU and CUDA kernels share. */
#ifdef __CUDACC__
#define XPD_INLINE static __device__ __forceinline__
#define XPD_POPCOUNT __popc
#else
#define XPD_INLINE static inline
#define XPD_POPCOUNT __builtin_popcount
#endif

/* Skipped code still costs a GPU, so each CUDA image has only what its groups need. */
#ifndef __CUDACC__
#define XPD_WITH_SEQUELS true
#endif

#define XPD_BLOCK 128 /* Channels under one FP8 scale. */

/*
 * A value of `folded_only`. The shape cannot grow, and an older daemon refuses this one. It also
 * takes `in_place_mib` for the upper half of that field, and so refuses it too.
 */
#define XPD_FOLDED_BY_NODE 2

typedef struct {
    uint32_t ranks, experts, top_k, hidden, max_tokens;
    uint32_t dtype, device, executor, on_failure, depth;
    uint16_t folded_only, in_place_mib;
    uint32_t exchange_bytes; /* The least that a parcel holds. */
    uint32_t priority;
    uint32_t budget_low, budget_high; /* Bytes for each rank, or 0. */
    uint32_t round_rows; /* Set by the daemon: what a parcel holds, if the budget cuts that down. */
} xpd_shape_t;

XPD_INLINE uint32_t xpd_ceil_div(uint32_t a, uint32_t b)
{
    return (a + b - 1) / b;
}

XPD_INLINE uint64_t xpd_round_up(uint64_t a, uint64_t b)
{
    return (a + b - 1) / b * b;
}

XPD_INLINE uint64_t xpd_larger(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}

XPD_INLINE uint64_t xpd_smaller(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

XPD_INLINE uint64_t xpd_budget(const xpd_shape_t *shape)
{
    return (uint64_t)shape->budget_high << 32 | shape->budget_low;
}

XPD_INLINE uint64_t xpd_in_place_bytes(const xpd_shape_t *shape)
{
    return (uint64_t)shape->in_place_mib << 20;
}

XPD_INLINE bool xpd_masks(const xpd_shape_t *shape)
{
#ifdef XPD_WITH_MASKS
    return XPD_WITH_MASKS;
#else
    return shape->on_failure == XPD_ON_FAILURE_MASK;
#endif
}

/* Whether a dispatch or a combine may take several rounds, each an operation. */
XPD_INLINE bool xpd_has_rounds(const xpd_shape_t *shape)
{
    return XPD_WITH_SEQUELS && shape->round_rows;
}

XPD_INLINE bool xpd_folds_nodes(const xpd_shape_t *shape)
{
    return XPD_WITH_SEQUELS && shape->folded_only == XPD_FOLDED_BY_NODE;
}

/* Whether a call may go on after its first operation. Then calls are collected in order. */
XPD_INLINE bool xpd_calls_go_on(const xpd_shape_t *shape)
{
    return xpd_has_rounds(shape) || xpd_folds_nodes(shape);
}

XPD_INLINE uint32_t xpd_dtype_bytes(uint32_t dtype)
{
    return dtype == XPD_FP32 ? 4 : 2;
}

XPD_INLINE bool xpd_format_quantises(uint32_t format)
{
    return format != XPD_FORMAT_PLAIN && format != XPD_FORMAT_PREQUANTISED;
}

/* The bytes of a row as it travels and arrives. */
XPD_INLINE uint32_t xpd_row_bytes(const xpd_shape_t *shape, uint32_t format)
{
    return shape->hidden * (format == XPD_FORMAT_PLAIN ? xpd_dtype_bytes(shape->dtype) : 1);
}

/* The scale words that quantising makes for each token. */
XPD_INLINE uint32_t xpd_scale_words(uint32_t hidden, uint32_t format)
{
    if (!xpd_format_quantises(format))
        return 0;
    return xpd_ceil_div(hidden, format == XPD_FORMAT_FP8_UE8M0 ? 4 * XPD_BLOCK : XPD_BLOCK);
}

#ifndef __CUDACC__
/* The words for each enum's values. Each list ends with NULL. */
extern const char *const xpd_dtype_names[],
    *const xpd_device_names[], *const xpd_executor_names[], *const xpd_format_names[],
                                                                *const xpd_layout_names[];
extern const char *const xpd_priority_names[], *const xpd_policy_names[];

/* `placement` is [experts]: each expert's rank. With NULL, only the shape is checked. */
xpd_status_t xpd_shape_check(const xpd_shape_t *shape, const int32_t *placement);
void xpd_place_in_runs(const xpd_shape_t *shape, int32_t *placement);
#endif

#endif
