/* Sets the channels of idle groups aside, so that a rail's passes cost nothing for them. */
#include "base/wait.h"
#include "server/settings.h"
#include "server/shippers/shipping.h"

#define SWEEP_NS (20 * XPD_MS)

void xpd_channel_stir(xpd_channel_t *channel)
{
    /* A stirred channel gets another pass before it can doze, so a stale answer here is safe. */
    if (channel->state != XPD_CHANNEL_STIRRED &&
        atomic_exchange(&channel->state, XPD_CHANNEL_STIRRED) == XPD_CHANNEL_DOZING)
        channel->rail->stirred = true;
}

void xpd_channel_wake(xpd_channel_t *channel)
{
    xpd_channel_stir(channel);
    xpd_rail_wake(channel->rail);
}

void xpd_rail_rouse(xpd_rail_t *rail)
{
    /* Now and then all get a pass, for what wakes nobody, such as a link's silence. */
    bool all = rail->now >= rail->review_at;
    if (!all && !(rail->stirred && atomic_exchange(&rail->stirred, false)))
        return;
    if (all) {
        rail->review_at = rail->now + xpd_heartbeat_ns();
        rail->sweep_at = rail->now;
    }
    for (xpd_channel_t **place = &rail->dozing, *channel; (channel = *place);) {
        if (all)
            atomic_compare_exchange_strong(&channel->state, &(int){XPD_CHANNEL_DOZING},
                                           XPD_CHANNEL_QUIET);
        if (channel->state == XPD_CHANNEL_DOZING) {
            place = &channel->next;
            continue;
        }
        *place = channel->next;
        channel->next = rail->channels;
        rail->channels = channel;
    }
}

static bool may_doze(xpd_channel_t *channel)
{
    /* A GPU cannot wake a thread. */
    return channel->shipping->group->shape.device == XPD_DEVICE_CPU &&
           xpd_channel_is_idle(channel) && xpd_settings.pollers != XPD_POLLERS_HOT;
}

void xpd_rail_sweep(xpd_rail_t *rail)
{
    if (rail->now < rail->sweep_at)
        return;
    rail->sweep_at = rail->now + SWEEP_NS;
    for (xpd_channel_t **place = &rail->channels, *channel; (channel = *place);) {
        if (atomic_compare_exchange_strong(&channel->state, &(int){XPD_CHANNEL_STIRRED},
                                           XPD_CHANNEL_QUIET) ||
            !may_doze(channel) ||
            !atomic_compare_exchange_strong(&channel->state, &(int){XPD_CHANNEL_QUIET},
                                            XPD_CHANNEL_DOZING)) {
            place = &channel->next;
            continue;
        }
        *place = channel->next;
        channel->next = rail->dozing;
        rail->dozing = channel;
    }
}

void xpd_rail_take_channels(xpd_rail_t *rail)
{
    if (!rail->new_channels)
        return;
    for (xpd_channel_t *channel = atomic_exchange(&rail->new_channels, NULL), *next; channel;
         channel = next) {
        next = channel->next;
        channel->next = rail->channels;
        rail->channels = channel;
        const xpd_group_state_t *group = channel->shipping->group;
        for (uint32_t node = 1; node < group->node_count; node++) /* So that its pings are known. */
            xpd_link_to(rail, group->nodes[node].peer, 0);
        if (group->network.direct && channel->stream_count) /* UCX makes no context of its own. */
            xpd_cuda.CtxSetCurrent(channel->streams->source->gpu->context);
    }
}
