/* The launch plan: how to run the daemon's CUDA kernels without knowing them. */
#ifndef XPD_PROTO_PLAN_H
#define XPD_PROTO_PLAN_H

#include "base/gpu.h"
#include "proto/parameters.h"

/* A client maps regions of these roles for its kernels, without knowing what they hold. */
#define XPD_KERNEL_ROLES 10

/*
 * A graph keeps the view that it was captured with, and a readmit brings another. So under the
 * mask policy the client keeps a copy of its latest in GPU memory, and gives that address here.
 */
#define XPD_LATEST_VIEW 9

/* A kernel's first parameter, as a client sees it. The second is the job. */
typedef struct {
    uint64_t bases[XPD_KERNEL_ROLES]; /* Where this process mapped each role's regions. */
    uint64_t generation;              /* Readmits so far. */
    uint64_t geometry[24];            /* The daemon's own business. */
} xpd_opaque_view_t;

typedef struct {
    char kernel[48]; /* Empty if the daemon has none for this kind of job. */
    uint32_t blocks, threads, shared_bytes;
    uint32_t early; /* It may start before the stream's last kernel ends, and waits for it. */
} xpd_launch_t;

/* The entries of a plan. The first five take other parameters than a view and a job. */
enum {
    XPD_PLAN_NOTE,    /* An xpd_note_t. */
    XPD_PLAN_MARK,    /* The view and a label's number. */
    XPD_PLAN_CHOICES, /* An xpd_choices_job_t. */
    XPD_PLAN_COPY,    /* An xpd_runs_copy_t. */
    XPD_PLAN_RING,    /* The view, a job to post, and that job with the poster's addresses. */
    XPD_PLAN_BARRIER,
    XPD_PLAN_COLLECTIVE,
    XPD_PLAN_SIMPLE, /* [dispatch, combine][dtype] */
    /* From the second image. The first two are each [dispatch, combine]. */
    XPD_PLAN_IN_STEPS = XPD_PLAN_SIMPLE + 6,
    XPD_PLAN_IN_LINES = XPD_PLAN_IN_STEPS + 2,
    XPD_PLAN_WEIGHTS = XPD_PLAN_IN_LINES + 2,
    /* As the simple ones, from the third. A plan may leave their work to those in steps. */
    XPD_PLAN_IN_WAVES,
    XPD_PLAN_KINDS = XPD_PLAN_IN_WAVES + 6
};

#define XPD_IMAGES 3

/* CUDA kernels for every architecture. */
typedef struct {
    const void *data;
    size_t bytes;
} xpd_image_t;

typedef struct {
    xpd_opaque_view_t view;
    xpd_launch_t launches[XPD_PLAN_KINDS];
    uint64_t line_bytes; /* A dispatch of fewer goes as lines, if it fits them. */
} xpd_plan_t;

/* A plan with its kernels loaded. Its functions need the GPU to be current. */
typedef struct {
    xpd_plan_t plan;
    struct xpd_module *modules[XPD_IMAGES];
    void *kernels[XPD_PLAN_KINDS];
} xpd_launcher_t;

xpd_status_t xpd_launcher_open(xpd_launcher_t *launcher, const xpd_gpu_t *gpu,
                               const xpd_image_t images[XPD_IMAGES]);
/* A dispatch's choice, by the most bytes that its tokens can make over all readers. */
bool xpd_prefers_lines(const xpd_plan_t *plan, const xpd_shape_t *shape, const xpd_job_t *job);
xpd_status_t xpd_launcher_run(xpd_launcher_t *launcher, const xpd_shape_t *shape, xpd_job_t *job,
                              void *stream);
/* Under the daemon executor: `posted` has references, and `own` the addresses behind them. */
xpd_status_t xpd_launcher_post(xpd_launcher_t *launcher, xpd_job_t *posted, xpd_job_t *own,
                               void *stream);
xpd_status_t xpd_launcher_copy(xpd_launcher_t *launcher, xpd_runs_copy_t *copy, void *stream);
/* Queues a write of whole 8-byte words to GPU memory. `from` is read before this returns. */
xpd_status_t xpd_launcher_write(xpd_launcher_t *launcher, void *to, const void *from, size_t bytes,
                                void *stream);
xpd_status_t xpd_launcher_count(xpd_launcher_t *launcher, xpd_choices_job_t *job, void *stream);
xpd_status_t xpd_launcher_mark(xpd_launcher_t *launcher, uint32_t label, void *stream);
void xpd_launcher_close(xpd_launcher_t *launcher);

#endif
