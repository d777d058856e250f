#include "client/ctl/bench/replay.h"

#include "base/wait.h"

static void *array(const xpd_bench_rank_t *rank, xpd_bench_array_t which, int set)
{
    return rank->device[which] ? rank->device[which] + set * rank->work.set_bytes[which] : NULL;
}

static xpd_status_t dispatch(const xpd_bench_rank_t *rank, int set, xpd_handle_t *handle)
{
    const xpd_cell_t *cell = &rank->work.cell;
    bool padded = cell->layout == XPD_LAYOUT_BY_EXPERT_PADDED;
    xpd_dispatch_in_t in = {.size = sizeof in,
                            .tokens = cell->tokens,
                            .format = (xpd_format_t)cell->format,
                            .rows = array(rank, XPD_ARRAY_TOKENS, set),
                            .ids = array(rank, XPD_ARRAY_IDS, set),
                            .weights = cell->unfolded ? NULL : array(rank, XPD_ARRAY_WEIGHTS, set),
                            .id_type = XPD_INT64,
                            .scales = array(rank, XPD_ARRAY_TOKEN_SCALES, set),
                            .global_scale = array(rank, XPD_ARRAY_GLOBAL_SCALE, set)};
    if (in.scales)
        in.scale_words = (int32_t)rank->work.pool.scale_words;
    xpd_dispatch_out_t out = {.size = sizeof out,
                              .layout = (xpd_layout_t)cell->layout,
                              .capacity = rank->work.routing.capacity,
                              .scale_order =
                                  padded ? XPD_SCALES_COLUMN_MAJOR : XPD_SCALES_ROW_MAJOR,
                              .rows = array(rank, XPD_ARRAY_ROWS, set),
                              .scales = array(rank, XPD_ARRAY_SCALES, set),
                              .counts = array(rank, XPD_ARRAY_COUNTS, set),
                              .offsets = array(rank, XPD_ARRAY_OFFSETS, set),
                              .weights = array(rank, XPD_ARRAY_LOCAL_WEIGHTS, set),
                              .ids = array(rank, XPD_ARRAY_LOCAL_IDS, set),
                              .id_type = XPD_INT64,
                              .in_place = cell->dispatch_in_place};
    return xpd_dispatch(rank->group, &in, &out, rank->stream, handle);
}

static xpd_status_t combine(const xpd_bench_rank_t *rank, int set, xpd_handle_t handle)
{
    xpd_combine_in_t in = {.size = sizeof in,
                           .handle = handle,
                           .rows = array(rank, XPD_ARRAY_EXPERT_ROWS, set),
                           .unfolded = rank->work.cell.unfolded,
                           .in_place = rank->work.cell.in_place,
                           .format =
                               rank->work.cell.fp8_combine ? XPD_FORMAT_FP8 : XPD_FORMAT_PLAIN};
    xpd_combine_out_t out = {.size = sizeof out,
                             .rows = array(rank, XPD_ARRAY_COMBINED, set),
                             .weights = in.unfolded ? array(rank, XPD_ARRAY_WEIGHTS, set) : NULL};
    return xpd_combine(rank->group, &in, &out, rank->stream);
}

static xpd_status_t copy_floor(const xpd_bench_rank_t *rank, int set)
{
    const xpd_floor_t *floor = &rank->floor;
    size_t second = floor->part_bytes[0], slot = second + floor->part_bytes[1];
    const uint8_t *from = floor->slots + set % floor->sources * slot;
    uint8_t *to = floor->slots + floor->sources * slot;
    XPD_TRY(xpd_bench_rank_copy(rank, to, from, floor->bytes[0]));
    return xpd_bench_rank_copy(rank, to + second, from + second, floor->bytes[1]);
}

/* Sets `spent` to a handle that is no longer needed, if there is one. */
static xpd_status_t issue_step(const xpd_replay_t *replay, int set, xpd_handle_t *spent)
{
    const xpd_bench_rank_t *rank = replay->rank;
    switch (replay->step) {
    case XPD_STEP_DISPATCH:
        return dispatch(rank, set, replay->kept ? &replay->kept[set] : spent);
    case XPD_STEP_COMBINE:
        return combine(rank, set, replay->kept[set]);
    case XPD_STEP_PAIR:
        XPD_TRY(dispatch(rank, set, spent));
        return combine(rank, set, *spent);
    default:
        return copy_floor(rank, set);
    }
}

/* After an error the rank leaves, which frees its handles. */
static xpd_status_t issue(const xpd_replay_t *replay)
{
    const xpd_bench_rank_t *rank = replay->rank;
    for (int i = 0; i < replay->steps; i++) {
        xpd_handle_t spent = 0;
        XPD_TRY(issue_step(replay, (replay->first_set + i) % rank->work.cell.sets, &spent));
        if (spent)
            XPD_TRY(xpd_handle_release(rank->group, spent));
    }
    return XPD_OK;
}

xpd_status_t xpd_replay_prepare(xpd_replay_t *replay)
{
    void *stream = replay->rank->stream, *graph = NULL;
    if (replay->rank->work.cell.eager)
        return XPD_OK;
    XPD_TRY(XPD_CUDA(StreamBeginCapture, stream, XPD_CU_STREAM_CAPTURE_MODE_RELAXED));
    xpd_status_t status = issue(replay);
    int ended = xpd_cuda.StreamEndCapture(stream, &graph);
    if (status == XPD_OK)
        status = xpd_cuda_status(ended, "cuStreamEndCapture");
    if (status == XPD_OK)
        status = XPD_CUDA(GraphInstantiate, &replay->graph, graph, 0);
    if (graph)
        xpd_cuda.GraphDestroy(graph);
    XPD_TRY(status);
    /* Or the first launch would do it, while other ranks' kernels wait. */
    XPD_TRY(XPD_CUDA(GraphUpload, replay->graph, stream));
    return XPD_CUDA(StreamSynchronize, stream);
}

void xpd_replay_free(xpd_replay_t *replay)
{
    if (replay->graph)
        xpd_cuda.GraphExecDestroy(replay->graph);
}

static xpd_status_t time_on_cpu(const xpd_replay_t *replay, int64_t *ns)
{
    int64_t start = xpd_now_ns();
    XPD_TRY(issue(replay));
    *ns = xpd_now_ns() - start;
    return XPD_OK;
}

static xpd_status_t time_on_gpu(const xpd_replay_t *replay, int64_t *ns)
{
    const xpd_bench_rank_t *rank = replay->rank;
    float ms;
    XPD_TRY(XPD_CUDA(EventRecord, rank->start, rank->stream));
    XPD_TRY(replay->graph ? XPD_CUDA(GraphLaunch, replay->graph, rank->stream) : issue(replay));
    XPD_TRY(XPD_CUDA(EventRecord, rank->end, rank->stream));
    XPD_TRY(xpd_wait(rank->group, rank->stream));
    XPD_TRY(XPD_CUDA(EventElapsedTime, &ms, rank->start, rank->end));
    *ns = (int64_t)((double)ms * XPD_MS);
    return XPD_OK;
}

xpd_status_t xpd_replay_run(const xpd_replay_t *replay, int64_t *ns)
{
    XPD_TRY(xpd_team_barrier(replay->rank->team));
    XPD_TRY(xpd_bench_rank_line_up(replay->rank)); /* On a GPU, the start event follows it. */
    XPD_TRY(replay->rank->gpu ? time_on_gpu(replay, ns) : time_on_cpu(replay, ns));
    return xpd_team_barrier(replay->rank->team);
}
