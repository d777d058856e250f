#include "proto/plan.h"

#include "proto/lines.h"
#include "proto/wire.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

/* A process's groups share one copy of an image: more would crowd the GPU's instruction caches. */
typedef struct xpd_module {
    struct xpd_module *next;
    const xpd_gpu_t *gpu;
    void *loaded;
    uint32_t users;
    size_t bytes;
    char image[];
} module_t;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static module_t *modules;

static xpd_status_t find_module(const xpd_gpu_t *gpu, const void *image, size_t bytes,
                                module_t **found)
{
    module_t *module = modules;
    while (module && (module->gpu != gpu || module->bytes != bytes ||
                      memcmp(module->image, image, bytes) != 0))
        module = module->next;
    if (!module) {
        void *loaded;
        XPD_TRY(XPD_CUDA(ModuleLoadData, &loaded, image));
        module = malloc(sizeof *module + bytes);
        if (!module) {
            xpd_cuda.ModuleUnload(loaded);
            return xpd_fail(XPD_ERR_NO_MEMORY, "cannot keep a kernel image of %zu bytes", bytes);
        }
        *module = (module_t){modules, gpu, loaded, 0, bytes};
        memcpy(module->image, image, bytes);
        modules = module;
    }
    module->users++;
    *found = module;
    return XPD_OK;
}

xpd_status_t xpd_launcher_open(xpd_launcher_t *launcher, const xpd_gpu_t *gpu,
                               const xpd_image_t images[XPD_IMAGES])
{
    for (int kind = 0; kind < XPD_PLAN_KINDS; kind++) {
        xpd_launch_t *launch = &launcher->plan.launches[kind];
        if (!launch->kernel[0])
            continue;
        int image = (kind >= XPD_PLAN_IN_STEPS) + (kind >= XPD_PLAN_IN_WAVES);
        module_t **module = &launcher->modules[image];
        pthread_mutex_lock(&lock);
        xpd_status_t status =
            *module ? XPD_OK : find_module(gpu, images[image].data, images[image].bytes, module);
        pthread_mutex_unlock(&lock);
        XPD_TRY(status);
        XPD_TRY(XPD_CUDA(ModuleGetFunction, &launcher->kernels[kind], (*module)->loaded,
                         launch->kernel));
        /* Forces the load now: a lazy one would wait for kernels that wait for this one. */
        int version;
        XPD_TRY(XPD_CUDA(FuncGetAttribute, &version, XPD_CU_FUNC_ATTRIBUTE_PTX_VERSION,
                         launcher->kernels[kind]));
        /* Code made from older PTX lacks the wait, whatever GPU it runs on. */
        launch->early = launch->early && version >= 90;
    }
    return XPD_OK;
}

static uint32_t blocks_of(const xpd_launch_t *launch, uint32_t sms)
{
    return sms ? xpd_min(sms, launch->blocks) : launch->blocks;
}

static xpd_status_t launch_on(xpd_launcher_t *launcher, uint32_t kind, uint32_t sms,
                              void **parameters, void *stream)
{
    const xpd_launch_t *launch = &launcher->plan.launches[kind];
    const xpd_cu_launch_attribute_t early = {
        .id = XPD_CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, .value = 1};
    const xpd_cu_launch_t config = {.grid = {blocks_of(launch, sms), 1, 1},
                                    .block = {launch->threads, 1, 1},
                                    .shared_bytes = launch->shared_bytes,
                                    .stream = stream,
                                    .attributes = &early,
                                    .attribute_count = launch->early != 0};
    return XPD_CUDA(LaunchKernelEx, &config, launcher->kernels[kind], parameters, NULL);
}

/* What one SM moves in two rounds of its warps, or a little more. */
#define LARGE_BYTES (256 << 10)
/* For each SM. Below this, overlapping the wire gains less than the kernel for it costs. */
#define OVERLAPPED_BYTES (32 << 10)

/* Of a dispatch or a combine. A kernel that can do more is slower at the rest. */
static uint32_t choose_kernel(const xpd_plan_t *plan, const xpd_shape_t *shape,
                              const xpd_job_t *job)
{
    uint32_t combines = job->kind == XPD_KIND_COMBINE;
    if (xpd_job_sends_weights(job))
        return XPD_PLAN_WEIGHTS;
    if (job->flags & XPD_JOB_LINES)
        return XPD_PLAN_IN_LINES + combines;
    uint64_t blocks = blocks_of(&plan->launches[XPD_PLAN_SIMPLE], job->sms);
    bool overlaps_wire = xpd_spans_nodes((const xpd_view_t *)&plan->view) &&
                         (uint64_t)job->tokens * job->stride >
                             xpd_larger(XPD_PIECE_BYTES, blocks * OVERLAPPED_BYTES);
    if (overlaps_wire || xpd_folds_nodes(shape) || xpd_later_chunks(shape, job, job->most_tokens) ||
        (xpd_masks(shape) && xpd_job_lends(job)) || xpd_job_packs(job))
        return XPD_PLAN_IN_STEPS + combines;
    uint64_t bytes = (uint64_t)job->tokens * job->row_bytes * xpd_min(job->top_k, shape->ranks);
    bool large = job->phases != XPD_PHASE_COUNT && bytes > blocks * LARGE_BYTES;
    uint32_t typed = 3 * combines + job->dtype;
    if (!large && !(combines ? job->extra_bytes : xpd_job_is_in_place(job)))
        return XPD_PLAN_SIMPLE + typed;
    return plan->launches[XPD_PLAN_IN_WAVES].kernel[0] ? XPD_PLAN_IN_WAVES + typed
                                                       : XPD_PLAN_IN_STEPS + combines;
}

