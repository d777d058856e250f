/*
 * Lines carry a small call within a node of GPUs. The source pushes them into the reader's board,
 * and each has the epoch's tag in its last word. So a line shows by itself that it has arrived, and
 * nobody pays for a fence.
 *
 *   region   a header and counts[local experts], then [token or answer] row, side data
 *   strip    32 lines of three words and the tag, then 32 halves of one word and the tag
 *
 * A lane's vector takes its line and its half. The header and the routes use lines alone, and
 * counts, scales and the caller's bytes use the halves beside them. No word but a tag is ever
 * stored where one is looked for.
 *
 * An inbox has two regions, used in turn, and so they need no acknowledgement. A source writes one
 * again after it has collected the other's epoch, which the reader published after it had read.
 */
#ifndef XPD_PROTO_LINES_H
#define XPD_PROTO_LINES_H

#include "proto/layout.h"

#define XPD_STRIP_BYTES 512 /* Of a row: what a warp moves with one instruction. */
#define XPD_LINED_STRIP_BYTES 768
#define XPD_MAX_LINED_RANKS 32
#define XPD_MAX_LINED_EXPERTS 1024
#define XPD_MAX_LINED_TOKENS 64

XPD_INLINE bool xpd_has_lines(const xpd_view_t *view)
{
    return XPD_WITH_LINES && !xpd_spans_nodes(view) && view->lines.offset;
}

/* Never 0, which is what a region starts with. */
XPD_INLINE uint32_t xpd_line_tag(uint64_t epoch)
{
    return (uint32_t)epoch << 1 | 1;
}

XPD_INLINE uint32_t xpd_count_strips(const xpd_view_t *view)
{
    return xpd_min(view->counts_bytes / sizeof(uint32_t), XPD_MAX_LINED_EXPERTS) / 32;
}

XPD_INLINE uint32_t xpd_region_bytes(const xpd_view_t *view)
{
    return (xpd_count_strips(view) + view->lines.strips) * XPD_LINED_STRIP_BYTES;
}

#endif
