#include "base/wait.h"
#include "server/shippers/probe.h"

#include <semaphore.h>
#include <stdio.h>

#define MOST_AHEAD 1024
/* RoCE's usual packet. Writing and reading every word of a burst would time the CPU. */
#define BURST_STRIDE 1024

/*
 * Message 0 goes alone and is not timed, because both sides make their buffers for it. Starting a
 * GPU for that can take so long that the link is opened anew, and then the message goes again.
 */
struct xpd_probe {
    xpd_probe_plan_t plan;
    xpd_probe_result_t *result;
    uint64_t key;
    uint32_t slot_bytes, slots;
    xpd_link_t *link;
    uint32_t sent, awaited;
    uint64_t resets; /* The link's, at the last send. */
    int64_t began_at, next_at;
    int64_t waiting_since; /* For an answer, or for the link to take a message. */
    struct {
        uint32_t number;
        int64_t sent_at; /* 0 once it is answered. */
    } ahead[MOST_AHEAD];
    xpd_status_t status;
    char cause[XPD_MESSAGE_BYTES];
    sem_t over;
};

xpd_status_t xpd_probe_run(const xpd_probe_plan_t *plan, xpd_probe_result_t *result)
{
    xpd_probe_t probe = {*plan, result, xpd_random_id(),
                         .slot_bytes = (uint32_t)xpd_round_up(plan->bytes, 64)};
    probe.slots =
        plan->interval_ns ? 1 : xpd_min(XPD_PROBE_BUFFER_BYTES / probe.slot_bytes, MOST_AHEAD);
    sem_init(&probe.over, 0, 0);
    xpd_rails[plan->rail].probe = &probe;
    xpd_rail_wake(&xpd_rails[plan->rail]);
    while (sem_wait(&probe.over) != 0)
        continue;
    sem_destroy(&probe.over);
    return probe.status == XPD_OK ? XPD_OK : xpd_fail(probe.status, "%s", probe.cause);
}

static void note_failure(xpd_probe_t *probe, xpd_status_t status)
{
    if (status == XPD_OK || probe->status != XPD_OK)
        return;
    probe->status = status;
    snprintf(probe->cause, sizeof probe->cause, "%s", xpd_last_error());
}

void xpd_probe_take_answer(xpd_link_t *link, const xpd_wire_header_t *header)
{
    xpd_probe_t *probe = link->rail->probe;
    if (!probe || probe->link != link || probe->key != header->key)
        return;
    uint32_t slot = (uint32_t)(header->epoch % probe->slots);
    if (!probe->ahead[slot].sent_at || probe->ahead[slot].number != header->epoch)
        return;
    int64_t now = probe->waiting_since = xpd_now_ns();
    xpd_probe_result_t *result = probe->result;
    if (header->offset == XPD_WIRE_NO_GPU) {
        note_failure(probe, xpd_fail(XPD_ERR_UNSUPPORTED,
                                     "the peer's rail cannot land it in a GPU; its log says why"));
    } else if (header->offset != probe->plan.bytes) {
        note_failure(probe,
                     xpd_fail(XPD_ERR_MISMATCH, "message %u landed with wrong data from byte %u",
                              (uint32_t)header->epoch, (uint32_t)header->offset));
    } else if (header->epoch > 0) {
        result->round_trips[result->answered++] = now - probe->ahead[slot].sent_at;
        result->elapsed_ns = now - probe->began_at;
    }
    probe->ahead[slot].sent_at = 0;
    probe->awaited--;
}

/* By the last send and not by the clock, so that a link which takes no more does not pass. */
static bool has_more(const xpd_probe_t *probe)
{
    return probe->sent <= probe->plan.messages &&
           (!probe->began_at || probe->next_at - probe->began_at < probe->plan.timeout_ns);
}

static bool may_send(const xpd_probe_t *probe, int64_t now)
{
    return has_more(probe) && now >= probe->next_at && !(probe->sent == 1 && probe->awaited) &&
           !probe->ahead[probe->sent % probe->slots].sent_at && xpd_link_can_send(probe->link) &&
           xpd_link_has_room(probe->link, XPD_PROBE_LEVEL, probe->plan.bytes);
}

