#include "client/ctl/top/top.h"

#include "base/wait.h"
#include "client/ctl/commands.h"
#include "client/ctl/report_text.h"

#include <math.h>
#include <string.h>

#define MOST_NICS 16

typedef struct {
    const char *node;
    const Expertd__V1__DeviceStats *device;
    bool has_rates;
    double sent, received, trouble; /* Per second. */
} nic_t;

static nic_t measure(const Expertd__V1__NodeReport *node, const Expertd__V1__DeviceStats *device,
                     const Expertd__V1__Report *before)
{
    nic_t nic = {node->node, device, .trouble = xpd_trouble_per_second(device)};
    for (size_t n = 0; before && n < before->n_nodes; n++) {
        const Expertd__V1__NodeReport *old = before->nodes[n];
        double seconds = ((double)node->unix_ns - (double)old->unix_ns) / XPD_SECOND;
        if (strcmp(old->node, node->node) != 0 || !old->network || seconds <= 0)
            continue;
        for (size_t i = 0; i < old->network->n_devices; i++) {
            const Expertd__V1__DeviceStats *was = old->network->devices[i];
            if (strcmp(was->name, device->name) != 0)
                continue;
            nic.sent = ((double)device->bytes_sent - (double)was->bytes_sent) / seconds;
            nic.received = ((double)device->bytes_received - (double)was->bytes_received) / seconds;
            nic.has_rates = fmin(nic.sent, nic.received) >= 0; /* Or its daemon has restarted. */
        }
    }
    return nic;
}

static bool goes_before(const nic_t *a, const nic_t *b)
{
    return a->trouble != b->trouble ? a->trouble > b->trouble : a->sent > b->sent;
}

static void describe(const void *nics, size_t index, xpd_row_t *row)
{
    const nic_t *nic = (const nic_t *)nics + index;
    xpd_row_add(row, "%s", nic->node);
    xpd_row_add(row, "%s", nic->device->name);
    xpd_row_add(row, "%s", nic->has_rates ? XPD_SIZE(nic->sent) : "");
    xpd_row_add(row, "%s", nic->has_rates ? XPD_SIZE(nic->received) : "");
    char text[XPD_MESSAGE_BYTES] = "";
    for (size_t i = 0; i < nic->device->n_counters; i++) {
        const Expertd__V1__PortCounter *counter = nic->device->counters[i];
        size_t length = strlen(text);
        if (xpd_counts_trouble(counter) && counter->per_second > 0)
            snprintf(text + length, sizeof text - length, "%s%s %.4g", length ? ", " : "",
                     counter->name, counter->per_second);
    }
    xpd_row_add(row, "%s", text);
}

int xpd_top_write_nics(FILE *to, const xpd_frame_t *frame, int most)
{
    static const xpd_table_t table = {{"NODE", "NIC", "SHIPPED/S", "LANDED/S", "TROUBLE/S"},
                                      .describe = describe};
    nic_t best[MOST_NICS + 1];
    int count = 0, total = 0;
    most = most < MOST_NICS ? most : MOST_NICS;
    for (size_t n = 0; n < frame->now->n_nodes; n++) {
        const Expertd__V1__NodeReport *node = frame->now->nodes[n];
        for (size_t i = 0; node->network && i < node->network->n_devices; i++, total++) {
            nic_t nic = measure(node, node->network->devices[i], frame->before);
            int at = count;
            for (; at > 0 && goes_before(&nic, &best[at - 1]); at--)
                best[at] = best[at - 1];
            best[at] = nic;
            count += count < most;
        }
    }
    if (count == 0)
        return 0;
    fputc('\n', to);
    xpd_table_write(to, &table, best, (size_t)count);
    if (total > count)
        fprintf(to, "and %d more NICs\n", total - count);
    return count + 2 + (total > count);
}
