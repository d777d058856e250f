/* expertd.v1.Control/Events */
#include "server/events.h"

#include "base/text.h"
#include "server/rpc/handlers.h"
#include "server/settings.h"

#include <inttypes.h>
#include <string.h>

static grpc_status_code send_event(xpd_call_t *call, const xpd_event_t *event, uint64_t lost)
{
    Expertd__V1__Event message = EXPERTD__V1__EVENT__INIT;
    message.sequence = event->sequence;
    message.unix_ns = event->unix_ns;
    message.node = (char *)xpd_settings.node;
    message.kind = (char *)(lost ? "events_lost" : xpd_event_names[event->kind]);
    message.group = (char *)event->group;
    message.job = (char *)event->job;
    message.text = (char *)event->text;
    message.lost = lost;
    return xpd_call_reply(call, &message.base);
}

/* It stands in for the events between number `after` and the oldest that is kept. */
static grpc_status_code send_loss(xpd_call_t *call, uint64_t after, const xpd_event_t *oldest)
{
    xpd_event_t loss = {.sequence = oldest->sequence - 1, .unix_ns = oldest->unix_ns};
    snprintf(loss.text, sizeof loss.text, "this watcher was too slow, and lost %" PRIu64 " events",
             loss.sequence - after);
    return send_event(call, &loss, loss.sequence - after);
}

grpc_status_code xpd_handle_events(xpd_call_t *call, const ProtobufCMessage *message)
{
    const Expertd__V1__EventsRequest *request = (const Expertd__V1__EventsRequest *)message;
    uint64_t *seen = xpd_call_cursor(call);
    bool first = !xpd_call_has_replied(call);
    if (first && *request->group && xpd_check_name("a group's name", request->group) != XPD_OK)
        return GRPC_STATUS_INVALID_ARGUMENT;
    if (first && !request->past && !request->once)
        *seen = xpd_events_newest();
    for (xpd_event_t event; xpd_events_next(*seen, &event);) {
        uint64_t after = *seen;
        bool lost = !first && event.sequence > after + 1;
        *seen = event.sequence - lost;
        if (lost)
            return send_loss(call, after, &event);
        if (!*request->group || strcmp(request->group, event.group) == 0)
            return send_event(call, &event, 0);
    }
    if (request->once)
        xpd_call_end(call, GRPC_STATUS_OK, "%s", "");
    return GRPC_STATUS_OK;
}
