/* The AVX2 level: the operations that rows_vector.h needs, on 256-bit vectors. */
#include "kernels/cpu/rows_formats.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx2,fma,f16c")))
#define LANES 8
#define OP(name) _mm256_##name

typedef float floats_t __attribute__((vector_size(4 * LANES)));
typedef uint32_t words_t __attribute__((vector_size(4 * LANES)));
typedef uint16_t shorts_t __attribute__((vector_size(4 * LANES)));
typedef __m256i native_t;

XPD_SPECIALISED TARGET floats_t two_halves(floats_t low, floats_t high)
{
    return _mm256_blend_ps(low, high, 0xf0);
}

XPD_SPECIALISED TARGET floats_t replace_nans(floats_t values, uint32_t bits)
{
    floats_t nan = (floats_t)_mm256_set1_epi32((int)bits);
    return _mm256_blendv_ps(values, nan, _mm256_cmp_ps(values, values, _CMP_UNORD_Q));
}

XPD_SPECIALISED TARGET floats_t widen_halves(const void *at)
{
    return _mm256_cvtph_ps(_mm_loadu_si128(at));
}

XPD_SPECIALISED TARGET void narrow_halves(void *at, floats_t values)
{
    _mm_storeu_si128(at, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

XPD_SPECIALISED TARGET words_t widen_bytes(const void *at)
{
    return (words_t)_mm256_cvtepu8_epi16(_mm_loadu_si128(at));
}

XPD_SPECIALISED TARGET void stream_words(void *at, words_t words)
{
    _mm256_stream_si256(at, (__m256i)words);
}

XPD_SPECIALISED TARGET words_t in_order(words_t packed)
{
    return (words_t)_mm256_permute4x64_epi64((__m256i)packed, _MM_SHUFFLE(3, 1, 2, 0));
}

#include "kernels/cpu/rows_vector.h"
#include "kernels/cpu/rows_vector_formats.h"

const xpd_cpu_rows_t xpd_rows_avx2 = {"avx2", quantise, unpack, sum};
#endif
