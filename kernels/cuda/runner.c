/* The CUDA back end: launch plans, and the daemon's own launches. */
#include "kernels/backend.h"
#include "kernels/cpu/yield.h"
#include "proto/lines.h"
#include "proto/parameters.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    const xpd_gpu_t *gpu;
    xpd_launcher_t launcher;
    void *stream;
    xpd_shape_t shape;
    const xpd_view_t *latest; /* It may gain in-place areas. */
} runner_t;

extern const unsigned char xpd_one_node[], xpd_spanning[], xpd_one_node_masks[],
    xpd_spanning_masks[], xpd_one_node_steps[], xpd_any_steps[], xpd_one_node_waves[],
    xpd_without_lines[];
extern const size_t xpd_one_node_bytes, xpd_spanning_bytes, xpd_one_node_masks_bytes,
    xpd_spanning_masks_bytes, xpd_one_node_steps_bytes, xpd_any_steps_bytes,
    xpd_one_node_waves_bytes, xpd_without_lines_bytes;

xpd_status_t xpd_cuda_check(const xpd_gpu_t *gpu)
{
    int version;
    char uuid[XPD_UUID_TEXT];
    XPD_TRY(XPD_CUDA(DriverGetVersion, &version));
    if (version / 1000 < XPD_NVCC_MAJOR) /* Within one major version, any driver will do. */
        return xpd_fail(XPD_ERR_UNSUPPORTED,
                        "the driver is for CUDA %d.%d, but the kernels were built with CUDA %d",
                        version / 1000, version % 1000 / 10, XPD_NVCC_MAJOR);
    if (gpu->major < 8)
        return xpd_fail(XPD_ERR_UNSUPPORTED, "%s is older than sm_80, which the kernels need",
                        xpd_uuid_text(&gpu->uuid, uuid));
    return XPD_OK;
}

bool xpd_has_cuda_kernels(void)
{
    return xpd_one_node_bytes;
}

#define IMAGE(name) ((xpd_image_t){name, name##_bytes})

void xpd_cuda_images(const xpd_view_t *view, xpd_image_t images[XPD_IMAGES])
{
    bool masks = xpd_masks(&view->shape), spans = xpd_spans_nodes(view);
    const xpd_image_t simple[2][2] = {{IMAGE(xpd_one_node), IMAGE(xpd_one_node_masks)},
                                      {IMAGE(xpd_spanning), IMAGE(xpd_spanning_masks)}};
    images[0] =
        spans || masks || xpd_has_lines(view) ? simple[spans][masks] : IMAGE(xpd_without_lines);
    images[1] = masks || spans ? IMAGE(xpd_any_steps) : IMAGE(xpd_one_node_steps);
    images[2] = IMAGE(xpd_one_node_waves);
}

#define BY_DTYPE(name) name "_bfloat16", name "_float16", name "_float32"
static const char *const operation_kernels[XPD_PLAN_KINDS] = {
    [XPD_PLAN_BARRIER] = "xpd_collective",
    [XPD_PLAN_COLLECTIVE] = "xpd_collective",
    [XPD_PLAN_SIMPLE] = BY_DTYPE("xpd_dispatch"),
    BY_DTYPE("xpd_combine"),
    [XPD_PLAN_IN_STEPS] = "xpd_dispatch_in_steps",
    "xpd_combine_in_steps",
    [XPD_PLAN_IN_LINES] = "xpd_dispatch_in_lines",
    "xpd_combine_in_lines",
    [XPD_PLAN_WEIGHTS] = "xpd_weights",
    [XPD_PLAN_IN_WAVES] = BY_DTYPE("xpd_dispatch_in_waves"),
    BY_DTYPE("xpd_combine_in_waves")};

