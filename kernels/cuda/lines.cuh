/* Pushing and awaiting lines, and the header that says how a source sends. See proto/lines.h. */
#pragma once

#include "kernels/cuda/turn.cuh"

constexpr uint32_t LINED_STRIP = XPD_LINED_STRIP_BYTES;

XPD_INLINE char *region_to(const xpd_view_t &view, const Turn &turn, uint32_t reader)
{
    return (char *)xpd_board_inbox(&view, reader, turn.slot, view.rank) + turn.lines.region;
}

XPD_INLINE char *region_from(const xpd_view_t &view, const Turn &turn, uint32_t source)
{
    return (char *)xpd_inbox_from(&view, turn.slot, source) + turn.lines.region;
}

/* The offset in a region of a strip of rows. */
XPD_INLINE uint32_t strip_at(const xpd_view_t &view, uint32_t strip)
{
    return (xpd_count_strips(&view) + strip) * LINED_STRIP;
}

XPD_INLINE uint32_t line_at(uint32_t lane)
{
    return lane * sizeof(uint4);
}

/* The `index`th of the halves from a strip on. */
XPD_INLINE uint32_t half_at(uint32_t index)
{
    return index / 32 * LINED_STRIP + STRIP_BYTES + index % 32 * sizeof(uint2);
}

XPD_INLINE void push_vector(char *strip, const uint4 &vector, uint32_t tag,
                            uint32_t place = lane_id())
{
    store_line(strip + line_at(place), {vector.x, vector.y, vector.z, tag});
    store_half(strip + half_at(place), {vector.w, tag});
}

/* A lane's vector as it was found. */
struct Lined {
    uint4 line;
    uint2 half;

    __device__ __forceinline__ void load(const char *strip)
    {
        line = load_line(strip + line_at(lane_id()));
        half = load_half(strip + half_at(lane_id()));
    }
    /* 0 if it has arrived. */
    __device__ __forceinline__ uint32_t differs(uint32_t tag) const
    {
        return (line.w ^ tag) | (half.y ^ tag);
    }
    __device__ __forceinline__ uint4 vector() const
    {
        return {line.x, line.y, line.z, half.x};
    }
};

constexpr uint32_t GIVEN_UP = XPD_NONE;

/* `strikes` counts the turns that have found one of `sources` lost. */
XPD_COLD uint32_t look_for_lines(const xpd_view_t &view, Turn &turn, uint32_t sources,
                                 uint32_t polls, uint32_t strikes)
{
    bool looks = has_turn(polls), lost = false;
    for (; looks && sources; sources &= sources - 1)
        lost = lost || load_acquire(&control_of(view)->masks.from[lowest_lane(sources)]);
    if (lost && strikes >= 2 &&
        (xpd_masks(&view.shape) || load_acquire(&control_of(view)->abort_from)))
        report_abort(view, turn.epoch);
    if (!must_abort(view, turn.epoch, polls))
        return lost || !looks ? strikes + lost : 0;
    turn.spoiled = true;
    return GIVEN_UP;
}

/*
 * After a flag, which may have overtaken its lines. Calls reload() until missing() gives no source,
 * and returns false if the wait is given up. Lines that a lost source has sent are here well within
 * a turn, so after two more the rank fails. A WARP waits as one.
 */
template <bool WARP = false, class Missing, class Reload>
XPD_INLINE bool await_lines(const xpd_view_t &view, Turn &turn, Missing missing, Reload reload)
{
#pragma unroll 1
    for (uint32_t polls = 1, strikes = 0, sources; (sources = missing()); polls++) {
        if (polls % POLLS_PER_LOOK == 0) {
            strikes = look_for_lines(view, turn, sources, polls, strikes);
            if (WARP ? __any_sync(ALL_LANES, strikes == GIVEN_UP) : strikes == GIVEN_UP)
                return false;
        }
        reload();
    }
    return true;
}

/* A choice's route. Every rank gets it, at its token's place. */
struct LinedRoute {
    static constexpr uint32_t NOWHERE = 0xff;

    uint4 line;

    __device__ LinedRoute(const uint4 &line) : line(line)
    {
    }
    __device__ LinedRoute(uint32_t rank, const xpd_route_choice_t &choice, uint32_t folded,
                          uint32_t unfolded, uint32_t tag)
        : line{rank | folded << 8 | unfolded << 16, choice.expert | choice.number << 16,
               __float_as_uint(choice.weight), tag}
    {
    }
    __device__ uint32_t rank() const
    {
        return line.x & NOWHERE;
    }
    /* One warp. Those of the lane's choice. */
    __device__ xpd_rows_t rows(uint32_t lane) const
    {
        uint32_t word = __shfl_sync(ALL_LANES, line.x, lane);
        return {word >> 8 & 0xff, 0, word >> 16};
    }
    __device__ xpd_route_choice_t choice() const
    {
        return {line.y & 0xffff, line.y >> 16, __uint_as_float(line.z)};
    }
};

/* Every source pushes the first line. If its operation is 0, the rest of its call is in chunks. */
struct LinedHeader {
    static constexpr uint32_t WAY = 8; /* Where that word and its tag are. */

