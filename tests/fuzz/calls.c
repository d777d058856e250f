#include "tests/fuzz/calls.h"

#include "base/wait.h"
#include "proto/collective.h"

/* Each rank's first buffers are the arrays of its handle. */
#define MOST_TOKENS 24
#define MOST_ARRAY_BYTES (1 << 20)

static xpd_job_t last_dispatch;
static uint32_t move_bytes, seed;

static void *allocate(player_t *player, uint64_t bytes, uint64_t *reference)
{
    xpd_region_t region;
    int fd;
    *reference = 0;
    player->buffers.tenant = xpd_tenants;
    if (bytes > MOST_ARRAY_BYTES || xpd_buffers_add(&player->buffers, bytes, &region, &fd))
        return NULL;
    *reference = XPD_REFERENCE(region.index, 0);
    return player->buffers.mappings[region.index - 1].base;
}

void give_handle(player_t *player)
{
    const xpd_shape_t *shape = &player->member->view.shape;
    const uint64_t sizes[] = {
        xpd_handle_bytes(shape->ranks), xpd_sent_bytes(MOST_TOKENS, shape->top_k),
        xpd_received_bytes((uint64_t)shape->ranks * MOST_TOKENS, shape->top_k)};
    for (int arg = 0; arg <= XPD_ARG_RECEIVED; arg++) {
        uint64_t reference;
        allocate(player, sizes[arg], &reference);
        REQUIRE(reference == XPD_REFERENCE(1 + arg, 0));
    }
}

void begin_calls(void)
{
    const xpd_shape_t *shape = &stage.group->shape;
    for (player_t *player = stage.players; player < stage.players + stage.locals; player++)
        give_handle(player);
    uint32_t most = xpd_streams(shape) ? MOST_TOKENS : shape->max_tokens;
    last_dispatch = (xpd_job_t){.max_tokens = most,
                                .experts = shape->experts,
                                .top_k = shape->top_k,
                                .hidden = shape->hidden,
                                .dtype = shape->dtype,
                                .alignment = 1,
                                .max_received = shape->ranks * most};
    move_bytes = seed = 0;
}

static void take_call_shape(const xpd_shape_t *shape, xpd_job_t *job)
{
    job->max_tokens = last_dispatch.max_tokens;
    job->max_received = last_dispatch.max_received;
    job->experts = last_dispatch.experts;
    job->top_k = shape->top_k;
    job->hidden = shape->hidden;
    job->dtype = shape->dtype;
    if (take_below(4) != 3)
        return;
    job->hidden = 1 + take_below(shape->hidden);
    job->extra_bytes = 4 * take_below(3);
    job->experts = job->kind == XPD_KIND_DISPATCH ? 1 + take_below(shape->experts) : job->experts;
}

/* Near the area's end, where an access past it shows. */
static void take_in_place(const xpd_shape_t *shape, xpd_job_t *job)
{
    if (!shape->in_place_bytes || !take_bool())
        return;
    uint64_t bytes = xpd_job_rows(job, shape->experts) *
                     xpd_row_bytes(job->hidden, job->dtype, xpd_format_traits(job->format));
    job->flags |= XPD_JOB_IN_PLACE;
    job->area_offset = (shape->in_place_bytes - xpd_smaller(bytes, shape->in_place_bytes)) & ~15ULL;
}

static void take_dispatch(const xpd_shape_t *shape, xpd_job_t *job)
{
    take_call_shape(shape, job);
    job->flags |= take_below(32) & ~(uint32_t)XPD_JOB_UNFOLDED;
    job->tokens = job->max_tokens - take_below(job->max_tokens + 1);
    job->format = take_below(XPD_FORMAT_COUNT);
    job->flags |= take_below(4) == 3 ? XPD_JOB_SWIZZLED : 0;
    job->scale_words = xpd_scale_words(job->hidden, xpd_format_traits(job->format));
    if (job->format == XPD_FORMAT_PREQUANTISED) {
        job->scale_words = take_below(xpd_ceil_div(job->hidden, 4) + 1);
        job->scale_token_stride = take_below(8);
        job->scale_word_stride = take_below(8);
    }
    job->layout = take_below(XPD_LAYOUT_BY_TOKEN + 1);
    job->capacity = take_below(64);
    job->alignment = job->layout == XPD_LAYOUT_BY_EXPERT ? 1 + take_below(4) : 1;
    if (job->layout == XPD_LAYOUT_BY_TOKEN)
        take_in_place(shape, job);
    last_dispatch = *job;
}