static void plan_kernels(const xpd_view_t *view, uint32_t sms, bool ring, xpd_plan_t *plan)
{
    *plan = (xpd_plan_t){0};
    memcpy(&plan->view, view, sizeof *view);
    plan->launches[XPD_PLAN_NOTE] =
        (xpd_launch_t){"xpd_note", .blocks = 1, .threads = XPD_NOTE_WORDS};
    plan->launches[XPD_PLAN_MARK] =
        (xpd_launch_t){"xpd_stamp", .blocks = 1, .threads = 1, .early = true};
    plan->launches[XPD_PLAN_CHOICES] =
        (xpd_launch_t){"xpd_choices_kernel", .blocks = sms, .threads = XPD_CUDA_THREADS};
    if (ring) {
        plan->launches[XPD_PLAN_COPY] =
            (xpd_launch_t){"xpd_copy_runs", .blocks = sms, .threads = XPD_CUDA_THREADS};
        plan->launches[XPD_PLAN_RING] =
            (xpd_launch_t){"xpd_ring", .blocks = 1, .threads = 32, .early = true};
        return;
    }
    bool has_waves = !xpd_masks(&view->shape) && !xpd_spans_nodes(view);
    for (int kind = XPD_PLAN_BARRIER; kind < (has_waves ? XPD_PLAN_KINDS : XPD_PLAN_IN_WAVES);
         kind++) {
        xpd_launch_t *launch = &plan->launches[kind];
        *launch = (xpd_launch_t){.blocks = kind == XPD_PLAN_BARRIER ? 1 : sms,
                                 .threads = XPD_CUDA_THREADS,
                                 .early = true};
        snprintf(launch->kernel, sizeof launch->kernel, "%s", operation_kernels[kind]);
    }
}

void xpd_cuda_plan(const xpd_view_t *view, uint32_t sms, xpd_plan_t *plan)
{
    plan_kernels(view, sms, view->shape.executor == XPD_EXECUTOR_DAEMON, plan);
    memset(plan->view.bases, 0, sizeof plan->view.bases);
}

static void drain(void *opened)
{
    runner_t *runner = opened;
    int entered = xpd_gpu_enter(runner->gpu);
    if (runner->stream)
        xpd_cuda.StreamSynchronize(runner->stream);
    xpd_gpu_exit(runner->gpu, entered);
}

static void close_runner(void *opened)
{
    runner_t *runner = opened;
    drain(runner);
    int entered = xpd_gpu_enter(runner->gpu);
    if (runner->stream)
        xpd_cuda.StreamDestroy(runner->stream);
    xpd_launcher_close(&runner->launcher);
    xpd_gpu_exit(runner->gpu, entered);
    free(runner);
}

static xpd_status_t open_runner(const xpd_view_t *view, const xpd_gpu_t *gpu, uint32_t sms,
                                void **opened)
{
    runner_t *runner = calloc(1, sizeof *runner);
    if (!runner)
        return xpd_fail(XPD_ERR_NO_MEMORY, "cannot allocate a CUDA runner");
    runner->gpu = gpu;
    runner->shape = view->shape;
    runner->latest = view;
    plan_kernels(view, sms, false, &runner->launcher.plan);
    xpd_image_t images[XPD_IMAGES];
    xpd_cuda_images(view, images);
    int entered = xpd_gpu_enter(gpu);
    xpd_status_t status = xpd_launcher_open(&runner->launcher, gpu, images);
    if (status == XPD_OK) /* 0 is the default and the least; the driver clamps the others. */
        status = XPD_CUDA(StreamCreateWithPriority, &runner->stream, XPD_CU_STREAM_NON_BLOCKING,
                          -(int)xpd_level(&runner->shape));
    xpd_gpu_exit(gpu, entered);
    if (status == XPD_OK)
        *opened = runner;
    else
        close_runner(runner);
    return status;
}

static xpd_status_t run(void *opened, xpd_job_t *job, uint64_t epoch)
{
    (void)epoch; /* The kernels count it themselves. */
    runner_t *runner = opened;
    if (xpd_job_is_in_place(job))
        memcpy(&runner->launcher.plan.view, runner->latest, sizeof *runner->latest);
    xpd_yield_claim(xpd_level(&runner->shape), xpd_now_ns()); /* Launching takes a core too. */
    int entered = xpd_gpu_enter(runner->gpu);
    xpd_status_t status = xpd_launcher_run(&runner->launcher, &runner->shape, job, runner->stream);
    xpd_gpu_exit(runner->gpu, entered);
    return status;
}

const xpd_backend_t xpd_cuda_backend = {open_runner, run, NULL, drain, close_runner};
