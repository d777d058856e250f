/*
 * A warp's work on one piece of a row: copying and weighted sums. Each path issues all its loads
 * before it uses one. Rows that are not 16-byte aligned go an element at a time.
 */
#pragma once

#include "kernels/cuda/pieces.cuh"
#include "kernels/cuda/types.cuh"

/* The caller's rows are read once, and should not push parcels out of L2. */
enum class From { CALLER, WINDOW };

template <From from>
XPD_INLINE uint4 load_vector(const char *at)
{
    return from == From::CALLER ? __ldcs((const uint4 *)at) : __ldcg((const uint4 *)at);
}

XPD_INLINE void store_vector(char *at, const uint4 &vector)
{
    __builtin_assume(__isGlobal(at));
    *(uint4 *)at = vector;
}

/* Bytes [begin, end) of a row. */
struct Span {
    uint32_t begin, end;
    bool aligned;

    /* `addresses` is the OR of the caller's arrays that the rows are in. */
    __device__ Span(const Piece &piece, uint32_t row_bytes, uint64_t addresses)
        : begin(piece.first * STRIP_BYTES),
          end(xpd_min((piece.first + piece.count) * STRIP_BYTES, row_bytes)),
          aligned((addresses | row_bytes) % sizeof(uint4) == 0)
    {
    }

    __device__ uint32_t lane_begin() const
    {
        return begin + lane_id() * sizeof(uint4);
    }
};

/* Copies a span of at most LOADS strips to the `to` of each lane in `targets`. */
template <From from>
XPD_INLINE void fan_out(const char *row, const Span &span, uint32_t targets, char *to)
{
    if (!span.aligned) {
        for (; targets; targets &= targets - 1) {
            char *target = (char *)__shfl_sync(ALL_LANES, (uint64_t)to, lowest_lane(targets));
#pragma unroll 1
            for (uint32_t at = span.begin + lane_id(); at < span.end; at += 32)
                target[at] = __ldcg(row + at);
        }
        return;
    }
    uint32_t at = span.lane_begin();
    uint4 vectors[LOADS] = {};
#pragma unroll
    for (int i = 0; i < LOADS; i++)
        if (at + i * STRIP_BYTES < span.end)
            vectors[i] = load_vector<from>(row + at + i * STRIP_BYTES);
#pragma unroll 1
    for (; targets; targets &= targets - 1) {
        char *target = (char *)__shfl_sync(ALL_LANES, (uint64_t)to, lowest_lane(targets)) + at;
#pragma unroll
        for (int i = 0; i < LOADS; i++)
            if (at + i * STRIP_BYTES < span.end)
                store_vector(target + i * STRIP_BYTES, vectors[i]);
    }
}

struct Term {
    alignas(16) const char *row;
    float weight;
    bool closes; /* It is the last term of a fold, in a sum that has those. */
};

/* A warp's terms, in shared memory: two biases and a token's choices. */
using Terms = Term[2 + XPD_MAX_TOP_K];

/* ROWS terms by LOADS / ROWS strips: few terms take long steps, so the loads stay as many. */
template <From from, int ROWS>
struct Tile {
    static constexpr int STRIPS = LOADS / ROWS;
    uint4 vectors[ROWS][STRIPS] = {}; /* Unset ones would stay live around every loop. */

    __device__ __forceinline__ void load(const Term *terms, uint32_t n, uint32_t at, uint32_t end)
    {
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
            const char *row = terms[r].row + at;
#pragma unroll
            for (int s = 0; s < STRIPS; s++)
                if (r < n && at + s * STRIP_BYTES < end)
                    vectors[r][s] = load_vector<from>(row + s * STRIP_BYTES);
        }
    }
};

template <class Type>
XPD_INLINE void add(const uint4 &vector, float weight, float *sums)
{
    float values[PER_VECTOR<Type>];
    widen<Type>(vector, values);
#pragma unroll
    for (int i = 0; i < PER_VECTOR<Type>; i++)
        sums[i] = __fmaf_rn(weight, values[i], sums[i]);
}

/* For up to ROWS terms. */
template <class Type, From from, int ROWS>
XPD_INLINE void sum_tiles(const Term *terms, uint32_t n, const Span &span, char *to)
{
#pragma unroll 1
    for (uint32_t at = span.lane_begin(); at < span.end; at += LOADS / ROWS * STRIP_BYTES) {
        Tile<from, ROWS> tile;
        tile.load(terms, n, at, span.end);
#pragma unroll
        for (int s = 0; s < tile.STRIPS; s++) {
            if (at + s * STRIP_BYTES >= span.end)
                break;
            float sums[PER_VECTOR<Type>] = {};
#pragma unroll
            for (int r = 0; r < ROWS; r++)
                if (r < n)
                    add<Type>(tile.vectors[r][s], terms[r].weight, sums);
            store_vector(to + at + s * STRIP_BYTES, narrow<Type>(sums));
        }
    }
}

