/*
 * The self-test of each path that a group can take: checked rounds, each with other contents than
 * its slots last held, so that a stale read shows.
 */
#include "client/ctl/bench/measure.h"
#include "client/ctl/bench/site.h"
#include "client/ctl/doctor/doctor.h"
#include "proto/shape.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define VISIBLE "CUDA_VISIBLE_DEVICES"

typedef struct {
    char subject[128];
    const char *socket; /* NULL for two private daemons. */
    int32_t ranks, device, executor;
    const char *remedy; /* For wrong data. */
} path_t;

static xpd_status_t run_rounds(const path_t *path, const xpd_nodes_t *nodes)
{
    /* Parcels of tens of KiB, so that between nodes they are chunks and not enclosed. */
    xpd_result_t result = {.cell = {.nodes = nodes->count,
                                    .ranks = path->ranks,
                                    .tokens = 16,
                                    .max_tokens = 16,
                                    .hidden = 2304,
                                    .experts = 8 * path->ranks,
                                    .top_k = 4,
                                    .dtype = XPD_BF16,
                                    .format = XPD_FORMAT_PLAIN,
                                    .layout = XPD_LAYOUT_BY_EXPERT,
                                    .device = path->device,
                                    .executor = path->executor,
                                    .sets = XPD_CELL_MAX_SETS,
                                    .seed = getpid(),
                                    .eager = true},
                           .threads = path->device == XPD_DEVICE_CUDA,
                           .untimed = true};
    XPD_TRY(xpd_cell_complete(&result.cell));
    return xpd_measure(nodes, 0, &result, 1);
}

/* Returns whether the daemon could be reached. */
static bool test(xpd_checks_t *checks, const path_t *path)
{
    xpd_site_t site;
    xpd_status_t opened = xpd_site_open(&site, path->socket ? 1 : 2, path->socket, 0, false);
    xpd_site_name(&site, "doctor");
    site.nodes.join_timeout_ms = 60000;
    xpd_status_t status = opened == XPD_OK ? run_rounds(path, &site.nodes) : opened;
    char cause[XPD_MESSAGE_BYTES];
    snprintf(cause, sizeof cause, "%s", xpd_last_error());
    xpd_site_close(&site, "doctor", path->socket ? XPD_OK : status); /* Shows private logs. */
    const char *subject = path->subject;
    if (status == XPD_OK)
        xpd_judge(checks, "self_test", subject, XPD_PASS, NULL,
                  "%d rounds of %d ranks were right%s", XPD_CELL_MAX_SETS, path->ranks,
                  path->socket ? "" : ", through two private daemons on this machine");
    else if (status == XPD_ERR_MISMATCH)
        xpd_judge(checks, "self_test", subject, XPD_FAIL, path->remedy, "wrong data: %s", cause);
    else if (opened != XPD_OK)
        xpd_judge(checks, "self_test", subject, XPD_WARN,
                  "Run this where the daemon runs, with its devices and limits.",
                  "not tested, as private daemons did not start: %s", cause);
    else if (status == XPD_ERR_NO_DAEMON && path->socket)
        xpd_judge(checks, "self_test", subject, XPD_FAIL,
                  "Give this process access to the daemon's socket, as ranks need it too. If it is "
                  "mounted elsewhere here, name it with --socket.",
                  "%s", cause);
    else
        xpd_judge(checks, "self_test", subject, XPD_FAIL,
                  "Groups on this path would fail likewise. Mend the cause; the daemon's log may "
                  "say more.",
                  "the group failed: %s", cause);
    return status != XPD_ERR_NO_DAEMON;
}

static void test_gpus(xpd_checks_t *checks, const char *socket, const char *which, int32_t ranks)
{
    path_t path = {.socket = socket,
                   .ranks = ranks,
                   .device = XPD_DEVICE_CUDA,
                   .remedy = "Run the daemon with --gpu-windows host for now. Look for ECC errors "
                             "in nvidia-smi -q, and turn off PCIe ACS and IOMMU translation."};
    const int32_t executors[] = {XPD_EXECUTOR_INLINE, XPD_EXECUTOR_DAEMON};
    for (size_t i = 0; i < sizeof executors / sizeof *executors; i++) {
        path.executor = executors[i];
        snprintf(path.subject, sizeof path.subject, "%s, %s executor", which,
                 xpd_executor_names[path.executor]);
        test(checks, &path);
    }
}

