/*
 * The formats and layouts of a dispatch. The checks, the library and both devices' kernels go by
 * these rows' traits, and name no format or layout. Rows are in the order of the public enums.
 */
#ifndef XPD_PROTO_FORMATS_H
#define XPD_PROTO_FORMATS_H

#include "proto/shape.h"

#define XPD_BLOCK 128 /* Channels under one scale, unless a trait says otherwise. */

enum {
    XPD_IS_FLOATS = 1 << 0,      /* Rows travel in the call's dtype. Other formats' are bytes. */
    XPD_IS_OPAQUE = 1 << 1,      /* The caller gives the bytes, and any scale words. */
    XPD_IS_QUANTISED = 1 << 2,   /* The publish makes both. */
    XPD_IS_FP4 = 1 << 3,         /* Its elements are E2M1, two to a byte, and not E4M3. */
    XPD_IS_BYTE_SCALED = 1 << 4, /* A scale is a byte, and not a float. */
    XPD_IS_POWER_OF_2 = 1 << 5,  /* Scales are rounded up to one. */
    XPD_IS_MX = 1 << 6,          /* Likewise, with no floor, and each for 32 channels. */
    XPD_IS_TWO_LEVEL = 1 << 7,   /* Each is an E4M3 for 16 channels, under the caller's float. */
    XPD_IS_PER_TOKEN = 1 << 8,   /* A row has one. */

    XPD_IS_BY_TOKEN = 1 << 9, /* The output has a row for each token, not each choice. */
    XPD_IS_PACKED = 1 << 10,  /* Experts share the capacity, each from an aligned row. */
    XPD_IS_PADDED = 1 << 11   /* Each expert has the whole capacity. */
};

/* Formats with no other traits are the usual ones, for which kernels have faster code. */
#define XPD_USUAL_TRAITS (XPD_IS_QUANTISED | XPD_IS_BYTE_SCALED | XPD_IS_POWER_OF_2)

/* Of a quantised combine. Its scales are powers of two, so a second rounding changes nothing. */
#define XPD_COMBINE_FORMAT XPD_FORMAT_FP8_UE8M0
#define XPD_COMBINE_TRAITS (XPD_IS_QUANTISED | XPD_IS_POWER_OF_2 | XPD_IS_BYTE_SCALED)

#define XPD_FORMATS(ROW)                                                                           \
    ROW(XPD_FORMAT_PLAIN, "plain", XPD_IS_FLOATS)                                                  \
    ROW(XPD_FORMAT_FP8, "fp8", XPD_IS_QUANTISED)                                                   \
    ROW(XPD_FORMAT_FP8_POW2, "fp8_pow2", XPD_IS_QUANTISED | XPD_IS_POWER_OF_2)                     \
    ROW(XPD_FORMAT_FP8_UE8M0, "fp8_ue8m0", XPD_COMBINE_TRAITS)                                     \
    ROW(XPD_FORMAT_PREQUANTISED, "prequantised", XPD_IS_OPAQUE)                                    \
    ROW(XPD_FORMAT_FP8_PER_TOKEN, "fp8_per_token", XPD_IS_QUANTISED | XPD_IS_PER_TOKEN)            \
    ROW(XPD_FORMAT_NVFP4, "nvfp4",                                                                 \
        XPD_IS_QUANTISED | XPD_IS_FP4 | XPD_IS_TWO_LEVEL | XPD_IS_BYTE_SCALED)                     \
    ROW(XPD_FORMAT_MXFP8, "mxfp8", XPD_IS_QUANTISED | XPD_IS_MX | XPD_IS_BYTE_SCALED)              \
    ROW(XPD_FORMAT_MXFP4, "mxfp4", XPD_IS_QUANTISED | XPD_IS_FP4 | XPD_IS_MX | XPD_IS_BYTE_SCALED)

#define XPD_LAYOUTS(ROW)                                                                           \
    ROW(XPD_LAYOUT_BY_EXPERT, "by_expert", XPD_IS_PACKED)                                          \
    ROW(XPD_LAYOUT_BY_EXPERT_PADDED, "by_expert_padded", XPD_IS_PADDED)                            \
    ROW(XPD_LAYOUT_BY_TOKEN, "by_token", XPD_IS_BY_TOKEN)

/* With a constant trait, this leaves a kernel only the comparisons of the rows that have it. */
#define XPD_ROW_HAS(id, name, traits) || (value == (id) && ((traits)&trait))
#define XPD_ROW_IN_COUNT(id, name, traits) id##_ROW,
enum { XPD_FORMATS(XPD_ROW_IN_COUNT) XPD_FORMAT_COUNT };
enum { XPD_LAYOUTS(XPD_ROW_IN_COUNT) XPD_LAYOUT_COUNT };

#define XPD_ROW_TRAITS(id, name, traits) | (value == (id) ? (traits) : 0)
/* 0 if there is no such format. Kernels find them in the job. */
XPD_INLINE uint32_t xpd_format_traits(uint32_t value)
{
    return 0 XPD_FORMATS(XPD_ROW_TRAITS);
}

XPD_INLINE bool xpd_layout_is(uint32_t value, uint32_t trait)
{
    return false XPD_LAYOUTS(XPD_ROW_HAS);
}

/* Of the channels under one scale. */
XPD_INLINE uint32_t xpd_block_log2(uint32_t traits)
{
    return traits & XPD_IS_PER_TOKEN   ? 15
           : traits & XPD_IS_TWO_LEVEL ? 4
           : traits & XPD_IS_MX        ? 5
                                       : 7;
}

/* Likewise, under one word of scales. */
XPD_INLINE uint32_t xpd_word_log2(uint32_t traits)
{
    return xpd_block_log2(traits) + (traits & XPD_IS_BYTE_SCALED ? 2 : 0);
}

/* The scale words that quantising makes for each token. */
XPD_INLINE uint32_t xpd_scale_words(uint32_t hidden, uint32_t traits)
{
    return traits & XPD_IS_QUANTISED ? xpd_ceil_div(hidden, 1U << xpd_word_log2(traits)) : 0;
}

/* As a row travels and arrives. */
XPD_INLINE uint32_t xpd_row_bytes(uint32_t hidden, uint32_t dtype, uint32_t traits)
{
    if (traits & XPD_IS_FLOATS)
        return hidden * xpd_dtype_bytes(dtype);
    return traits & XPD_IS_FP4 ? xpd_ceil_div(hidden, 2) : hidden;
}

#endif
