/*
 * The formats and layouts of a dispatch. The checks, the library and both devices' kernels go by
 * these rows' traits, and name no format or layout. Rows are in the order of the public enums.
 */
#ifndef XPD_PROTO_FORMATS_H
#define XPD_PROTO_FORMATS_H

#include "proto/shape.h"

#define XPD_BLOCK 128 /* Channels under one FP8 scale. */

enum {
    XPD_IS_FLOATS = 1,     /* Rows travel in the call's dtype. Other formats' are bytes. */
    XPD_IS_OPAQUE = 2,     /* The caller gives the bytes, and any scale words. */
    XPD_IS_QUANTISED = 4,  /* The publish makes both. */
    XPD_IS_POWER_OF_2 = 8, /* Its scales are rounded up to one. */
    XPD_IS_EXPONENTS = 16, /* Only their exponents are stored, a byte each. */
    XPD_IS_BY_TOKEN = 32,  /* The output has a row for each token, and not for each choice. */
    XPD_IS_PACKED = 64,    /* Experts share the capacity, each from a multiple of the alignment. */
    XPD_IS_PADDED = 128    /* Each expert has the whole capacity. */
};

#define XPD_FORMATS(ROW)                                                                           \
    ROW(XPD_FORMAT_PLAIN, "plain", XPD_IS_FLOATS)                                                  \
    ROW(XPD_FORMAT_FP8, "fp8", XPD_IS_QUANTISED)                                                   \
    ROW(XPD_FORMAT_FP8_POW2, "fp8_pow2", XPD_IS_QUANTISED | XPD_IS_POWER_OF_2)                     \
    ROW(XPD_FORMAT_FP8_UE8M0, "fp8_ue8m0",                                                         \
        XPD_IS_QUANTISED | XPD_IS_POWER_OF_2 | XPD_IS_EXPONENTS)                                   \
    ROW(XPD_FORMAT_PREQUANTISED, "prequantised", XPD_IS_OPAQUE)

#define XPD_LAYOUTS(ROW)                                                                           \
    ROW(XPD_LAYOUT_BY_EXPERT, "by_expert", XPD_IS_PACKED)                                          \
    ROW(XPD_LAYOUT_BY_EXPERT_PADDED, "by_expert_padded", XPD_IS_PADDED)                            \
    ROW(XPD_LAYOUT_BY_TOKEN, "by_token", XPD_IS_BY_TOKEN)

/* With a constant trait, this leaves a kernel only the comparisons of the rows that have it. */
#define XPD_ROW_HAS(id, name, traits) || (value == (id) && ((traits)&trait))
#define XPD_ROW_IN_COUNT(id, name, traits) id##_ROW,
enum { XPD_FORMATS(XPD_ROW_IN_COUNT) XPD_FORMAT_COUNT };
enum { XPD_LAYOUTS(XPD_ROW_IN_COUNT) XPD_LAYOUT_COUNT };

XPD_INLINE bool xpd_format_is(uint32_t value, uint32_t trait)
{
    return false XPD_FORMATS(XPD_ROW_HAS);
}

XPD_INLINE bool xpd_layout_is(uint32_t value, uint32_t trait)
{
    return false XPD_LAYOUTS(XPD_ROW_HAS);
}

/* The scale words that quantising makes for each token. */
XPD_INLINE uint32_t xpd_scale_words(uint32_t hidden, uint32_t format)
{
    uint32_t channels = xpd_format_is(format, XPD_IS_EXPONENTS) ? 4 * XPD_BLOCK : XPD_BLOCK;
    return xpd_format_is(format, XPD_IS_QUANTISED) ? xpd_ceil_div(hidden, channels) : 0;
}

#endif
