#include "client/ctl/bench/site.h"

#include "base/wait.h"

#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define MPS_CONTROL "nvidia-cuda-mps-control"
#define FOLDER_NAME "/expertd-XXXXXX"

static xpd_status_t make_folder(xpd_site_t *site)
{
    const char *parent = getenv("TMPDIR");
    if (!parent || !*parent || strlen(parent) + sizeof FOLDER_NAME > sizeof site->folder)
        parent = "/tmp";
    snprintf(site->folder, sizeof site->folder, "%s" FOLDER_NAME, parent);
    if (mkdtemp(site->folder))
        return XPD_OK;
    site->folder[0] = '\0';
    return xpd_fail(XPD_ERR_SYSTEM, "cannot make a folder in %s: %m", parent);
}

static int remove_entry(const char *path, const struct stat *about, int kind, struct FTW *place)
{
    (void)about, (void)kind, (void)place;
    remove(path);
    return 0;
}

static xpd_status_t control_mps(const xpd_site_t *site, const char *flag, const char *input)
{
    pid_t pid;
    XPD_TRY(xpd_child_run((const char *[]){MPS_CONTROL, flag, NULL}, input, site->daemons[0].log,
                          &pid));
    return xpd_child_status(MPS_CONTROL, xpd_child_reap(pid));
}

static xpd_status_t export_folder(const xpd_site_t *site, const char *variable, const char *name)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", site->folder, name);
    if (mkdir(path, 0700) != 0 || setenv(variable, path, 1) != 0)
        return xpd_fail(XPD_ERR_SYSTEM, "cannot make %s: %m", path);
    return XPD_OK;
}

static xpd_status_t start_mps(xpd_site_t *site)
{
    XPD_TRY(export_folder(site, "CUDA_MPS_PIPE_DIRECTORY", "mps"));
    XPD_TRY(export_folder(site, "CUDA_MPS_LOG_DIRECTORY", "mps-log"));
    XPD_TRY(control_mps(site, "-d", ""));
    site->mps = true;
    return XPD_OK;
}

static xpd_status_t start_daemons(xpd_site_t *site)
{
    char peers[XPD_MAX_NODES * XPD_LOOPBACK_TEXT];
    for (int i = 0, length = 0; i < site->opened; i++)
        length += snprintf(peers + length, sizeof peers - length, "%s%s", i ? "," : "",
                           site->daemons[i].address);
    for (int i = 0; i < site->opened; i++)
        XPD_TRY(xpd_bench_daemon_start(&site->daemons[i], site->opened > 1 ? peers : NULL));
    for (int i = 0; i < site->opened; i++)
        XPD_TRY(xpd_bench_daemon_await(&site->daemons[i]));
    return XPD_OK;
}

void xpd_site_name(xpd_site_t *site, const char *command)
{
    snprintf(site->nodes.name, sizeof site->nodes.name, "%s-%d-%llx", command, (int)getpid(),
             (unsigned long long)xpd_now_ns());
}

xpd_status_t xpd_site_open(xpd_site_t *site, int count, const char *socket, int node, bool mps)
{
    *site = (xpd_site_t){.nodes = {.count = count, .end = count}};
    xpd_nodes_t *nodes = &site->nodes;
    xpd_site_name(site, "bench");
    xpd_stop_catch();
    if (socket) {
        nodes->first = node;
        nodes->end = node + 1;
        nodes->sockets[node] = socket;
        return XPD_OK;
    }
    XPD_TRY(make_folder(site));
    for (int i = 0; i < count; i++) {
        site->opened++;
        XPD_TRY(xpd_bench_daemon_open(&site->daemons[i], site->folder, i));
        nodes->sockets[i] = site->daemons[i].socket;
    }
    if (mps)
        XPD_TRY(start_mps(site));
    return start_daemons(site);
}

/* Returns whether `status` is an error. */
static bool complain(const char *command, xpd_status_t status)
{
    if (status != XPD_OK && !xpd_stop_signal())
        fprintf(stderr, "expertctl %s: %s\n", command, xpd_last_error());
    return status != XPD_OK;
}

int xpd_site_close(xpd_site_t *site, const char *command, xpd_status_t status)
{
    bool failed = complain(command, status);
    for (int i = 0; i < site->opened; i++)
        failed |= complain(command, xpd_bench_daemon_stop(&site->daemons[i]));
    if (site->mps)
        failed |= complain(command, control_mps(site, NULL, "quit\n"));
    if (site->folder[0])
        nftw(site->folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    for (int i = 0; i < site->opened; i++) {
        if (failed && !xpd_stop_signal())
            xpd_bench_daemon_show_log(&site->daemons[i]);
        xpd_bench_daemon_close(&site->daemons[i]);
    }
    xpd_stop_obey();
    return failed;
}
