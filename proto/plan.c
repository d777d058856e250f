#include "proto/plan.h"

xpd_status_t xpd_launcher_open(xpd_launcher_t *launcher, const void *image)
{
    XPD_TRY(XPD_CUDA(ModuleLoadData, &launcher->module, image));
    for (int kind = 0; kind < XPD_PLAN_KINDS; kind++) {
        const char *name = launcher->plan.launches[kind].kernel;
        if (!name[0])
            continue;
        XPD_TRY(XPD_CUDA(ModuleGetFunction, &launcher->kernels[kind], launcher->module, name));
        /* Forces the load now: a lazy one would wait for kernels that wait for this one. */
        int unused;
        XPD_TRY(XPD_CUDA(FuncGetAttribute, &unused, 0, launcher->kernels[kind]));
    }
    return XPD_OK;
}

xpd_status_t xpd_launcher_run(xpd_launcher_t *launcher, xpd_job_t *job, void *stream)
{
    const xpd_launch_t *launch = &launcher->plan.launches[job->kind];
    void *parameters[] = {&launcher->plan.view, job};
    const xpd_cu_launch_attribute_t early = {
        .id = XPD_CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, .value = 1};
    const xpd_cu_launch_t config = {.grid = {launch->blocks, 1, 1},
                                    .block = {launch->threads, 1, 1},
                                    .shared_bytes = launch->shared_bytes,
                                    .stream = stream,
                                    .attributes = &early,
                                    .attribute_count = launch->early != 0};
    return XPD_CUDA(LaunchKernelEx, &config, launcher->kernels[job->kind], parameters, NULL);
}

void xpd_launcher_close(xpd_launcher_t *launcher)
{
    if (launcher->module)
        xpd_cuda.ModuleUnload(launcher->module);
    launcher->module = NULL;
}
