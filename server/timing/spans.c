/* Pairs a rank's marks into spans. */
#include "base/text.h"
#include "base/wait.h"
#include "server/timing/history.h"

#include <string.h>

#define LABEL_MASK ((1U << XPD_MARK_LABEL_BITS) - 1)

static void end_span(xpd_rank_history_t *rank, uint64_t ns)
{
    xpd_kept_span_t span = rank->open_span;
    span.ended_ns = ns > span.began_ns ? ns : span.began_ns;
    rank->spans[rank->span_count++ % XPD_KEPT] = span;
    xpd_totals_add(&rank->labels[span.label - 1].totals, span.ended_ns - span.began_ns);
}

static void begin_span(xpd_rank_history_t *rank, uint32_t label, uint32_t tag, uint64_t ns)
{
    xpd_label_history_t *history = &rank->labels[label - 1];
    if (history->begun == 0) {
        memcpy(history->text, xpd_member_control(rank->member)->labels[label - 1], XPD_MAX_NAME);
        xpd_make_printable(history->text);
    }
    /* The rank counts, so that its numbers match the others' even after marks were lost. */
    history->begun += (tag - xpd_mark_tag(label, (uint32_t)history->begun)) >> XPD_MARK_LABEL_BITS;
    rank->open_span = (xpd_kept_span_t){label, history->begun, ns, 0};
    rank->open_since = rank->looked_at;
}

uint32_t xpd_newest_mark(const xpd_member_t *member)
{
    const xpd_mark_t *marks = xpd_member_control(member)->marks;
    uint32_t newest = xpd_acquire(&marks[1].sequence);
    for (uint32_t left = XPD_MARKS;
         left && xpd_acquire(&marks[(newest + 1) % XPD_MARKS].sequence) == newest + 1; left--)
        newest++;
    return newest;
}

bool xpd_read_marks(xpd_rank_history_t *rank)
{
    const xpd_mark_t *marks = xpd_member_control(rank->member)->marks;
    uint32_t before = rank->last_mark;
    for (uint32_t left = 2 * XPD_MARKS; left; left--) {
        uint32_t next = rank->last_mark + 1;
        const xpd_mark_t *place = &marks[next % XPD_MARKS];
        uint32_t sequence = xpd_acquire(&place->sequence); /* Pairs with the library's release. */
        if ((int32_t)(sequence - next) < 0)
            break;
        uint64_t ns = xpd_acquire(&place->ns);
        uint32_t tag = xpd_acquire(&place->tag), label = tag & LABEL_MASK;
        if (sequence != next) { /* It was overwritten, and the oldest that is left follows it. */
            uint32_t lost = sequence - next < XPD_MARKS ? 1 : sequence - next - XPD_MARKS + 1;
            rank->lost += lost;
            rank->last_mark += lost;
            rank->open_span.label = 0;
            continue;
        }
        rank->last_mark = next;
        if (rank->open_span.label)
            end_span(rank, ns);
        rank->open_span.label = 0;
        if (label && label <= XPD_MAX_LABELS)
            begin_span(rank, label, tag, ns);
    }
    return rank->last_mark != before;
}
