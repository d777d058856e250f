/* A shipper's loop. */
#include "base/wait.h"
#include "server/settings.h"
#include "server/shippers/probe.h"
#include "server/shippers/shipping.h"

#include <poll.h>
#include <sched.h>
#include <sys/eventfd.h>

/* A GPU cannot wake a thread, so its flags are polled: hot after a parcel, and then with naps. */
#define GPU_HOT_NS (100 * XPD_MS)
/* Waking a core costs as much as shipping a few pieces, so a spare one is kept for longer. */
#define SPARE_SPIN_NS (2 * XPD_MS)
#define NAP_NS (100 * XPD_US) /* Also between a probe's messages. */
#define CPU_SPIN_NS (200 * XPD_US)
#define TICK_NS (20 * XPD_MS)

static void let_go(xpd_channel_t *channel)
{
    for (uint32_t i = 0; i < channel->stream_count; i++)
        if (channel->streams[i].link)
            channel->streams[i].link->streams--;
    sem_post(&channel->shipping->left); /* The channel may be freed from here on. */
}

/*
 * A group that sends goes to the back, so room under the cap is for the one that has waited
 * longest. Rotating by one would be unfair whenever a receipt makes room for an odd number of
 * pieces.
 */
static bool serve_level(xpd_rail_t *rail, xpd_level_t level)
{
    bool any_sent = false;
    xpd_channel_t **place = &rail->channels, *served = NULL, **served_end = &served;
    for (xpd_channel_t *channel; (channel = *place);) {
        bool ours = xpd_channel_level(channel) == level;
        /* Read first: all that it published is then seen. */
        bool closing = ours && channel->shipping->closing;
        bool sent = ours && xpd_channel_ship(channel);
        any_sent |= sent;
        if (closing && xpd_channel_is_done(channel)) {
            *place = channel->next;
            let_go(channel);
        } else if (sent) {
            *place = channel->next;
            channel->next = NULL;
            *served_end = channel;
            served_end = &channel->next;
        } else {
            place = &channel->next;
        }
    }
    *place = served;
    return any_sent;
}

static bool serve_channels(xpd_rail_t *rail)
{
    bool sent = false, lowest_first = rail->lowest_first;
    rail->lowest_first = false;
    for (xpd_level_t i = 0; i < XPD_LEVELS; i++)
        sent |= serve_level(rail, lowest_first ? i : XPD_LEVEL_HIGH - i);
    return sent;
}

/* A probe and the groups take turns at going first too, so that neither keeps the cap filled. */
static bool serve(xpd_rail_t *rail)
{
    bool probed = rail->probe_first && xpd_probe_serve(rail);
    bool shipped = serve_channels(rail);
    if (!rail->probe_first)
        probed = xpd_probe_serve(rail);
    if (probed != shipped)
        rail->probe_first = shipped;
    return probed || shipped;
}

static bool work(xpd_rail_t *rail)
{
    int64_t before = rail->now;
    rail->now = xpd_now_ns();
    if (rail->now - before > xpd_settings.grace_ns / 2) /* The silence was this daemon's own. */
        for (xpd_link_t *link = rail->links; link; link = link->next)
            link->heard_at = rail->now;
    xpd_rail_take_channels(rail);
    bool busy = rail->worker->transport->progress(rail->worker);
    xpd_links_tend(rail);
    xpd_rail_rouse(rail);
    busy |= serve(rail);
    busy |= xpd_pipes_serve(rail);
    xpd_rail_sweep(rail);
    xpd_yield_count(&rail->yield, 0);
    return busy;
}

/* Returns whether there was work after all. */
static bool rest(xpd_rail_t *rail, int64_t idle_ns)
{
    bool polled = false, spins = false, waiting = rail->pipes_wait, filling = false;
    bool expecting =
        rail->now - rail->probed_at < CPU_SPIN_NS || rail->now - rail->mailed_at < CPU_SPIN_NS;
    for (const xpd_channel_t *channel = rail->channels; channel; channel = channel->next) {
        const xpd_group_state_t *group = channel->shipping->group;
        polled |= channel->stream_count && group->shape.device == XPD_DEVICE_CUDA;
        spins |= channel->stream_count && channel->shipping->spins;
        /* With no core to spare, the executors need this one once a large parcel has landed. */
        expecting |= channel->landings > 0 || channel->last_was_small;
        filling |= channel->stream_count && rail->now < channel->shipping->filling_until;
        waiting |= channel->stream_count > 0;
    }
    if ((waiting && xpd_settings.pollers == XPD_POLLERS_HOT) ||
        (spins && idle_ns < SPARE_SPIN_NS) || (expecting && idle_ns < CPU_SPIN_NS) ||
        (polled && idle_ns < GPU_HOT_NS)) {
        if (!spins)
            sched_yield();
        return false;
    }
    rail->asleep = true;
    atomic_thread_fence(memory_order_seq_cst); /* See xpd_rail_wake(). */
    bool busy = work(rail) || rail->stop;
    bool deaf = rail->worker->polled;
    struct pollfd events[] = {
        {rail->wake_fd, POLLIN, 0},
        {busy || deaf ? -1 : rail->worker->transport->arm(rail->worker), POLLIN, 0}};
    polled |= deaf && rail->links;
    int64_t ns =
        polled || filling || rail->probe ? NAP_NS : xpd_heartbeat_ns() / (rail->dozing ? 4 : 1);
    ns = (waiting || deaf) && ns > TICK_NS ? TICK_NS : ns;
    if (events[1].fd >= 0 || (deaf && !busy))
        ppoll(events, 2, &(struct timespec){ns / XPD_SECOND, ns % XPD_SECOND}, NULL);
    rail->asleep = false;
    eventfd_t unused;
    if (events[0].revents)
        eventfd_read(rail->wake_fd, &unused);
    return busy || events[0].revents; /* It may have been woken ahead of the work. */
}

void *xpd_rail_run(void *argument)
{
    xpd_rail_t *rail = argument;
    for (int64_t busy_at = 0; !rail->stop;)
        if (work(rail) || rest(rail, rail->now - busy_at))
            busy_at = rail->now;
    return NULL;
}
