#include "client/ctl/bench/site.h"

#include "base/wait.h"
#include "client/ctl/bench/child.h"

#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define MPS_CONTROL "nvidia-cuda-mps-control"
#define FOLDER_NAME "/expertd-XXXXXX"
#define START_SECONDS 60
#define LOG_TAIL_BYTES 8192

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

static const char *log_tail(const xpd_site_t *site, char text[LOG_TAIL_BYTES])
{
    off_t from = lseek(site->log, 0, SEEK_END) - (LOG_TAIL_BYTES - 1);
    ssize_t length = pread(site->log, text, LOG_TAIL_BYTES - 1, from > 0 ? from : 0);
    text[length > 0 ? length : 0] = '\0';
    return text;
}

static xpd_status_t control_mps(const xpd_site_t *site, const char *flag, const char *input)
{
    pid_t pid;
    XPD_TRY(xpd_child_run((const char *[]){MPS_CONTROL, flag, NULL}, input, site->log, &pid));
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

/* The one beside this program, or else the one on PATH. */
static const char *daemon_program(char path[PATH_MAX])
{
    static const char name[] = "expertd";
    ssize_t length = readlink("/proc/self/exe", path, PATH_MAX - sizeof name);
    char *slash = length > 0 ? memrchr(path, '/', (size_t)length) : NULL;
    if (!slash)
        return name;
    memcpy(slash + 1, name, sizeof name);
    return access(path, X_OK) == 0 ? path : name;
}

static xpd_status_t await_daemon(xpd_site_t *site)
{
    int64_t deadline = xpd_now_ns() + START_SECONDS * XPD_SECOND;
    char text[LOG_TAIL_BYTES];
    while (!strstr(log_tail(site, text), "ready: socket ")) {
        int ended;
        if (waitpid(site->daemon, &ended, WNOHANG) > 0) {
            site->daemon = 0;
            XPD_TRY(xpd_child_status("expertd", ended));
            return xpd_fail(XPD_ERR_NO_DAEMON, "expertd ended before it was ready");
        }
        if (xpd_stop_signal())
            return xpd_fail(XPD_ERR_INTERRUPTED, "interrupted");
        if (xpd_now_ns() > deadline)
            return xpd_fail(XPD_ERR_TIMEOUT, "expertd was not ready after %d s", START_SECONDS);
        xpd_sleep_ns(2 * XPD_MS);
    }
    return XPD_OK;
}

static xpd_status_t start_daemon(xpd_site_t *site)
{
    char path[PATH_MAX];
    snprintf(site->private_socket, sizeof site->private_socket, "%s/socket", site->folder);
    site->socket = site->private_socket;
    const char *argv[] = {daemon_program(path), "--socket",    site->socket,
                          "--listen",           "127.0.0.1:0", NULL};
    XPD_TRY(xpd_child_run(argv, "", site->log, &site->daemon));
    return await_daemon(site);
}

xpd_status_t xpd_site_open(xpd_site_t *site, const char *socket, bool mps)
{
    *site = (xpd_site_t){.socket = socket, .log = -1};
    xpd_stop_catch();
    if (socket)
        return XPD_OK;
    site->log = memfd_create("expertd-log", MFD_CLOEXEC);
    if (site->log < 0 || fcntl(site->log, F_SETFL, O_APPEND) != 0)
        return xpd_fail(XPD_ERR_SYSTEM, "cannot make the daemon's log: %m");
    XPD_TRY(make_folder(site));
    if (mps)
        XPD_TRY(start_mps(site));
    return start_daemon(site);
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
    if (site->daemon > 0) {
        kill(site->daemon, SIGTERM);
        failed |= complain(command, xpd_child_status("expertd", xpd_child_reap(site->daemon)));
    }
    if (site->mps)
        failed |= complain(command, control_mps(site, NULL, "quit\n"));
    if (site->folder[0])
        nftw(site->folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    if (site->log >= 0) {
        char text[LOG_TAIL_BYTES];
        if (failed && !xpd_stop_signal() && *log_tail(site, text))
            fprintf(stderr, "The end of the private daemon's log:\n%s", text);
        close(site->log);
    }
    xpd_stop_obey();
    return failed;
}
