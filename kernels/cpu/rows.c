/* Chooses the SIMD level. */
#include "kernels/cpu/rows_levels.h"

#include "base/error.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

static const char *const best_first[] = {"avx512", "avx2", "portable"};
#define LEVELS (sizeof best_first / sizeof *best_first)

static _Atomic(const xpd_cpu_rows_t *) chosen;

#ifdef __x86_64__
/* Not every compiler's __builtin_cpu_supports() knows this one. */
static bool has_f16c(void)
{
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}
#endif

const xpd_cpu_rows_t *xpd_cpu_rows_named(const char *name)
{
#ifdef __x86_64__
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c();
    bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                  __builtin_cpu_supports("avx512vl");
    if (avx512 && strcmp(name, xpd_rows_avx512.name) == 0)
        return &xpd_rows_avx512;
    if (avx2 && strcmp(name, xpd_rows_avx2.name) == 0)
        return &xpd_rows_avx2;
#endif
    return strcmp(name, xpd_rows_portable.name) == 0 ? &xpd_rows_portable : NULL;
}

const xpd_cpu_rows_t *xpd_cpu_rows(void)
{
    for (size_t i = 0; !chosen && i < LEVELS; i++)
        chosen = xpd_cpu_rows_named(best_first[i]);
    return chosen;
}

xpd_status_t xpd_cpu_rows_choose(const char *name)
{
    const xpd_cpu_rows_t *level = xpd_cpu_rows_named(name);
    if (level || strcmp(name, "auto") == 0) {
        chosen = level;
        return XPD_OK;
    }
    for (size_t i = 0; i < LEVELS; i++)
        if (strcmp(name, best_first[i]) == 0)
            return xpd_fail(XPD_ERR_UNSUPPORTED,
                            "this processor cannot run the %s kernels; its best are %s", name,
                            xpd_cpu_rows()->name);
    return xpd_fail(XPD_ERR_INVALID,
                    "the CPU kernels are auto, portable, avx2 or avx512, not \"%s\"", name);
}