static xpd_status_t send_next(xpd_probe_t *probe)
{
    const xpd_probe_plan_t *plan = &probe->plan;
    const xpd_probe_buffer_t *buffer = xpd_probe_buffer(probe->link, false, plan->on_gpus);
    if (!buffer)
        return xpd_fail(plan->on_gpus ? XPD_ERR_UNSUPPORTED : XPD_ERR_NO_MEMORY,
                        "cannot make the buffer: %s", xpd_last_error());
    uint32_t number = probe->sent, slot = number % probe->slots;
    uint32_t burst_stride = plan->on_gpus ? 0 : BURST_STRIDE; /* Or it would time CUDA's copies. */
    const xpd_wire_header_t header = {.kind = plan->on_gpus ? XPD_WIRE_GPU_PROBE : XPD_WIRE_PROBE,
                                      .bytes = plan->bytes,
                                      .key = probe->key,
                                      .epoch = number,
                                      .section =
                                          plan->interval_ns ? sizeof(uint64_t) : burst_stride,
                                      .offset = (uint64_t)slot * probe->slot_bytes};
    XPD_TRY(xpd_probe_write(buffer, &header));
    xpd_packet_t *packet = xpd_packet_take(probe->link, NULL);
    if (!packet)
        return xpd_fail(XPD_ERR_NO_MEMORY, "cannot allocate a message");
    packet->header = header;
    probe->sent++;
    probe->resets = probe->link->resets;
    int64_t now = probe->ahead[slot].sent_at = xpd_now_ns();
    probe->ahead[slot].number = number;
    probe->next_at = now + plan->interval_ns;
    if (probe->awaited++ == 0)
        probe->waiting_since = now;
    if (number == 1)
        probe->began_at = now;
    xpd_send_mode_t mode = plan->interval_ns ? XPD_SEND_AUTO : XPD_SEND_BULK;
    if (plan->bytes <= XPD_ENCLOSED_BYTES)
        mode = XPD_SEND_EAGER;
    const xpd_bytes_t data = xpd_probe_place(buffer, &header);
    xpd_link_send(packet, &data, plan->on_gpus ? XPD_SEND_RENDEZVOUS : mode);
    return XPD_OK;
}

static xpd_status_t repeat_first(xpd_probe_t *probe)
{
    if (probe->sent != 1 || !probe->awaited || probe->resets == probe->link->resets ||
        !xpd_link_can_send(probe->link))
        return XPD_OK;
    probe->sent = 0;
    XPD_TRY(send_next(probe));
    probe->awaited--; /* Only now, so that the timeout still counts from the first try. */
    return XPD_OK;
}

static xpd_status_t check_health(xpd_probe_t *probe, xpd_rail_t *rail)
{
    const xpd_probe_plan_t *plan = &probe->plan;
    if (*plan->abandoned || rail->abandoned)
        return xpd_fail(XPD_ERR_INTERRUPTED, "the probe was given up");
    if (plan->peer->lost)
        return xpd_fail(XPD_ERR_RANK_LOST, "the peer has gone");
    if (!probe->link) {
        if (!(probe->link = xpd_link_to(rail, plan->peer, plan->far_rail)))
            return xpd_fail(XPD_ERR_NO_MEMORY, "cannot allocate a link");
        xpd_link_use(probe->link);
        probe->waiting_since = rail->now;
    }
    if (!probe->awaited && rail->now < probe->next_at)
        probe->waiting_since = probe->next_at;
    if (rail->now - probe->waiting_since < plan->timeout_ns)
        return XPD_OK;
    const char *fault = probe->link->last_fault;
    return xpd_fail(XPD_ERR_TIMEOUT, "no answer for %g s%s%s",
                    (double)plan->timeout_ns / XPD_SECOND, fault ? ": " : "", fault ? fault : "");
}

bool xpd_probe_serve(xpd_rail_t *rail)
{
    xpd_probe_t *probe = rail->probe;
    if (!probe)
        return false;
    note_failure(probe, check_health(probe, rail));
    if (probe->status == XPD_OK)
        note_failure(probe, repeat_first(probe));
    if (probe->status == XPD_OK && may_send(probe, rail->now)) {
        note_failure(probe, send_next(probe));
        return true;
    }
    if (probe->status != XPD_OK || (!probe->awaited && !has_more(probe))) {
        if (probe->link)
            probe->link->streams--;
        rail->probe = NULL;
        sem_post(&probe->over); /* The probe may be gone from here on. */
    }
    return false;
}
