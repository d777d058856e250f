/*
 * A warp's work on one piece of a row: copying and weighted sums. Each path issues all its loads
 * before it uses one. Rows that are not 16-byte aligned go an element at a time, out of line.
 */
#pragma once

#include "kernels/cuda/turn.cuh"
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

XPD_COLD void store_bytes(char *to, uint4 vector, uint32_t bytes)
{
#pragma unroll 1
    for (uint32_t i = 0; i < xpd_min(bytes, sizeof vector); i++)
        to[i] = ((const char *)&vector)[i];
}

XPD_COLD uint4 load_bytes(const char *from, uint32_t bytes)
{
    uint4 vector = {};
#pragma unroll 1
    for (uint32_t i = 0; i < xpd_min(bytes, sizeof vector); i++)
        ((char *)&vector)[i] = __ldcg(from + i);
    return vector;
}

/* In one of the caller's arrays. Only cold code takes ANY alignment, or has too few bytes `left`.
 */
template <bool ANY>
XPD_INLINE uint4 load_any(const char *at, uint32_t left = sizeof(uint4))
{
    return ANY && ((uint64_t)at % sizeof(uint4) || left < sizeof(uint4))
               ? load_bytes(at, left)
               : load_vector<From::CALLER>(at);
}

template <bool ANY>
XPD_INLINE void store_any(char *at, const uint4 &vector, uint32_t left = sizeof(uint4))
{
    if (ANY && ((uint64_t)at % sizeof vector || left < sizeof vector))
        store_bytes(at, vector, left);
    else
        store_vector(at, vector);
}

/* Bytes [begin, end) of a row. */
struct Range {
    uint32_t begin, end;
    bool aligned;

