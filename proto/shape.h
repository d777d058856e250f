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

/* Skipped code still costs a GPU, so a CUDA image leaves out what its groups do not need. */
#ifndef XPD_WITH_MASKS
#define XPD_WITH_MASKS true
#endif
#ifndef XPD_WITH_LINES
#define XPD_WITH_LINES true
#endif
#ifndef XPD_WITH_STEPS
#define XPD_WITH_STEPS true
#endif
/* With them go long pieces, a combine's side data, and a dispatch in place. Steps imply them. */
#ifndef XPD_WITH_WAVES
#define XPD_WITH_WAVES XPD_WITH_STEPS
#endif

/* Libraries, daemons and their peers speak one version. Raise it with any change under proto/. */
#define XPD_PROTOCOL_VERSION 11

/* `experts` to `dtype` are the defaults of its calls, and give the group its size. */
typedef struct {
    uint32_t ranks, experts, top_k, hidden, max_tokens, dtype;
    uint32_t device, executor, on_failure, depth, folded_only, node_folding;
    uint32_t exchange_bytes; /* The least that a parcel holds. */
    uint32_t priority;
    uint64_t memory_budget, in_place_bytes;
    uint64_t round_rows; /* Set by the daemon: a chunk's rows, if the budget cuts parcels down. */
} xpd_shape_t;

XPD_INLINE uint32_t xpd_min(uint32_t a, uint32_t b)
{
    return a < b ? a : b;
}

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

XPD_INLINE bool xpd_masks(const xpd_shape_t *shape)
{
    return XPD_WITH_MASKS && shape->on_failure == XPD_ON_FAILURE_MASK;
}

/* Whether a call may overflow its parcels, and so stream through them in chunks. */
XPD_INLINE bool xpd_streams(const xpd_shape_t *shape)
{
    return XPD_WITH_STEPS && shape->memory_budget;
}

XPD_INLINE bool xpd_folds_nodes(const xpd_shape_t *shape)
{
    return XPD_WITH_STEPS && shape->node_folding;
}

/* Whether a collect may have to send too. Ranks then need each other's, so those go in order. */
XPD_INLINE bool xpd_collects_in_order(const xpd_shape_t *shape)
{
    return xpd_streams(shape) || xpd_folds_nodes(shape);
}

XPD_INLINE uint32_t xpd_dtype_bytes(uint32_t dtype)
{
    return dtype == XPD_FP32 ? 4 : 2;
}

#ifndef __CUDACC__
/* The words for each enum's values. Each list ends with NULL. */
extern const char *const xpd_dtype_names[], *const xpd_device_names[], *const xpd_executor_names[];
extern const char *const xpd_format_names[], *const xpd_layout_names[];
extern const char *const xpd_priority_names[], *const xpd_policy_names[];

/* `placement` is [experts]: each expert's rank. With NULL, only the shape is checked. */
xpd_status_t xpd_shape_check(const xpd_shape_t *shape, const int32_t *placement);
/* Whether a group of that shape can reserve so large an in-place area after its join. */
xpd_status_t xpd_check_late_area(const xpd_shape_t *shape, uint64_t bytes);
void xpd_place_in_runs(const xpd_shape_t *shape, int32_t *placement);
#endif

#endif