/* Leaves the GPUs that both have as the visible ones, and returns how many they are. */
static int32_t test_each_gpu(xpd_checks_t *checks, const xpd_facts_t *facts, const char *socket)
{
    char all[XPD_MAX_GPUS * XPD_UUID_TEXT];
    int32_t count = 0;
    for (int i = 0, length = 0; facts->status->cuda_kernels && i < facts->own.count; i++) {
        const char *uuid = facts->own.uuids[i];
        if (!xpd_facts_daemon_has(facts, uuid))
            continue;
        length += snprintf(all + length, sizeof all - length, "%s%s", count++ ? "," : "", uuid);
        if (facts->own.count > 1)
            setenv(VISIBLE, uuid, 1);
        test_gpus(checks, socket, uuid, 2);
    }
    if (count && facts->own.count > 1)
        setenv(VISIBLE, all, 1);
    if (count > 1)
        test_gpus(checks, socket, "between GPUs", count);
    if (!count)
        xpd_judge(checks, "self_test", "GPUs", XPD_SKIP, NULL,
                  "there is none that both the daemon and this process can use");
    return count;
}

static void set_number(const char *variable, int32_t number)
{
    char text[16];
    snprintf(text, sizeof text, "%d", number);
    if (number >= 0)
        setenv(variable, text, 1);
    else
        unsetenv(variable);
}

/* Private daemons inherit these. Their TCP stays on loopback. */
static void copy_settings(const xpd_facts_t *facts)
{
    char devices[4096] = "lo";
    for (size_t i = 0, length = strlen(devices);
         i < facts->status->n_rails && length < sizeof devices; i++)
        if (strcmp(facts->status->rails[i]->transport, "rdma") == 0)
            length += (size_t)snprintf(devices + length, sizeof devices - length, ",%s",
                                       facts->status->rails[i]->device);
    setenv("EXPERTD_NET_DEVICES", devices, 1);
    unsetenv("EXPERTD_REQUIRE_RDMA");
    set_number("EXPERTD_GID_INDEX", facts->daemon->gid_index);
    set_number("EXPERTD_TRAFFIC_CLASS", facts->daemon->traffic_class);
    set_number("EXPERTD_SERVICE_LEVEL", facts->daemon->service_level);
}

static void test_between_nodes(xpd_checks_t *checks, const xpd_facts_t *facts, int32_t gpus)
{
    static const char suspect_nic[] =
        "Keep groups to one node for now. Update the NICs' firmware, and try the daemon with "
        "UCX_IB_PCI_RELAXED_ORDERING=off.";
    copy_settings(facts);
    setenv("EXPERTD_GPU_PATH", "host", 1);
    test(checks, &(path_t){"CPU, between nodes", .ranks = 2, .remedy = suspect_nic});
    if (!gpus)
        return;
    path_t path = {"host path, between nodes", .ranks = gpus > 2 ? gpus : 2,
                   .device = XPD_DEVICE_CUDA, .remedy = suspect_nic};
    test(checks, &path);
    const char *moot = xpd_doctor_no_direct(facts);
    for (size_t i = 0; !moot && i < facts->daemon->n_gpus; i++)
        if (*facts->daemon->gpus[i]->no_direct_reason)
            moot = facts->daemon->gpus[i]->no_direct_reason;
    snprintf(path.subject, sizeof path.subject, "direct path, between nodes");
    path.remedy = "Run the daemon with --gpu-path host, and turn off PCIe ACS and IOMMU "
                  "translation before trying again.";
    setenv("EXPERTD_GPU_PATH", "direct", 1);
    if (moot)
        xpd_judge(checks, "self_test", path.subject, XPD_SKIP, NULL, "%s", moot);
    else
        test(checks, &path);
}

void xpd_doctor_test_groups(xpd_checks_t *checks, const xpd_facts_t *facts, const char *socket)
{
    if (!facts->same_machine) {
        xpd_judge(checks, "self_test", "groups", XPD_SKIP, NULL,
                  "the daemon is on another machine; run this there");
        return;
    }
    if (!test(checks, &(path_t){"CPU", socket, .ranks = 2,
                                .remedy = "Try the daemon with --cpu-kernels portable. If that is "
                                          "wrong too, test this machine's memory."}))
        return;
    int32_t gpus = test_each_gpu(checks, facts, socket);
    if (facts->status->n_rails)
        test_between_nodes(checks, facts, gpus);
    else
        xpd_judge(checks, "self_test", "between nodes", XPD_SKIP, NULL, XPD_NO_PEERS);
}