/* For any number. With FOLDS, each fold is summed and rounded before it is added. */
template <class Type, From from, bool FOLDS>
XPD_INLINE void sum_strips(const Term *terms, uint32_t n, const Span &span, char *to)
{
#pragma unroll 1
    for (uint32_t at = span.lane_begin(); at < span.end; at += STRIP_BYTES) {
        float sums[PER_VECTOR<Type>] = {}, folds[PER_VECTOR<Type>] = {};
#pragma unroll 1
        for (uint32_t first = 0; first < n; first += LOADS) {
            Tile<from, LOADS> tile;
            tile.load(terms + first, n - first, at, span.end);
#pragma unroll
            for (int r = 0; r < LOADS; r++) {
                if (first + r >= n)
                    continue;
                add<Type>(tile.vectors[r][0], terms[first + r].weight, sums);
                if (!FOLDS || !terms[first + r].closes)
                    continue;
                add<Type>(narrow<Type>(sums), 1, folds);
#pragma unroll
                for (float &sum : sums)
                    sum = 0;
            }
        }
        store_vector(to + at, narrow<Type>(FOLDS ? folds : sums));
    }
}

template <class Type>
XPD_INLINE void sum_elements(const Term *terms, uint32_t n, bool has_folds, const Span &span,
                             char *to)
{
    const uint32_t bytes = sizeof(typename Type::Element);
#pragma unroll 1
    for (uint32_t i = span.begin / bytes + lane_id(); i < span.end / bytes; i += 32) {
        float sum[2] = {}, folds = 0;
#pragma unroll 1
        for (uint32_t r = 0; r < n; r++) {
            sum[0] = __fmaf_rn(terms[r].weight, load_element<Type>(terms[r].row, i), sum[0]);
            if (!has_folds || !terms[r].closes)
                continue;
            Type::widen(Type::narrow(sum), sum);
            folds += sum[0];
            sum[0] = 0;
        }
        store_element<Type>(to, i, has_folds ? folds : sum[0]);
    }
}

/* Adds the terms in order, from zero, in float32. */
template <class Type, From from>
XPD_INLINE void sum_rows(const Term *terms, uint32_t n, bool has_folds, const Span &span, char *to)
{
    if (!span.aligned)
        sum_elements<Type>(terms, n, has_folds, span, to);
    else if (has_folds)
        sum_strips<Type, From::CALLER, true>(terms, n, span, to);
    else if (n <= 2)
        sum_tiles<Type, from, 2>(terms, n, span, to);
    else if (n <= 4)
        sum_tiles<Type, from, 4>(terms, n, span, to);
    else
        sum_strips<Type, from, false>(terms, n, span, to);
}

template <int ROWS>
XPD_INLINE void copy_tiles(const Term *terms, uint32_t n, const Span &span, char *to,
                           uint32_t stride)
{
#pragma unroll 1
    for (uint32_t at = span.lane_begin(); at < span.end; at += LOADS / ROWS * STRIP_BYTES) {
        Tile<From::CALLER, ROWS> tile;
        tile.load(terms, n, at, span.end);
#pragma unroll
        for (int r = 0; r < ROWS; r++)
#pragma unroll
            for (int s = 0; s < tile.STRIPS; s++)
                if (r < n && at + s * STRIP_BYTES < span.end)
                    store_vector(to + r * stride + at + s * STRIP_BYTES, tile.vectors[r][s]);
    }
}

/* Copies the terms' rows to rows `stride` apart. With `gaps`, a NULL row gives zeros. */
XPD_INLINE void copy_rows(const Term *terms, uint32_t n, bool gaps, const Span &span, char *to,
                          uint32_t stride)
{
    if (!span.aligned || gaps) {
#pragma unroll 1
        for (uint32_t r = 0; r < n; r++, to += stride)
#pragma unroll 1
            for (uint32_t at = span.begin + lane_id(); at < span.end; at += 32)
                to[at] = terms[r].row ? terms[r].row[at] : 0;
    } else if (n == 1) {
        copy_tiles<1>(terms, n, span, to, stride);
    } else if (n <= 4) {
        copy_tiles<4>(terms, n, span, to, stride);
    } else {
#pragma unroll 1
        for (uint32_t r = 0; r < n; r += 8)
            copy_tiles<8>(terms + r, n - r, span, to + r * stride, stride);
    }
}
