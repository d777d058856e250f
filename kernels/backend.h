/* The table through which the daemon runs one rank's kernels, on either device. */
#ifndef XPD_KERNELS_BACKEND_H
#define XPD_KERNELS_BACKEND_H

#include "proto/layout.h"
#include "proto/plan.h"

typedef struct {
    /* On the CPU, `gpu` is NULL and `sms` counts threads. The view's memory must outlive it. */
    xpd_status_t (*open)(const xpd_view_t *view, const xpd_gpu_t *gpu, uint32_t sms, void **runner);
    /*
     * Runs one phase of a checked job whose slot is free or whose flags are up, so it never
     * waits. A job with a sequence is marked done when its work is.
     */
    xpd_status_t (*run)(void *runner, xpd_job_t *job, uint64_t epoch);
    /*
     * Does what it can of a first collect whose headers are here, but not all its rows. `run` then
     * does the rest. May be NULL.
     */
    void (*run_early)(void *runner, xpd_job_t *job, uint64_t epoch);
    /* Returns when no kernel uses a buffer any more. NULL if `run` is synchronous. */
    void (*drain)(void *runner);
    void (*close)(void *runner);
} xpd_backend_t;

extern const xpd_backend_t xpd_cpu_backend, xpd_cuda_backend;

/* False in a build without nvcc. */
bool xpd_has_cuda_kernels(void);
/* Fails if the GPU or its driver is too old for them. */
xpd_status_t xpd_cuda_check(const xpd_gpu_t *gpu);
void xpd_cuda_images(const xpd_view_t *view, xpd_image_t images[XPD_IMAGES]);
void xpd_cuda_plan(const xpd_view_t *view, uint32_t sms, xpd_plan_t *plan);

#endif