    /* `addresses` is the OR of the caller's arrays that the rows are in. */
    __device__ Range(const Piece &piece, uint32_t row_bytes, uint64_t addresses)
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

XPD_COLD void fan_out_bytes(const char *row, uint32_t begin, uint32_t end, uint32_t targets,
                            char *to)
{
    for (; targets; targets &= targets - 1) {
        char *target = (char *)__shfl_sync(ALL_LANES, (uint64_t)to, lowest_lane(targets));
#pragma unroll 1
        for (uint32_t at = begin + lane_id(); at < end; at += 32)
            target[at] = __ldcg(row + at);
    }
}

/* Copies a range to the `to` of each lane in `targets`. Only waves have over LOADS strips. */
template <From from>
XPD_INLINE void fan_out(const char *row, Range range, uint32_t targets, char *to)
{
    if (!range.aligned)
        return fan_out_bytes(row, range.begin, range.end, targets, to);
#pragma unroll 1
    do {
        uint32_t at = range.lane_begin();
        uint4 vectors[LOADS] = {};
#pragma unroll
        for (int i = 0; i < LOADS; i++)
            if (at + i * STRIP_BYTES < range.end)
                vectors[i] = load_vector<from>(row + at + i * STRIP_BYTES);
#pragma unroll 1
        for (uint32_t left = targets; left; left &= left - 1) {
            char *target = (char *)__shfl_sync(ALL_LANES, (uint64_t)to, lowest_lane(left)) + at;
#pragma unroll
            for (int i = 0; i < LOADS; i++)
                if (at + i * STRIP_BYTES < range.end)
                    store_vector(target + i * STRIP_BYTES, vectors[i]);
        }
    } while (XPD_WITH_WAVES && (range.begin += LOADS * STRIP_BYTES) < range.end);
}

/* A warp copies a token's side data, which is short. */
XPD_COLD void copy_extra(char *to, const char *from, uint32_t bytes)
{
    if (((uint64_t)to | (uint64_t)from | bytes) % sizeof(uint32_t))
        for_lanes(bytes, [&](uint32_t i) { to[i] = __ldcg(from + i); });
    else
        for_lanes(bytes / sizeof(uint32_t),
                  [&](uint32_t i) { ((uint32_t *)to)[i] = __ldcg((const uint32_t *)from + i); });
}

using Term = xpd_term_t;
/* A warp's, in shared memory. */
using Terms = Term[XPD_MAX_TERMS];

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
XPD_INLINE void sum_tiles(const Term *terms, uint32_t n, const Range &range, char *to)
{
#pragma unroll 1
    for (uint32_t at = range.lane_begin(); at < range.end; at += LOADS / ROWS * STRIP_BYTES) {
        Tile<from, ROWS> tile;
        tile.load(terms, n, at, range.end);
#pragma unroll
        for (int s = 0; s < tile.STRIPS; s++) {
            if (at + s * STRIP_BYTES >= range.end)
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

/* Rounds a partial sum, adds it to the next, and starts it afresh. */
template <class Type>
XPD_INLINE void carry(float *part, float *whole)
{
    add<Type>(narrow<Type>(part), 1, whole);
#pragma unroll
    for (int i = 0; i < PER_VECTOR<Type>; i++)
        part[i] = 0;
}

/* For any number. Terms end partial sums up to LEVELS deep. */
template <class Type, From from, int LEVELS>
XPD_INLINE void sum_strips(const Term *terms, uint32_t n, const Range &range, char *to)
{
#pragma unroll 1
    for (uint32_t at = range.lane_begin(); at < range.end; at += STRIP_BYTES) {
        float sums[LEVELS + 1][PER_VECTOR<Type>] = {};
#pragma unroll 1
        for (uint32_t first = 0; first < n; first += LOADS) {
            Tile<from, LOADS> tile;
            tile.load(terms + first, n - first, at, range.end);
#pragma unroll
            for (int r = 0; r < LOADS; r++) {
                if (first + r >= n)
                    continue;
                add<Type>(tile.vectors[r][0], terms[first + r].weight, sums[0]);
#pragma unroll
                for (int level = 0; level < LEVELS; level++)
                    if (terms[first + r].ends > level)
                        carry<Type>(sums[level], sums[level + 1]);
            }
        }
        store_vector(to + at, narrow<Type>(sums[LEVELS]));
    }
}

template <class Type>
XPD_INLINE float rounded(float value)
{
    float pair[2] = {value, 0};
    Type::widen(Type::narrow(pair), pair);
    return pair[0];
}

template <class Type>
XPD_COLD void sum_elements(const Term *terms, uint32_t n, uint32_t levels, Range range, char *to)
{
    const uint32_t bytes = sizeof(typename Type::Element);
#pragma unroll 1
    for (uint32_t i = range.begin / bytes + lane_id(); i < range.end / bytes; i += 32) {
        float sum = 0, on_node = 0, total = 0;
#pragma unroll 1
        for (uint32_t r = 0; r < n; r++) {
            sum = __fmaf_rn(terms[r].weight, load_element<Type>(terms[r].row, i), sum);
            if (!levels || !terms[r].ends)
                continue;
            on_node = __fadd_rn(on_node, rounded<Type>(sum));
            sum = 0;
            if (levels < XPD_ENDS_NODE || terms[r].ends < XPD_ENDS_NODE)
                continue;
            total = __fadd_rn(total, rounded<Type>(on_node));
            on_node = 0;
        }
        store_element<Type>(to, i, levels == XPD_ENDS_NODE ? total : levels ? on_node : sum);
    }
}

template <From from>
XPD_COLD void sum_apart(uint32_t dtype, const Term *terms, uint32_t n, uint32_t levels, Range range,
                        char *to);

/* Adds the terms in order, from zero, in float32. Only a collect has partial sums of nodes. */
template <class Given, From from>
XPD_INLINE void sum_rows(uint32_t dtype, const Term *terms, uint32_t n, uint32_t levels,
                         Range range, char *to)
{
    constexpr bool BY_NODE = XPD_WITH_STEPS && from == From::WINDOW;
    if constexpr (std::is_same_v<Given, AnyTypeApart>)
        return sum_apart<from>(dtype, terms, n, levels, range, to);
    with_type<Given>(dtype, [=](auto type) {
        using Type = decltype(type);
        if (!range.aligned)
            sum_elements<Type>(terms, n, BY_NODE ? levels : levels != 0, range, to);
        else if (BY_NODE && levels == XPD_ENDS_NODE)
            sum_strips<Type, from, BY_NODE ? XPD_ENDS_NODE : 0>(terms, n, range, to);
        else if (from == From::WINDOW && levels)
            sum_strips<Type, From::CALLER, XPD_ENDS_RANK>(terms, n, range, to);
        else if (n <= 2)
            sum_tiles<Type, from, 2>(terms, n, range, to);
        else if (n <= 4)
            sum_tiles<Type, from, 4>(terms, n, range, to);
        else
            sum_strips<Type, from, 0>(terms, n, range, to);
    });
}

template <From from>
XPD_COLD void sum_apart(uint32_t dtype, const Term *terms, uint32_t n, uint32_t levels, Range range,
                        char *to)
{
    sum_rows<AnyType, from>(dtype, terms, n, levels, range, to);
}

/* Where a copy's rows go: one after another in a ring, which wraps after `room` of them. */
struct Rows {
    char *first;
    uint32_t stride, room;
    uint64_t ring_bytes;

    __device__ char *operator[](uint32_t r) const
    {
        return first + r * stride - (XPD_WITH_STEPS && r >= room ? ring_bytes : 0);
    }
};

template <int ROWS>
XPD_INLINE void copy_tiles(const Term *terms, uint32_t first, uint32_t n, const Range &range,
                           const Rows &to)
{
#pragma unroll 1
    for (uint32_t at = range.lane_begin(); at < range.end; at += LOADS / ROWS * STRIP_BYTES) {
        Tile<From::CALLER, ROWS> tile;
        tile.load(terms + first, n - first, at, range.end);
#pragma unroll
        for (int r = 0; r < ROWS; r++)
#pragma unroll
            for (int s = 0; s < tile.STRIPS; s++)
                if (r < n - first && at + s * STRIP_BYTES < range.end)
                    store_vector(to[first + r] + at + s * STRIP_BYTES, tile.vectors[r][s]);
    }
}

XPD_COLD void copy_bytes(const Term *terms, uint32_t n, Range range, Rows to)
{
#pragma unroll 1
    for (uint32_t r = 0; r < n; r++)
#pragma unroll 1
        for (uint32_t at = range.begin + lane_id(); at < range.end; at += 32)
            to[r][at] = terms[r].row ? terms[r].row[at] : 0;
}

/* Copies the terms' rows. With `gaps`, a NULL row gives zeros. */
XPD_INLINE void copy_rows(const Term *terms, uint32_t n, bool gaps, const Range &range,
                          const Rows &to)
{
    if (!range.aligned || gaps) {
        copy_bytes(terms, n, range, to);
    } else if (n == 1) {
        copy_tiles<1>(terms, 0, n, range, to);
    } else if (n <= 4) {
        copy_tiles<4>(terms, 0, n, range, to);
    } else {
#pragma unroll 1
        for (uint32_t r = 0; r < n; r += 8)
            copy_tiles<8>(terms, r, n, range, to);
    }
}

XPD_COLD void copy_apart(const Term *terms, uint32_t n, bool gaps, Range range, Rows to)
{
    copy_rows(terms, n, gaps, range, to);
}
