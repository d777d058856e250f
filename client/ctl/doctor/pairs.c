/* The self-test of each pair of GPUs: the trial that a join makes, but large enough to time. */
#include "base/trial.h"
#include "client/ctl/bench/site.h"
#include "client/ctl/commands.h"
#include "client/ctl/doctor/doctor.h"

#include <ctype.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <sys/mman.h>

#define TRIAL_BYTES (64 << 20)
/* Of their NVLinks, or else of the slower PCIe link; and of the middle pair's rate. */
#define LEAST_OF_LINK 0.4
#define LEAST_OF_MEDIAN 0.25

typedef struct {
    xpd_status_t status;
    char fault[XPD_MESSAGE_BYTES];
    double rate, link_rate; /* 0 if unknown. */
} pair_t;

/* By reader, and then by owner. */
typedef pair_t pairs_t[XPD_MAX_GPUS][XPD_MAX_GPUS];

static double read_sysfs(const xpd_gpu_t *gpu, const char *name)
{
    char path[PATH_MAX], text[32];
    snprintf(path, sizeof path, "/sys/bus/pci/devices/%s/%s", gpu->bus_id, name);
    for (char *c = path; *c; c++)
        *c = (char)tolower(*c);
    FILE *file = fopen(path, "re");
    if (!file)
        return 0;
    double number = fgets(text, sizeof text, file) ? strtod(text, NULL) : 0;
    fclose(file);
    return number;
}

static double pcie_rate(const xpd_gpu_t *gpu)
{
    return read_sysfs(gpu, "max_link_speed") * read_sysfs(gpu, "max_link_width") * 1e9 / 8;
}

static xpd_status_t try_pair(int reader, int owner, pair_t *pair)
{
    const xpd_gpu_t *near, *far;
    XPD_TRY(xpd_gpu_open(reader, &near));
    XPD_TRY(xpd_gpu_open(owner, &far));
    pair->link_rate = fmax(fmin(pcie_rate(near), pcie_rate(far)),
                           fmin(xpd_nvlink_rate(near, far), xpd_nvlink_rate(far, near)));
    xpd_trial_t trial;
    xpd_status_t status = xpd_trial_open(&trial, far, TRIAL_BYTES);
    if (status == XPD_OK)
        status = xpd_trial_answer(near, trial.fd, TRIAL_BYTES, trial.seed, &pair->rate);
    if (status == XPD_OK)
        status = xpd_trial_check(&trial);
    xpd_trial_close(&trial);
    return status;
}

static xpd_status_t try_all(xpd_team_t *team, int rank, void *context)
{
    (void)rank;
    int count;
    XPD_TRY(xpd_gpu_count(&count));
    for (int i = 0; i < count * count && !xpd_team_stopping(team); i++) {
        int reader = i / count, owner = i % count;
        pair_t *pair = &(*(pairs_t *)context)[reader][owner];
        /* The peer_access check tells of the others. */
        if (reader != owner && xpd_gpu_reaches(xpd_gpu_at(reader), xpd_gpu_at(owner)))
            pair->status = try_pair(reader, owner, pair);
        if (pair->status != XPD_OK)
            snprintf(pair->fault, sizeof pair->fault, "%s", xpd_last_error());
    }
    return XPD_OK;
}

static double median_rate(pairs_t pairs, int gpus)
{
    double rates[XPD_MAX_GPUS * XPD_MAX_GPUS] = {0};
    size_t count = 0;
    for (int i = 0; i < gpus * gpus; i++)
        if (pairs[i / gpus][i % gpus].rate)
            rates[count++] = pairs[i / gpus][i % gpus].rate;
    qsort(rates, count, sizeof *rates, xpd_doubles_ascending);
    return rates[count / 2];
}

static void judge(xpd_checks_t *checks, const char *subject, const pair_t *pair, double median)
{
    if (pair->status == XPD_ERR_MISMATCH) {
        xpd_judge(checks, "gpu_pair", subject, XPD_FAIL,
                  "Turn off PCIe ACS and IOMMU translation for the GPUs. Until then, groups with "
                  "both put their windows in host memory.",
                  "%s", pair->fault);
    } else if (pair->status != XPD_OK) {
        xpd_judge(
            checks, "gpu_pair", subject, XPD_WARN,
            "Run this where it may use both GPUs, with 128 MiB and a context to spare on each.",
            "not tested: %s", pair->fault);
    } else if (pair->rate) {
        char link[64] = "";
        if (pair->link_rate)
            snprintf(link, sizeof link, ", and their link should give %.3g", pair->link_rate / 1e9);
        bool slow =
            pair->rate < LEAST_OF_LINK * pair->link_rate || pair->rate < LEAST_OF_MEDIAN * median;
        xpd_judge(checks, "gpu_pair", subject, slow ? XPD_WARN : XPD_PASS,
                  slow ? "If they were idle, see nvidia-smi nvlink -s and topo -m, their PCIe "
                         "links' width, and ACS."
                       : NULL,
                  "the data was right, at %.3g GB/s; the middle pair has %.3g%s", pair->rate / 1e9,
                  median / 1e9, link);
        xpd_checks_add_rates(checks, pair->rate,
                             median > pair->link_rate ? median : pair->link_rate);
    }
}

void xpd_doctor_test_pairs(xpd_checks_t *checks, const xpd_facts_t *facts)
{
    int gpus = facts->own.count;
    void *memory = NULL;
    if (gpus < 2)
        return;
    if (xpd_team_share(sizeof(pairs_t), &memory) != XPD_OK ||
        xpd_team_run(0, 1, false, try_all, memory) != XPD_OK) {
        xpd_judge(checks, "gpu_pair", "", XPD_FAIL, "See the kernel's log for Xid errors.",
                  "the test failed: %s", xpd_last_error());
    } else {
        pairs_t *pairs = memory;
        double median = median_rate(*pairs, gpus);
        for (int i = 0; i < gpus * gpus; i++) {
            char subject[2 * XPD_UUID_TEXT + 8];
            snprintf(subject, sizeof subject, "%s from %s", facts->own.uuids[i / gpus],
                     facts->own.uuids[i % gpus]);
            judge(checks, subject, &(*pairs)[i / gpus][i % gpus], median);
        }
    }
    if (memory)
        munmap(memory, sizeof(pairs_t));
}