static void take_combine(const xpd_shape_t *shape, xpd_job_t *job)
{
    take_call_shape(shape, job);
    job->tokens = last_dispatch.tokens;
    job->layout = last_dispatch.layout;
    job->capacity = last_dispatch.capacity;
    if (take_bool() && !shape->folded_only && job->layout != XPD_LAYOUT_BY_TOKEN)
        job->flags |= XPD_JOB_UNFOLDED;
    if (shape->node_folding && job->layout != XPD_LAYOUT_BY_TOKEN && take_below(4) == 3)
        job->flags |= XPD_JOB_WEIGHTS;
    job->format = take_below(4) == 3 ? XPD_COMBINE_FORMAT : XPD_FORMAT_PLAIN;
    job->scale_words = xpd_scale_words(job->hidden, xpd_format_traits(job->format));
    take_in_place(shape, job);
}

static void take_all_reduce(const xpd_shape_t *shape, xpd_job_t *job)
{
    job->dtype = take_below(XPD_FP32 + 1);
    job->reduce.op = take_below(XPD_REDUCE_MAX + 1);
    job->reduce.pass = take_below(XPD_PASS_GATHER + 1);
    job->reduce.count = take_below(shape->exchange_bytes / 4 + 1);
    uint32_t piece = (uint32_t)job->reduce.count * xpd_dtype_bytes(job->dtype);
    uint32_t slice = xpd_slice(piece, shape->ranks, 0).bytes;
    slice = slice < piece ? slice : piece;
    job->in_bytes = job->reduce.pass == XPD_PASS_GATHER ? slice : piece;
    job->out_bytes = job->reduce.pass == XPD_PASS_SCATTER ? slice : piece;
}

/* Each rank sends every rank two moves, all of one size. */
static void take_exchange(const xpd_shape_t *shape, xpd_job_t *job)
{
    move_bytes = shape->exchange_bytes > 64 ? take_below(shape->exchange_bytes / 2 - 24) : 0;
    uint32_t moves = 2 * shape->ranks;
    job->in_bytes = job->out_bytes = (uint64_t)moves * move_bytes;
    for (int side = XPD_SENDS; side <= XPD_RECEIVES; side++) {
        job->exchange.moves[side] = moves;
        job->exchange.pages[side] = moves * xpd_ceil_div(move_bytes, XPD_PAGE);
    }
}

xpd_job_t take_job(void)
{
    const xpd_shape_t *shape = &stage.group->shape;
    static const uint32_t kinds[] = {XPD_KIND_DISPATCH,   XPD_KIND_COMBINE,  XPD_KIND_DISPATCH,
                                     XPD_KIND_COMBINE,    XPD_KIND_DISPATCH, XPD_KIND_BARRIER,
                                     XPD_KIND_ALL_REDUCE, XPD_KIND_EXCHANGE};
    xpd_job_t job = {kinds[take_below(8)], XPD_PHASE_PUBLISH | XPD_PHASE_COLLECT, XPD_JOB_WHOLE,
                     .alignment = 1};
    seed = take_below(256);
    if (job.kind == XPD_KIND_DISPATCH)
        take_dispatch(shape, &job);
    else if (job.kind == XPD_KIND_COMBINE)
        take_combine(shape, &job);
    else if (job.kind == XPD_KIND_ALL_REDUCE)
        take_all_reduce(shape, &job);
    else if (job.kind == XPD_KIND_EXCHANGE)
        take_exchange(shape, &job);
    return job;
}

