/* expertd.v1.Control/Inspect */
#include "base/gpu.h"
#include "base/machine.h"
#include "kernels/backend.h"
#include "server/rpc/handlers.h"
#include "server/settings.h"
#include "server/shippers/shippers.h"

#include <glob.h>

static char *uuid_text(xpd_arena_t *arena, const xpd_gpu_t *gpu)
{
    char text[XPD_UUID_TEXT];
    return xpd_arena_text(arena, xpd_uuid_text(&gpu->uuid, text));
}

static void describe_gpu(xpd_arena_t *arena, int ordinal, int count, Expertd__V1__GpuFacts *facts)
{
    const xpd_gpu_t *gpu = xpd_gpu_at(ordinal);
    facts->uuid = uuid_text(arena, gpu);
    facts->bus_id = xpd_arena_text(arena, gpu->bus_id);
    facts->mps = gpu->mps;
    facts->out_of_reach = (char **)xpd_arena_take(arena, count * sizeof(char *));
    for (int i = 0; i < count; i++)
        if (!xpd_gpu_reaches(gpu, xpd_gpu_at(i)))
            facts->out_of_reach[facts->n_out_of_reach++] = uuid_text(arena, xpd_gpu_at(i));
    if (xpd_has_cuda_kernels() && xpd_cuda_check(gpu) != XPD_OK)
        facts->unfit_reason = xpd_arena_text(arena, xpd_last_error());
    if (!xpd_self.n_rails)
        return;
    uint32_t rail = xpd_nearest_rail(gpu, 0);
    facts->nic = xpd_arena_text(arena, xpd_self.rails[rail]->device);
    if (xpd_check_direct_gpu(gpu, rail, "the GPU") != XPD_OK)
        facts->no_direct_reason = xpd_arena_text(arena, xpd_last_error());
}

static void add_gpus(xpd_arena_t *arena, Expertd__V1__InspectResponse *reply)
{
    int count;
    if (xpd_gpu_count(&count) != XPD_OK) {
        reply->no_gpu_reason = xpd_arena_text(arena, xpd_last_error());
        glob_t files = {0};
        reply->gpu_files = glob("/dev/nvidia[0-9]*", 0, NULL, &files) == 0;
        globfree(&files);
    }
    for (int i = 0; i < count; i++)
        describe_gpu(arena, i, count, XPD_APPEND(arena, reply, gpus, gpu_facts));
}

static grpc_status_code run(xpd_task_t *task)
{
    xpd_arena_t *arena = &task->arena;
    Expertd__V1__InspectResponse *reply = XPD_NEW(arena, inspect_response);
    char boot_id[XPD_BOOT_ID_TEXT];
    reply->boot_id = xpd_arena_text(arena, xpd_boot_id(boot_id));
    add_gpus(arena, reply);
    reply->gpu_path = (char *)xpd_path_choices[xpd_settings.gpu_path];
    reply->gid_index = xpd_settings.gid_index;
    reply->traffic_class = xpd_settings.traffic_class;
    reply->service_level = xpd_settings.service_level;
    reply->line_bytes = xpd_settings.line_bytes;
    const xpd_nics_t *nics = &xpd_nics;
    reply->roce_v1 = (char **)xpd_arena_take(arena, XPD_MAX_NICS * sizeof(char *));
    for (const xpd_nic_t *port = nics->ports; port < nics->ports + nics->count; port++)
        if (port->roce_v1)
            reply->roce_v1[reply->n_roce_v1++] = xpd_arena_text(arena, port->name);
    reply->network = xpd_network_report(arena);
    task->reply = &reply->base;
    return GRPC_STATUS_OK;
}

const xpd_work_t xpd_inspections = {"inspections", 4, run};
