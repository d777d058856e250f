/* The AVX-512 level: the operations that rows_vector.h needs, on 512-bit vectors. */
#include "kernels/cpu/rows_formats.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx2,fma,f16c,avx512f,avx512bw,avx512vl")))
#define LANES 16
#define OP(name) _mm512_##name

typedef float floats_t __attribute__((vector_size(4 * LANES)));
typedef uint32_t words_t __attribute__((vector_size(4 * LANES)));
typedef uint16_t shorts_t __attribute__((vector_size(4 * LANES)));
typedef __m512i native_t;

XPD_SPECIALISED TARGET floats_t two_halves(floats_t low, floats_t high)
{
    return _mm512_mask_blend_ps(0xff00, low, high);
}

XPD_SPECIALISED TARGET floats_t replace_nans(floats_t values, uint32_t bits)
{
    floats_t nan = (floats_t)_mm512_set1_epi32((int)bits);
    return _mm512_mask_mov_ps(values, _mm512_cmp_ps_mask(values, values, _CMP_UNORD_Q), nan);
}

XPD_SPECIALISED TARGET floats_t widen_halves(const void *at)
{
    return _mm512_cvtph_ps(_mm256_loadu_si256(at));
}

XPD_SPECIALISED TARGET void narrow_halves(void *at, floats_t values)
{
    _mm256_storeu_si256(at, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

XPD_SPECIALISED TARGET words_t widen_bytes(const void *at)
{
    return (words_t)_mm512_cvtepu8_epi16(_mm256_loadu_si256(at));
}

XPD_SPECIALISED TARGET void stream_words(void *at, words_t words)
{
    _mm512_stream_si512(at, (__m512i)words);
}

XPD_SPECIALISED TARGET words_t in_order(words_t packed)
{
    return (words_t)_mm512_permutexvar_epi64(_mm512_set_epi64(7, 5, 3, 1, 6, 4, 2, 0),
                                             (__m512i)packed);
}

#include "kernels/cpu/rows_vector.h"
#include "kernels/cpu/rows_vector_formats.h"

const xpd_cpu_rows_t xpd_rows_avx512 = {"avx512", quantise, unpack, sum};
#endif
