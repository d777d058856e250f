/* Slow row arithmetic, from the formats' definitions. It shares no code with the kernels. */
#ifndef XPD_TESTS_C_REFERENCE_H
#define XPD_TESTS_C_REFERENCE_H

#include "expertd.h"

float reference_load(const void *row, uint32_t dtype, size_t index);
/* Rounds to nearest even. */
void reference_store(void *row, uint32_t dtype, size_t index, float value);

/* Rounds to nearest even, and saturates. */
uint8_t reference_to_fp8(float value);
float reference_from_fp8(uint8_t code);

/* These take the arguments of xpd_cpu_rows_t's functions. */
void reference_quantise(const void *row, uint32_t dtype, uint32_t hidden, uint32_t format,
                        float global, uint8_t *to, uint32_t *scales);
void reference_sum(const void *const *rows, const float *weights, uint32_t count, uint32_t dtype,
                   uint32_t hidden, void *to);

#endif
