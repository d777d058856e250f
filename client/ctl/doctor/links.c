/* The self-test of each link: probes, with messages large enough for a rendezvous. */
#include "client/ctl/doctor/doctor.h"
#include "proto/wire.h"

#include <string.h>

#define MESSAGES 64
#define TIMED_MESSAGES 2000 /* 10 ms of a 400 Gb/s port. */
#define LEAST_OF_LINK 0.5

static void name_link(const Expertd__V1__ProbeRun *run, bool gpus, char subject[XPD_MESSAGE_BYTES])
{
    snprintf(subject, XPD_MESSAGE_BYTES, "%s to %s's %s%s", run->from_device, run->peer,
             run->to_device, gpus ? " in GPU memory" : "");
}

/* A link's runs end with the first that fails, so its last one speaks for it. */
static void judge(xpd_checks_t *checks, const Expertd__V1__ProbeRun *run, bool gpus,
                  uint32_t messages)
{
    char subject[XPD_MESSAGE_BYTES];
    name_link(run, gpus, subject);
    if (strcmp(run->outcome, "ok") == 0)
        xpd_judge(checks, "self_test", subject, XPD_PASS, NULL,
                  "%u messages landed with the right data", messages);
    else if (gpus && strcmp(run->outcome, "skipped") != 0)
        xpd_judge(checks, "self_test", subject, XPD_FAIL,
                  "If the link works in host memory, turn off PCIe ACS and IOMMU translation "
                  "between the NICs and their GPUs. Until then, use --gpu-path host.",
                  "%s", run->reason);
    else if (strcmp(run->outcome, "wrong_data") == 0)
        xpd_judge(checks, "self_test", subject, XPD_FAIL,
                  "Do not use this link: leave its port out of --net-devices. Then update both "
                  "NICs' firmware, and try the daemons with UCX_IB_PCI_RELAXED_ORDERING=off.",
                  "%s", run->reason);
    else if (strcmp(run->outcome, "unreachable") == 0)
        xpd_judge(checks, "self_test", subject, XPD_FAIL,
                  strcmp(run->transport, "rdma") == 0
                      ? "Every used port must reach every port of the peers: check the routes, the "
                        "GIDs and the MTU, or leave other fabrics out of --net-devices."
                      : "Let the peer's port for parcels through the firewall; --tcp-port sets it. "
                        "Check that the peer is running, too.",
                  "%s", run->reason);
    else
        xpd_judge(checks, "self_test", subject, XPD_SKIP, NULL, "%s", run->reason);
}

static void judge_rate(xpd_checks_t *checks, const Expertd__V1__ProbeRun *run, bool gpus)
{
    char subject[XPD_MESSAGE_BYTES], link[64] = "the link's own rate is unknown";
    name_link(run, gpus, subject);
    double expected = run->link_mbps * 1e6 / 8;
    if (expected)
        snprintf(link, sizeof link, "the link should give %.3g", expected / 1e9);
    const char *remedy =
        gpus ? "If the link is fast in host memory, see in nvidia-smi topo -m that each NIC shares "
               "a PCIe switch with its GPU, and that ACS is off there."
        : strcmp(run->transport, "rdma") == 0
            ? "If the link was idle, see both ports' counters in expertctl stats, their PCIe "
              "links' width, and the switches between them."
            : "If the link was idle, give both daemons more cores and --tcp-streams, raise "
              "--in-flight on a long path, and look for loss or a rate limit on the way.";
    bool slow = run->bytes_per_second < LEAST_OF_LINK * expected;
    xpd_judge(checks, "rail_speed", subject, slow ? XPD_WARN : XPD_PASS, slow ? remedy : NULL,
              "%.3g GB/s; %s", run->bytes_per_second / 1e9, link);
    xpd_checks_add_rates(checks, run->bytes_per_second, expected);
}

/* Each rail of either side is in some pair. The test of their data tells of those that fail. */
static void time_peer(xpd_checks_t *checks, const xpd_facts_t *facts, char *node, bool gpus)
{
    Expertd__V1__ProbeRequest request = EXPERTD__V1__PROBE_REQUEST__INIT;
    request.peer = node;
    request.mode = "burst";
    request.messages = TIMED_MESSAGES;
    request.gpu_memory = gpus;
    const xpd_rpc_t rpc = {XPD_PROBE_PATH, &request.base, &expertd__v1__probe_response__descriptor};
    ProtobufCMessage *message;
    if (xpd_facts_ask(facts, XPD_PROBE_REPLY_SECONDS, &rpc, &message) != XPD_OK) {
        xpd_judge(checks, "rail_speed", node, XPD_SKIP, NULL, "%s", xpd_last_error());
        return;
    }
    const Expertd__V1__ProbeResponse *reply = (const Expertd__V1__ProbeResponse *)message;
    for (size_t i = 0; i < reply->n_runs; i++)
        if (strcmp(reply->runs[i]->outcome, "ok") == 0)
            judge_rate(checks, reply->runs[i], gpus);
    protobuf_c_message_free_unpacked(message, NULL);
}

static void test_peer(xpd_checks_t *checks, const xpd_facts_t *facts, char *node, bool gpus)
{
    Expertd__V1__ProbeRequest request = EXPERTD__V1__PROBE_REQUEST__INIT;
    request.peer = node;
    request.bytes = XPD_PIECE_BYTES;
    request.messages = MESSAGES;
    request.interval_us = 1;
    request.timeout_ms = xpd_probe_timeout_ms(facts->flags->timeout_s);
    request.all_pairs = true;
    request.gpu_memory = gpus;
    const xpd_rpc_t rpc = {XPD_PROBE_PATH, &request.base, &expertd__v1__probe_response__descriptor};
    ProtobufCMessage *message;
    xpd_status_t status = xpd_facts_ask(facts, XPD_PROBE_REPLY_SECONDS, &rpc, &message);
    if (status == XPD_ERR_DENIED) { /* This is no admin. */
        xpd_judge(checks, "self_test", node, XPD_SKIP, NULL, "%s", xpd_last_error());
        return;
    }
    if (status != XPD_OK) {
        xpd_judge(checks, "self_test", node, XPD_WARN, "Run expertctl probe, or this again.",
                  "its links were not tested: %s", xpd_last_error());
        return;
    }
    const Expertd__V1__ProbeResponse *reply = (const Expertd__V1__ProbeResponse *)message;
    uint32_t messages = 0;
    for (size_t i = 0; i < reply->n_runs; i++) {
        const Expertd__V1__ProbeRun *run = reply->runs[i];
        messages += run->messages;
        if (strcmp(run->mode, "paced") == 0 && strcmp(run->outcome, "ok") == 0)
            continue;
        judge(checks, run, gpus, messages);
        messages = 0;
    }
    protobuf_c_message_free_unpacked(message, NULL);
    time_peer(checks, facts, node, gpus);
}

/* The gpudirect check tells why not. */
static bool may_go_direct(const xpd_facts_t *facts)
{
    bool any = false;
    for (size_t i = 0; i < facts->daemon->n_gpus; i++)
        any |= !*facts->daemon->gpus[i]->no_direct_reason;
    return any && !xpd_doctor_no_direct(facts);
}

void xpd_doctor_test_links(xpd_checks_t *checks, const xpd_facts_t *facts)
{
    for (size_t i = 0; i < facts->status->n_peers; i++) {
        if (strcmp(facts->status->peers[i]->state, "live") != 0)
            continue;
        test_peer(checks, facts, facts->status->peers[i]->node, false);
        if (may_go_direct(facts))
            test_peer(checks, facts, facts->status->peers[i]->node, true);
    }
}
