#include "client/ctl/doctor/doctor.h"

#include "base/machine.h"
#include "client/ctl/bench/site.h"

#include <string.h>
#include <sys/mman.h>

/* It takes pages only as they are written. */
#define MOST_REPLY_BYTES (64 << 20)

typedef struct {
    const xpd_address_t *address;
    double timeout_s;
    const xpd_rpc_t *rpc;
    size_t bytes;
    uint8_t reply[MOST_REPLY_BYTES];
} errand_t;

static xpd_status_t call(xpd_team_t *team, int rank, void *context)
{
    (void)team, (void)rank;
    errand_t *errand = context;
    ProtobufCMessage *reply;
    XPD_TRY(xpd_ctl_call(errand->address, errand->timeout_s, errand->rpc, &reply));
    bool fits = protobuf_c_message_get_packed_size(reply) <= sizeof errand->reply;
    if (fits)
        errand->bytes = protobuf_c_message_pack(reply, errand->reply);
    protobuf_c_message_free_unpacked(reply, NULL);
    return fits ? XPD_OK : xpd_fail(XPD_ERR_CAPACITY, "the daemon's reply is too long");
}

xpd_status_t xpd_facts_ask(const xpd_facts_t *facts, double timeout_s, const xpd_rpc_t *rpc,
                           ProtobufCMessage **reply)
{
    void *memory;
    XPD_TRY(xpd_team_share(sizeof(errand_t), &memory));
    errand_t *errand = memory;
    errand->address = &facts->flags->address;
    errand->timeout_s = timeout_s;
    errand->rpc = rpc;
    xpd_status_t status = xpd_team_run(0, 1, false, call, errand);
    if (status == XPD_OK &&
        !(*reply = protobuf_c_message_unpack(rpc->reply_type, NULL, errand->bytes, errand->reply)))
        status = xpd_fail(XPD_ERR_NO_MEMORY, "no memory for the daemon's reply");
    munmap(errand, sizeof *errand);
    return status;
}

static xpd_status_t list_gpus(xpd_team_t *team, int rank, void *context)
{
    (void)team, (void)rank;
    xpd_own_gpus_t *own = context;
    if (xpd_gpu_count(&own->count) != XPD_OK)
        return XPD_OK; /* The checks judge that, against what the daemon sees. */
    for (int i = 0; i < own->count; i++)
        xpd_uuid_text(&xpd_gpu_at(i)->uuid, own->uuids[i]);
    own->mps = xpd_gpu_at(0)->mps;
    return XPD_OK;
}

static xpd_status_t find_own_gpus(xpd_own_gpus_t *own)
{
    void *memory;
    XPD_TRY(xpd_team_share(sizeof *own, &memory));
    xpd_status_t status = xpd_team_run(0, 1, false, list_gpus, memory);
    memcpy(own, memory, sizeof *own);
    munmap(memory, sizeof *own);
    return status;
}

xpd_status_t xpd_facts_gather(xpd_facts_t *facts, const xpd_rpc_flags_t *flags)
{
    /* The daemon may have to load the CUDA driver first. */
    static const double driver_seconds = 60;
    const Expertd__V1__StatusRequest status = EXPERTD__V1__STATUS_REQUEST__INIT;
    const Expertd__V1__InspectRequest inspect = EXPERTD__V1__INSPECT_REQUEST__INIT;
    ProtobufCMessage *reply;
    *facts = (xpd_facts_t){.flags = flags};
    XPD_TRY(xpd_facts_ask(
        facts, flags->timeout_s,
        &(xpd_rpc_t){XPD_STATUS_PATH, &status.base, &expertd__v1__status_response__descriptor},
        &reply));
    facts->status = (Expertd__V1__StatusResponse *)reply;
    XPD_TRY(xpd_facts_ask(
        facts, flags->timeout_s + driver_seconds,
        &(xpd_rpc_t){XPD_INSPECT_PATH, &inspect.base, &expertd__v1__inspect_response__descriptor},
        &reply));
    facts->daemon = (Expertd__V1__InspectResponse *)reply;
    if (!facts->daemon->network)
        return xpd_fail(XPD_ERR_UNSUPPORTED, "the daemon's reply lacks its network");
    char boot_id[XPD_BOOT_ID_TEXT];
    facts->same_machine = strcmp(xpd_boot_id(boot_id), facts->daemon->boot_id) == 0;
    return facts->same_machine ? find_own_gpus(&facts->own) : XPD_OK;
}

void xpd_facts_free(xpd_facts_t *facts)
{
    expertd__v1__status_response__free_unpacked(facts->status, NULL);
    expertd__v1__inspect_response__free_unpacked(facts->daemon, NULL);
}

bool xpd_facts_daemon_has(const xpd_facts_t *facts, const char *uuid)
{
    for (size_t i = 0; i < facts->daemon->n_gpus; i++)
        if (strcmp(facts->daemon->gpus[i]->uuid, uuid) == 0)
            return true;
    return false;
}

bool xpd_facts_rdma(const xpd_facts_t *facts)
{
    return facts->status->n_rails && strcmp(facts->status->rails[0]->transport, "rdma") == 0;
}
