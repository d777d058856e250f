#include "base/trial.h"

#include "base/wait.h"

#include <unistd.h>

#define WORDS 8192
#define TIMED_READS 3

static uint32_t word_at(uint32_t seed, uint32_t index)
{
    return (seed + index) * 0x9e3779b1U;
}

static xpd_status_t write_pattern(const xpd_gpu_t *gpu, char *at, uint32_t seed)
{
    uint32_t words[WORDS];
    for (uint32_t i = 0; i < WORDS; i++)
        words[i] = word_at(seed, i);
    return xpd_gpu_write(gpu, at, words, sizeof words);
}

static xpd_status_t check_pattern(const xpd_gpu_t *gpu, const char *at, uint32_t seed,
                                  const char *how)
{
    uint32_t words[WORDS];
    XPD_TRY(xpd_gpu_write(gpu, words, at, sizeof words));
    for (uint32_t i = 0; i < WORDS; i++)
        if (words[i] != word_at(seed, i))
            return xpd_fail(XPD_ERR_MISMATCH,
                            "data %s the mapping was stale or wrong from byte %zu", how,
                            i * sizeof *words);
    return XPD_OK;
}

xpd_status_t xpd_trial_open(xpd_trial_t *trial, const xpd_gpu_t *owner, size_t bytes)
{
    *trial = (xpd_trial_t){.fd = -1, .seed = (uint32_t)xpd_now_ns()};
    bytes = xpd_region_size(XPD_MEMORY_GPU, bytes);
    XPD_TRY(xpd_mapping_create(&trial->mapping, XPD_MEMORY_GPU, owner, bytes, "trial", &trial->fd));
    return write_pattern(owner, trial->mapping.base, trial->seed);
}

/* Through memory of its own, since a copy to the host need not cross between the GPUs. */
static xpd_status_t exchange(const xpd_mapping_t *near, const xpd_mapping_t *far, uint32_t seed,
                             double *read_rate)
{
    const xpd_gpu_t *gpu = near->gpu;
    int64_t least_ns = INT64_MAX;
    for (int left = read_rate ? TIMED_READS : 1; left; left--) {
        int64_t began = xpd_now_ns();
        XPD_TRY(xpd_gpu_write(gpu, near->base, far->base, far->stride));
        int64_t took = xpd_now_ns() - began;
        least_ns = took < least_ns ? took : least_ns;
    }
    if (read_rate)
        *read_rate = (double)far->stride * XPD_SECOND / (double)least_ns;
    XPD_TRY(check_pattern(gpu, near->base, seed, "read through"));
    XPD_TRY(write_pattern(gpu, near->base, ~seed));
    return xpd_gpu_write(gpu, far->base, near->base, WORDS * sizeof(uint32_t));
}

xpd_status_t xpd_trial_answer(const xpd_gpu_t *gpu, int fd, size_t bytes, uint32_t seed,
                              double *read_rate)
{
    xpd_mapping_t far;
    if (xpd_mapping_single(&far, XPD_MEMORY_GPU, gpu, bytes, fd) != XPD_OK)
        return XPD_ERR_UNSUPPORTED;
    xpd_trial_t own = {.fd = -1};
    xpd_status_t status = xpd_region_create(XPD_MEMORY_GPU, gpu, bytes, "trial", &own.fd);
    if (status == XPD_OK) /* It needs no clearing, since the first read overwrites all of it. */
        status = xpd_mapping_single(&own.mapping, XPD_MEMORY_GPU, gpu, bytes, own.fd);
    if (status == XPD_OK)
        status = exchange(&own.mapping, &far, seed, read_rate);
    xpd_trial_close(&own);
    xpd_mapping_close(&far);
    return status;
}

xpd_status_t xpd_trial_check(const xpd_trial_t *trial)
{
    return check_pattern(trial->mapping.gpu, trial->mapping.base, ~trial->seed, "written through");
}

void xpd_trial_close(xpd_trial_t *trial)
{
    xpd_mapping_close(&trial->mapping);
    if (trial->fd >= 0)
        close(trial->fd);
}
