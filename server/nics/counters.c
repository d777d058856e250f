#include "server/nics/nics.h"

#include "base/machine.h"
#include "base/wait.h"

#include <ctype.h>
#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define HW "hw_counters/"
#define LINE_BYTES 64

const char *const xpd_port_counter_names[] = {"bytes_sent",         "bytes_received", "ecn_marks",
                                              "congestion_notices", "pause",          "retransmits",
                                              "sequence_errors"};

/* A counter is the sum of the files of its first row that has any. */
static const struct {
    xpd_port_counter_t counter;
    uint32_t unit;
    const char *files[3];
} sources[] = {
    /* InfiniBand's, which mlx5 has for RoCE too. */
    {XPD_PORT_BYTES_SENT, 4, {"counters/port_xmit_data"}},
    {XPD_PORT_BYTES_RECEIVED, 4, {"counters/port_rcv_data"}},
    /* mlx5. Newer versions of bnxt_re have taken some of its names. */
    {XPD_PORT_ECN_MARKS, 1, {HW "np_ecn_marked_roce_packets"}},
    {XPD_PORT_CONGESTION_NOTICES, 1, {HW "rp_cnp_handled"}},
    {XPD_PORT_RETRANSMITS, 1, {HW "local_ack_timeout_err", HW "roce_adp_retrans"}},
    {XPD_PORT_SEQUENCE_ERRORS, 1, {HW "packet_seq_err", HW "out_of_sequence"}},
    /* bnxt_re */
    {XPD_PORT_BYTES_SENT, 1, {HW "tx_bytes"}},
    {XPD_PORT_BYTES_RECEIVED, 1, {HW "rx_bytes"}},
    {XPD_PORT_ECN_MARKS, 1, {HW "rx_ecn_marked_pkts"}},
    {XPD_PORT_CONGESTION_NOTICES, 1, {HW "rx_cnp_pkts"}},
    {XPD_PORT_RETRANSMITS, 1, {HW "to_retransmits"}},
    {XPD_PORT_SEQUENCE_ERRORS, 1, {HW "seq_err_naks_rcvd", HW "oos_drop_count"}},
    /* irdma. Its RetransSegs counts only iWARP's. */
    {XPD_PORT_BYTES_SENT, 1, {HW "ip4OutOctets", HW "ip6OutOctets"}},
    {XPD_PORT_BYTES_RECEIVED, 1, {HW "ip4InOctets", HW "ip6InOctets"}},
    {XPD_PORT_ECN_MARKS, 1, {HW "RxECNMrkd"}},
    {XPD_PORT_CONGESTION_NOTICES, 1, {HW "cnpHandled"}},
    {XPD_PORT_RETRANSMITS, 1, {HW "RTO"}},
    {XPD_PORT_SEQUENCE_ERRORS, 1, {HW "Nak Sequence Error", HW "Rcvd Out of order packets"}},
    /* rxe */
    {XPD_PORT_RETRANSMITS, 1, {HW "completer_retry_err"}},
    {XPD_PORT_SEQUENCE_ERRORS, 1, {HW "rcvd_seq_err", HW "out_of_seq_request"}},
};

/* A file may be there and yet say "N/A (no PMA)", or -1. */
static bool read_number(const char *folder, const char *name, uint64_t *number)
{
    char line[LINE_BYTES];
    if (!xpd_read_line(line, sizeof line, "%s/%s", folder, name) ||
        !isdigit((unsigned char)line[0]))
        return false;
    *number = strtoull(line, NULL, 10);
    return true;
}

static void add(xpd_reading_t *reading, xpd_port_counter_t counter, const char *folder,
                const char *name, uint32_t unit)
{
    uint64_t number;
    if (!read_number(folder, name, &number))
        return;
    reading->present[counter] = true;
    reading->totals[counter] += number * unit;
}

static void add_pause_frames(xpd_reading_t *reading, const char *interface)
{
    reading->present[XPD_PORT_PAUSE] =
        xpd_pause_frames(interface, &reading->totals[XPD_PORT_PAUSE]);
}

/* A GID's interface may be a VLAN, which counts no pauses, so the device's own comes first. */
static bool find_interface(const xpd_nic_t *port, const char *folder, char name[LINE_BYTES])
{
    char path[PATH_MAX];
    glob_t found = {0};
    snprintf(path, sizeof path, "%s/device/net/*", port->class_path);
    bool only = glob(path, 0, NULL, &found) == 0 && found.gl_pathc == 1;
    if (only)
        snprintf(name, LINE_BYTES, "%s", strrchr(found.gl_pathv[0], '/') + 1);
    globfree(&found);
    return only ||
           xpd_read_line(name, LINE_BYTES, "%s/gid_attrs/ndevs/%d", folder, port->gid_index);
}

const char *xpd_port_state(const xpd_nic_t *port)
{
    char file[32];
    snprintf(file, sizeof file, "ports/%u/state", port->number);
    uint64_t state;
    return read_number(port->class_path, file, &state) ? xpd_port_state_name(state) : port->state;
}

xpd_reading_t xpd_port_read(const xpd_nic_t *port)
{
    xpd_reading_t reading = {xpd_now_ns(), xpd_port_state(port), .rate_mbps = port->rate_mbps};
    char folder[sizeof port->class_path + 16], interface[LINE_BYTES];
    snprintf(folder, sizeof folder, "%s/ports/%u", port->class_path, port->number);
    for (size_t i = 0; i < sizeof sources / sizeof *sources; i++) {
        if (reading.present[sources[i].counter])
            continue;
        for (const char *const *file = sources[i].files; *file; file++)
            add(&reading, sources[i].counter, folder, *file, sources[i].unit);
    }
    /* InfiniBand has no pause frames: a port waits for credits instead. */
    if (strcmp(port->link_layer, "infiniband") == 0)
        add(&reading, XPD_PORT_PAUSE, folder, "counters/port_xmit_wait", 1);
    else if (find_interface(port, folder, interface))
        add_pause_frames(&reading, interface);
    return reading;
}

xpd_reading_t xpd_interface_read(const char *interface)
{
    xpd_reading_t reading = {.at = xpd_now_ns(), .state = ""};
    char folder[XPD_NIC_NAME + 16];
    snprintf(folder, sizeof folder, "/sys/class/net/%s", interface);
    uint64_t speed;
    if (read_number(folder, "speed", &speed) && speed < UINT32_MAX)
        reading.rate_mbps = (uint32_t)speed;
    add(&reading, XPD_PORT_BYTES_SENT, folder, "statistics/tx_bytes", 1);
    add(&reading, XPD_PORT_BYTES_RECEIVED, folder, "statistics/rx_bytes", 1);
    add_pause_frames(&reading, interface);
    return reading;
}
