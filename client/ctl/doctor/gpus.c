/* Checks of the GPUs, as the daemon sees them and against this process's view. */
#include "client/ctl/doctor/doctor.h"

#include <string.h>

#define NO_GPU "the daemon has no GPU"

static void check_visibility(xpd_checks_t *checks, const xpd_facts_t *facts)
{
    static const char show[] =
        "Give the daemon the NVIDIA driver and every GPU of the node: check its "
        "CUDA_VISIBLE_DEVICES, or its container's NVIDIA_VISIBLE_DEVICES, and restart it.";
    const Expertd__V1__InspectResponse *daemon = facts->daemon;
    int hidden = 0;
    for (int i = 0; i < facts->own.count; i++)
        hidden += !xpd_facts_daemon_has(facts, facts->own.uuids[i]);
    const char *unfit = "";
    for (size_t i = 0; !*unfit && i < daemon->n_gpus; i++)
        unfit = daemon->gpus[i]->unfit_reason;
    if (*unfit)
        xpd_judge(checks, "gpu", "", XPD_FAIL,
                  "Update the driver, or build expertd with the nvcc that fits it.", "%s", unfit);
    else if (hidden)
        xpd_judge(checks, "gpu", "", hidden == facts->own.count ? XPD_FAIL : XPD_WARN, show,
                  "the daemon lacks %d of the %d GPUs that this process sees%s%s", hidden,
                  facts->own.count, *daemon->no_gpu_reason ? ": " : "", daemon->no_gpu_reason);
    else if (!daemon->n_gpus && daemon->gpu_files)
        xpd_judge(checks, "gpu", "", XPD_WARN, show,
                  "/dev has GPUs, but the daemon can use none: %s", daemon->no_gpu_reason);
    else if (!daemon->n_gpus)
        xpd_judge(checks, "gpu", "", XPD_SKIP, NULL, "%s", daemon->no_gpu_reason);
    else if (!facts->status->cuda_kernels)
        xpd_judge(checks, "gpu", "", XPD_FAIL, "Build expertd with nvcc on PATH.",
                  "the daemon sees %zu, but was built without the CUDA kernels", daemon->n_gpus);
    else
        xpd_judge(checks, "gpu", "", XPD_PASS, NULL,
                  "the daemon sees %zu, and has the CUDA kernels", daemon->n_gpus);
}

static void check_mps(xpd_checks_t *checks, const xpd_facts_t *facts)
{
    bool daemon = facts->daemon->gpus[0]->mps;
    if (facts->own.count && daemon != facts->own.mps)
        xpd_judge(checks, "mps", "", XPD_WARN,
                  "Give the daemon and its ranks the same CUDA_MPS_PIPE_DIRECTORY, and start them "
                  "after MPS.",
                  "only %s runs under MPS, so the daemon executor would be slow",
                  daemon ? "the daemon, not this process," : "this process, not the daemon,");
    else
        xpd_judge(checks, "mps", "", XPD_PASS, NULL, "%s",
                  daemon ? "in use, so processes that share a GPU run at the same time"
                         : "not in use, so processes that share a GPU take turns");
}

static void check_peer_access(xpd_checks_t *checks, const Expertd__V1__InspectResponse *daemon)
{
    bool all = true;
    for (size_t i = 0; i < daemon->n_gpus; i++) {
        const Expertd__V1__GpuFacts *gpu = daemon->gpus[i];
        all = all && !gpu->n_out_of_reach;
        if (gpu->n_out_of_reach)
            xpd_judge(checks, "peer_access", gpu->uuid, XPD_WARN,
                      "Keep a group to GPUs that nvidia-smi topo -p2p r shows as OK. If all should "
                      "be, check NVLink's fabric manager, and PCIe ACS and the IOMMU.",
                      "it cannot map %zu of the others, such as %s, so a group with both has its "
                      "windows in pinned host memory",
                      gpu->n_out_of_reach, gpu->out_of_reach[0]);
    }
    if (daemon->n_gpus == 1)
        xpd_judge(checks, "peer_access", "", XPD_SKIP, NULL, "the daemon has one GPU");
    else if (all)
        xpd_judge(checks, "peer_access", "", XPD_PASS, NULL,
                  "each of %zu GPUs can map all the others", daemon->n_gpus);
}

static bool is_forced(const xpd_facts_t *facts)
{
    return strcmp(facts->daemon->gpu_path, "direct") == 0;
}

const char *xpd_doctor_no_direct(const xpd_facts_t *facts)
{
    if (!facts->status->n_rails)
        return XPD_NO_PEERS;
    if (strcmp(facts->daemon->gpu_path, "host") == 0)
        return "the daemon runs with --gpu-path host";
    return is_forced(facts) || xpd_facts_rdma(facts) ? NULL : "the daemon uses no RDMA port";
}

static void check_gpudirect(xpd_checks_t *checks, const xpd_facts_t *facts)
{
    const char *moot = xpd_doctor_no_direct(facts);
    if (moot)
        xpd_judge(checks, "gpudirect", "", XPD_SKIP, NULL, "%s", moot);
    for (size_t i = 0; !moot && i < facts->daemon->n_gpus; i++) {
        const Expertd__V1__GpuFacts *gpu = facts->daemon->gpus[i];
        if (*gpu->no_direct_reason)
            xpd_judge(checks, "gpudirect", gpu->uuid, is_forced(facts) ? XPD_FAIL : XPD_WARN,
                      "Run the daemon on UCX 1.19 or later with CUDA, and use NVIDIA's open kernel "
                      "modules or load nvidia_peermem. Or settle for --gpu-path host.",
                      "%s, so %s", gpu->no_direct_reason,
                      is_forced(facts) ? "--gpu-path direct refuses its groups"
                                       : "its parcels go through host memory");
        else
            xpd_judge(checks, "gpudirect", gpu->uuid, XPD_PASS, NULL,
                      "at %s, it can take the direct path through %s", gpu->bus_id, gpu->nic);
    }
}

void xpd_doctor_gpus(xpd_checks_t *checks, const xpd_facts_t *facts)
{
    check_visibility(checks, facts);
    if (!facts->daemon->n_gpus) {
        xpd_judge(checks, "mps", "", XPD_SKIP, NULL, NO_GPU);
        xpd_judge(checks, "peer_access", "", XPD_SKIP, NULL, NO_GPU);
        xpd_judge(checks, "gpudirect", "", XPD_SKIP, NULL, NO_GPU);
        return;
    }
    check_mps(checks, facts);
    check_peer_access(checks, facts->daemon);
    check_gpudirect(checks, facts);
}
