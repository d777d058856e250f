/* What the SIMD levels share. Only rows*.c include this. */
#ifndef XPD_KERNELS_CPU_ROWS_LEVELS_H
#define XPD_KERNELS_CPU_ROWS_LEVELS_H

#include "kernels/cpu/rows.h"
#include "kernels/scale.h"

extern const xpd_cpu_rows_t xpd_rows_portable;
#ifdef __x86_64__
extern const xpd_cpu_rows_t xpd_rows_avx2, xpd_rows_avx512;
#endif

/* Forced, so that each caller's constant dtype leaves no switch in a loop. */
#define XPD_SPECIALISED static inline __attribute__((always_inline))
/* Calls such a function, with the dtype as its first argument. */
#define XPD_WITH_DTYPE(function, dtype, ...)                                                       \
    ((dtype) == XPD_BF16   ? function(XPD_BF16, __VA_ARGS__)                                       \
     : (dtype) == XPD_FP16 ? function(XPD_FP16, __VA_ARGS__)                                       \
                           : function(XPD_FP32, __VA_ARGS__))

#define XPD_FLOAT_MAGNITUDE 0x7fffffffU /* Also the NaN that sums give. */
#define XPD_FLOAT_EXPONENT 0x7f800000U  /* Also infinity. */

/*
 * How every level rounds a magnitude v to E4M3. Let p be the power of two at or below v, but no
 * less than E4M3's least normal. Then p * 2^20 + v is a float whose last place is E4M3's, so the
 * addition does the rounding, subnormals included. Its low bits count steps of p / 8, and the code
 * is that count, plus 8 times the sum's exponent, less a bias.
 */
#define XPD_FP8_LEAST_NORMAL 0x1p-6F
#define XPD_FP8_SHIFTER 0x1p20F
#define XPD_FP8_BIAS (8 * (127 - 6 + 20))

/* Quantises one block of `count` values, of any kind. Returns the scale's bits. */
uint32_t xpd_quantise_block(const void *block, uint32_t dtype, uint32_t count, uint32_t format,
                            uint8_t *to);

#endif
