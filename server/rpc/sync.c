/* expertd.v1.Peer/Sync, as it is served. */
#include "server/groups/groups.h"
#include "server/rpc/access.h"
#include "server/rpc/handlers.h"
#include "server/settings.h"

static void reply(const Expertd__V1__PeerState *state, void *call)
{
    xpd_call_reply(call, &state->base);
}

static void handle(xpd_call_t *call, const ProtobufCMessage *request)
{
    const Expertd__V1__PeerState *state = (const Expertd__V1__PeerState *)request;
    if (!xpd_settings.peers) {
        xpd_call_end(call, GRPC_STATUS_FAILED_PRECONDITION, "it runs without --peers");
        return;
    }
    xpd_origin_t origin = xpd_call_origin(call);
    xpd_status_t status = xpd_membership_hear(state, origin.address, false);
    if (status == XPD_OK)
        status = xpd_membership_tell(state->daemon, reply, call);
    if (status == XPD_ERR_INVALID)
        xpd_call_end(call, GRPC_STATUS_INVALID_ARGUMENT, "%s", xpd_last_error());
    else if (status != XPD_OK)
        xpd_call_end(call, GRPC_STATUS_RESOURCE_EXHAUSTED, "%s", xpd_last_error());
    else if (state->addressee != xpd_self.daemon)
        xpd_caller_retry(); /* It is new, so an address that did not answer may do so now. */
}

const xpd_method_t xpd_sync_method = {XPD_SYNC_PATH, XPD_METHOD_UNARY,
                                      &expertd__v1__peer_state__descriptor, handle};