/* From -1 to the number of experts, which is out of range. */
static void write_ids(const xpd_job_t *job, void *ids, uint64_t bytes)
{
    bool wide = job->flags & XPD_JOB_IDS_64;
    for (uint64_t i = 0; i < bytes / (wide ? 8 : 4); i++) {
        uint32_t noise = ((const uint32_t *)ids)[wide ? 2 * i : i];
        int32_t id = (int32_t)(noise % (job->experts + 2)) - 1;
        if (wide)
            ((int64_t *)ids)[i] = id;
        else
            ((int32_t *)ids)[i] = id;
    }
}

static void write_moves(xpd_move_t *moves, uint64_t count)
{
    for (uint64_t i = 0; i < count; i++) {
        uint32_t n = (uint32_t)(i % (2 * (uint64_t)stage.group->shape.ranks));
        moves[i] = (xpd_move_t){(uint64_t)n * move_bytes, move_bytes,
                                n % 2 ? (uint32_t)xpd_next_place(move_bytes) : 0, n / 2,
                                n * xpd_ceil_div(move_bytes, XPD_PAGE)};
    }
}

void furnish(player_t *player, xpd_job_t *job)
{
    const xpd_view_t *view = &player->member->view;
    const xpd_extents_t extents = xpd_view_extents(view);
    job->local_experts = xpd_experts_here(&extents, view->rank, job->experts);
    xpd_job_t sized = *job;
    uint64_t bytes[XPD_ARG_COUNT];
    for (int arg = 0; arg < XPD_ARG_COUNT; arg++)
        sized.at[arg] = XPD_REFERENCE(1, 0);
    if (!xpd_masks(&view->shape))
        sized.at[XPD_ARG_OUT_LACKING] = 0;
    if (xpd_job_check(&extents, view->rank, &sized, bytes) != XPD_OK)
        return;
    for (int arg = 0; arg <= XPD_ARG_RECEIVED; arg++)
        job->at[arg] = XPD_REFERENCE(1 + arg, 0);
    for (int arg = XPD_ARG_RECEIVED + 1; arg < XPD_ARG_COUNT; arg++) {
        void *array = bytes[arg] ? allocate(player, bytes[arg], &job->at[arg]) : NULL;
        if (array && arg < XPD_ARG_OUT_ROWS) /* The start is enough for every kind of number. */
            fill(array, bytes[arg] < 4096 ? bytes[arg] : 4096, seed + view->rank);
        if (array && arg == XPD_ARG_IDS)
            write_ids(job, array, bytes[arg]);
        if (array && arg == XPD_ARG_MOVES)
            write_moves(array, bytes[arg] / sizeof(xpd_move_t));
    }
}

void post(player_t *player, const xpd_job_t *job)
{
    xpd_ring_cell_t *cell =
        &xpd_member_control(player->member)->cells[++player->sequence % XPD_RING_CELLS];
    cell->job = *job;
    cell->posted_ns = (uint64_t)xpd_now_ns();
    cell->posted = player->sequence;
}

static void post_everywhere(xpd_job_t job, uint32_t phases, void (*pause)(void))
{
    job.phases = phases;
    for (player_t *player = stage.players; player < stage.players + stage.locals; player++) {
        xpd_job_t own = job;
        furnish(player, &own);
        post(player, &own);
    }
    pause();
}

void call(void (*pause)(void))
{
    xpd_job_t job = take_job();
    if (xpd_job_is_collective(&job) || xpd_job_is_in_place(&job) || take_bool()) {
        post_everywhere(job, job.phases, pause);
        return;
    }
    job.flags &= ~(uint32_t)XPD_JOB_WHOLE;
    post_everywhere(job, XPD_PHASE_PUBLISH, pause);
    if (job.kind == XPD_KIND_DISPATCH && take_bool()) {
        post_everywhere(job, XPD_PHASE_COUNT, pause);
        job.flags |= XPD_JOB_COUNTED;
    }
    post_everywhere(job, XPD_PHASE_COLLECT, pause);
}

const xpd_mapping_t *take_buffer(const player_t *player)
{
    const xpd_mapping_t *mappings = player->buffers.mappings;
    uint32_t count = 0, back = take_below(16);
    while (count < XPD_MAX_BUFFERS && mappings[count].base)
        count++;
    return count ? &mappings[back < 8 && back < count ? count - 1 - back : back % 3] : NULL;
}