bool xpd_prefers_lines(const xpd_plan_t *plan, const xpd_shape_t *shape, const xpd_job_t *job)
{
    /* FP4 counts as FP8, since a publish takes it as many jobs. */
    uint32_t traits = xpd_format_traits(job->format) & ~(uint32_t)XPD_IS_FP4;
    uint64_t bytes = (uint64_t)xpd_row_bytes(job->hidden, job->dtype, traits) *
                     xpd_min(job->top_k, shape->ranks);
    return job->tokens * bytes < plan->line_bytes && !job->at[XPD_ARG_IN_RANK] &&
           !xpd_job_is_in_place(job);
}

/* A rank that sends none may be sent some. Clears the flag of a job that cannot take them. */
static void plan_lines(const xpd_view_t *view, xpd_job_t *job)
{
    bool dispatches = job->kind == XPD_KIND_DISPATCH;
    uint32_t row = xpd_ceil_div(job->row_bytes, XPD_STRIP_BYTES);
    uint32_t words = job->scale_words + xpd_ceil_div(job->extra_bytes, 4);
    /* The first strip of side data has the routes too. */
    uint32_t strips = dispatches ? row + xpd_ceil_div(words ? words : 1, 32)
                                 : row * (job->flags & XPD_JOB_UNFOLDED ? job->top_k : 1);
    uint32_t most = xpd_min(xpd_min(view->lines.strips / strips, job->ring_tokens),
                            xpd_min(XPD_CUDA_THREADS / job->top_k, XPD_MAX_LINED_TOKENS));
    bool whole = job->row_bytes % 16 == 0 && !((job->traits & XPD_IS_FP4) && job->hidden % 2);
    bool suits = whole && job->experts <= XPD_MAX_LINED_EXPERTS &&
                 (dispatches || !(job->extra_bytes || job->format || xpd_job_sends_weights(job)));
    job->lines.row_strips = row;
    job->lines.token_strips = strips;
    job->lines.side_words = words;
    job->lines.too_many = suits ? most + 1 : 0;
    if (!xpd_has_lines(view) || job->tokens >= job->lines.too_many ||
        job->phases == XPD_PHASE_COUNT)
        job->flags &= ~(uint32_t)XPD_JOB_LINES;
}

xpd_status_t xpd_launcher_run(xpd_launcher_t *launcher, const xpd_shape_t *shape, xpd_job_t *job,
                              void *stream)
{
    uint32_t kind = job->kind == XPD_KIND_BARRIER ? XPD_PLAN_BARRIER : XPD_PLAN_COLLECTIVE;
    if (!xpd_job_is_collective(job)) {
        plan_lines((const xpd_view_t *)&launcher->plan.view, job);
        kind = choose_kernel(&launcher->plan, shape, job);
    }
    uint32_t sms = job->sms;
    if (kind == XPD_PLAN_WEIGHTS) /* A thread for each received token is plenty. */
        sms = xpd_min(sms ? sms : UINT32_MAX, xpd_ceil_div(job->max_received, XPD_CUDA_THREADS));
    void *parameters[] = {&launcher->plan.view, job};
    return launch_on(launcher, kind, sms, parameters, stream);
}

xpd_status_t xpd_launcher_post(xpd_launcher_t *launcher, xpd_job_t *posted, xpd_job_t *own,
                               void *stream)
{
    void *parameters[] = {&launcher->plan.view, posted, own};
    return launch_on(launcher, XPD_PLAN_RING, 0, parameters, stream);
}

xpd_status_t xpd_launcher_copy(xpd_launcher_t *launcher, xpd_runs_copy_t *copy, void *stream)
{
    void *parameters[] = {copy};
    return launch_on(launcher, XPD_PLAN_COPY, 0, parameters, stream);
}

xpd_status_t xpd_launcher_write(xpd_launcher_t *launcher, void *to, const void *from, size_t bytes,
                                void *stream)
{
    xpd_note_t note = {0};
    void *parameters[] = {&note};
    for (size_t at = 0; at < bytes; at += sizeof note.words) {
        size_t taken = bytes - at < sizeof note.words ? bytes - at : sizeof note.words;
        note.to = (uint64_t)to + at;
        note.count = taken / sizeof *note.words;
        memcpy(note.words, (const char *)from + at, taken);
        XPD_TRY(launch_on(launcher, XPD_PLAN_NOTE, 0, parameters, stream));
    }
    return XPD_OK;
}

xpd_status_t xpd_launcher_count(xpd_launcher_t *launcher, xpd_choices_job_t *job, void *stream)
{
    void *parameters[] = {job};
    return launch_on(launcher, XPD_PLAN_CHOICES, xpd_choices_tasks(job), parameters, stream);
}

xpd_status_t xpd_launcher_mark(xpd_launcher_t *launcher, uint32_t label, void *stream)
{
    void *parameters[] = {&launcher->plan.view, &label};
    return launch_on(launcher, XPD_PLAN_MARK, 0, parameters, stream);
}

static void release_module(module_t *module)
{
    module_t **link = &modules;
    pthread_mutex_lock(&lock);
    while (*link != module)
        link = &(*link)->next;
    bool last = --module->users == 0;
    if (last)
        *link = module->next;
    pthread_mutex_unlock(&lock);
    if (last) { /* Outside the lock, because it can wait for kernels. */
        xpd_cuda.ModuleUnload(module->loaded);
        free(module);
    }
}

void xpd_launcher_close(xpd_launcher_t *launcher)
{
    for (int i = 0; i < XPD_IMAGES && launcher->modules[i]; i++)
        release_module(launcher->modules[i]);
    memset((void *)launcher->modules, 0, sizeof launcher->modules);
}