    uint4 lines[3];

    /* Of the half that has a dispatch's share for a rank. */
    XPD_INLINE uint32_t share_at(uint32_t rank)
    {
        return line_at(3 + rank) + WAY;
    }

    __device__ __forceinline__ void load(const char *region)
    {
#pragma unroll
        for (int i = 0; i < 3; i++)
            lines[i] = load_line(region + line_at(i));
    }
    __device__ __forceinline__ bool is_lined() const
    {
        return lines[0].z;
    }
    __device__ __forceinline__ bool has_arrived(uint32_t tag) const
    {
        return lines[0].w == tag && (!is_lined() || (lines[1].w == tag && lines[2].w == tag));
    }
    __device__ __forceinline__ xpd_signature_t signature() const
    {
        return {lines[0].z, lines[0].x, lines[0].y, (int32_t)lines[1].x};
    }
    __device__ __forceinline__ Header rest() const
    {
        const uint4 &sizes = lines[2];
        return {{lines[1].y | (uint64_t)lines[1].z << 32, sizes.x & 0xffff, sizes.z},
                {sizes.y >> 16, sizes.x >> 16, sizes.y & 0xffff}};
    }
};

XPD_INLINE void push_header(const xpd_view_t &view, const Turn &turn, uint32_t reader,
                            const xpd_signature_t &signature, const Header &header)
{
    char *region = region_to(view, turn, reader);
    uint32_t tag = xpd_line_tag(turn.epoch);
    const auto &[contents, details] = header;
    store_line(region, {signature.shape, signature.side, signature.operation, tag});
    store_line(region + line_at(1), {(uint32_t)signature.tag, (uint32_t)contents.origin,
                                     (uint32_t)(contents.origin >> 32), tag});
    store_line(region + line_at(2),
               {contents.tokens | details.dispatched << 16, details.choices | details.flags << 16,
                contents.last_chunk, tag});
}

/*
 * One warp, with a lane for each source. Those that have `heard` a flag complete its header. Sets
 * the sources whose lines are for this call, and returns whether the lane's is one.
 */
XPD_INLINE bool read_lined_header(const xpd_view_t &view, const xpd_job_t &job, Turn &turn,
                                  LinedHeader &lined, bool heard)
{
    uint32_t source = lane_id(), tag = xpd_line_tag(turn.epoch);
    uint64_t origin = origin_of(job, turn);
    const char *region = region_from(view, turn, source);
    bool agrees = await_lines(
        view, turn, [&] { return (uint32_t)(heard && !lined.has_arrived(tag)) << source; },
        [&] { lined.load(region); });
    xpd_signature_t signature = lined.signature();
    Header header = lined.rest();
    agrees &=
        heard & xpd_same_signature(&signature, &job.signature) & (header.contents.origin == origin);
    if (job.kind == XPD_KIND_DISPATCH) {
        xpd_intake_t intake = xpd_take_in(&view, &job, header.contents, header.details);
        agrees &= !xpd_has_too_many(&job, &intake) & (intake.dispatched < job.lines.too_many);
        turn.lines.intakes[source] = agrees ? intake : xpd_intake_t{};
        turn.lines.most_tokens = __reduce_max_sync(ALL_LANES, agrees ? intake.dispatched : 0);
    }
    turn.lines.sources = __ballot_sync(ALL_LANES, agrees);
    return agrees;
}

/* Epochs between two visits of the scrub, and the vectors that a lane clears in one. */
constexpr uint32_t SCRUB_PERIOD = 4096, SCRUB_VECTORS = 32;

/*
 * One warp, before the flags. Tags repeat after 2^31 epochs, so every line is cleared far more
 * often than that. The slot's other regions have been read, and no source writes them before those
 * flags.
 */
XPD_COLD void scrub(const xpd_view_t &view, const Turn &turn)
{
    uint32_t bytes = xpd_region_bytes(&view), each = 32 * SCRUB_VECTORS * sizeof(uint4);
    uint32_t visit = turn.epoch / SCRUB_PERIOD, ranks = view.shape.ranks;
    uint32_t first = visit / ranks % xpd_ceil_div(bytes, each) * each;
    char *other = region_from(view, turn, visit % ranks) +
                  (turn.lines.region == view.lines.offset ? bytes : -(int64_t)bytes);
    for_lanes(xpd_min(each, bytes - first) / sizeof(uint4),
              [&](uint32_t i) { store_line(other + first + line_at(i), {}); });
    fence_system();
    __syncwarp();
}

XPD_INLINE void scrub_if_due(const xpd_view_t &view, const Turn &turn)
{
    if (turn.epoch % SCRUB_PERIOD < 2 * view.shape.depth)
        scrub(view, turn);
}

/* One warp, before the flags. Tells the readers that get no lines. */
XPD_INLINE void tell_of_chunks(const xpd_view_t &view, const Turn &turn)
{
    if (!xpd_has_lines(&view))
        return;
    scrub_if_due(view, turn);
    if ((all_ranks(view) & ~turn.lines.readers) >> lane_id() & 1)
        store_line(region_to(view, turn, lane_id()), {0, 0, 0, xpd_line_tag(turn.epoch)});
}
