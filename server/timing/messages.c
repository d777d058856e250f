#include "server/timing/history.h"

void xpd_describe_wait(const xpd_wait_t *wait, Expertd__V1__Wait *message)
{
    message->rank = wait->rank;
    message->peer_ns = wait->peer_ns;
    message->network_ns = wait->network_ns;
}

static char *device_of(xpd_arena_t *arena, const Expertd__V1__PeerState *daemon, uint32_t rail)
{
    return rail < daemon->n_rails ? xpd_arena_text(arena, daemon->rails[rail]->device) : "";
}

static void describe_shipment(xpd_arena_t *arena, const xpd_group_history_t *group,
                              const struct xpd_kept_shipment *kept, Expertd__V1__Shipment *message)
{
    const xpd_peer_t *peer = group->traffic[group->location[kept->rank].node].peer;
    message->rank = kept->rank;
    message->bytes = kept->times.bytes;
    message->waking_ns = kept->times.waking_ns;
    message->queued_ns = kept->times.queued_ns;
    message->sending_ns = kept->times.sending_ns;
    message->flight_ns = kept->times.flight_ns;
    message->from_device = device_of(arena, peer->card, kept->times.from_rail);
    message->to_device = device_of(arena, &xpd_self, kept->times.to_rail);
}

static void describe_record(xpd_arena_t *arena, const xpd_group_history_t *group,
                            const xpd_kept_record_t *kept, Expertd__V1__Record *message)
{
    message->epoch = kept->epoch;
    message->kind = (char *)xpd_kind_names[kept->kind];
    message->entered_ns = kept->entered_ns;
    message->freed_ns = kept->freed_ns;
    message->published_ns = kept->published_ns;
    message->collecting_ns = kept->collecting_ns;
    message->arrived_ns = kept->arrived_ns;
    message->resumed_ns = kept->resumed_ns;
    message->done_ns = kept->done_ns;
    message->peer_ns = kept->peer_ns;
    message->network_ns = kept->network_ns;
    message->moving_ns = kept->moving_ns;
    message->busy_ns = kept->busy_ns;
    message->idle_ns = kept->idle_ns;
    for (uint32_t i = 0; i < kept->wait_count; i++)
        xpd_describe_wait(&kept->waits[i], XPD_APPEND(arena, message, waits, wait));
    for (uint32_t i = 0; i < kept->shipment_count; i++)
        describe_shipment(arena, group, &kept->shipments[i],
                          XPD_APPEND(arena, message, shipments, shipment));
}

static void add_spans(xpd_arena_t *arena, const xpd_rank_history_t *rank, uint32_t most,
                      Expertd__V1__RankReport *report)
{
    uint64_t oldest = xpd_first_kept(rank->span_count, XPD_KEPT);
    uint64_t record = xpd_first_kept(rank->record_count, XPD_KEPT), last_done = 0;
    for (uint64_t i = xpd_first_kept(rank->span_count, most); i < rank->span_count; i++) {
        const xpd_kept_span_t *kept = &rank->spans[i % XPD_KEPT];
        while (record < rank->record_count &&
               rank->records[record % XPD_KEPT].done_ns <= kept->began_ns)
            last_done = rank->records[record++ % XPD_KEPT].done_ns;
        uint64_t last_end = i > oldest ? rank->spans[(i - 1) % XPD_KEPT].ended_ns : 0;
        /* Without the operations of that time, it is not known which came last. */
        bool known = last_done || rank->record_count <= XPD_KEPT;
        last_end = last_end > last_done ? last_end : last_done;

        Expertd__V1__Span *span = XPD_APPEND(arena, report, spans, span);
        span->label = xpd_arena_text(arena, rank->labels[kept->label - 1].text);
        span->number = kept->number;
        span->began_ns = kept->began_ns;
        span->ended_ns = kept->ended_ns;
        if (known && last_end && last_end <= kept->began_ns)
            span->busy_ns = kept->began_ns - last_end;
    }
}

void xpd_add_records(xpd_arena_t *arena, const xpd_rank_history_t *rank, uint32_t most,
                     Expertd__V1__RankReport *report)
{
    for (uint64_t i = xpd_first_kept(rank->record_count, most); i < rank->record_count; i++)
        describe_record(arena, rank->group, &rank->records[i % XPD_KEPT],
                        XPD_APPEND(arena, report, records, record));
    add_spans(arena, rank, most, report);
}
