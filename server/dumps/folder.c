#include "server/dumps/dumps.h"

#include "base/wait.h"
#include "rpc/wire.h"
#include "server/peers/peer.h"
#include "server/settings.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define MOST_FILES 32
#define MOST_BYTES (256 << 20)
#define NAME_BYTES 128
#define GROUP_BYTES 40
#define UNFINISHED ".part"
/* Nothing else is ever removed. */
#define OURS "expertd-????????T??????.???Z-*.records"

/* Clients may be able to write beside the socket, so a folder there must be this user's alone. */
static xpd_status_t open_folder(char path[PATH_MAX], int *folder)
{
    const char *given = xpd_settings.records_dir;
    snprintf(path, PATH_MAX - NAME_BYTES - 1, given ? "%s" : "%s.records",
             given ? given : xpd_settings.socket);
    if (mkdir(path, 0700) != 0 && errno != EEXIST)
        return xpd_fail(XPD_ERR_SYSTEM, "cannot make %s: %m", path);
    *folder = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC | (given ? 0 : O_NOFOLLOW));
    if (*folder < 0 && (given || (errno != ENOTDIR && errno != ELOOP)))
        return xpd_fail(XPD_ERR_SYSTEM, "cannot open %s: %m", path);
    struct stat about;
    if (given || (*folder >= 0 && fstat(*folder, &about) == 0 && about.st_uid == geteuid() &&
                  !(about.st_mode & 077)))
        return XPD_OK;
    if (*folder >= 0)
        close(*folder);
    return xpd_fail(XPD_ERR_INVALID,
                    "%s is not a private folder of the daemon's user; remove it, or give "
                    "--records-dir",
                    path);
}

/* Names sort by age, and differ even between daemons that share a folder. */
static void make_name(const char *kind, const char *group, int64_t unix_ns, char name[NAME_BYTES])
{
    static const char plain[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_";
    char stamp[20], tame[GROUP_BYTES + 1];
    struct tm utc;
    strftime(stamp, sizeof stamp, "%Y%m%dT%H%M%S", gmtime_r(&(time_t){unix_ns / XPD_SECOND}, &utc));
    snprintf(tame, sizeof tame, "%.*s", GROUP_BYTES, group);
    for (char *c = tame; *(c += strspn(c, plain));)
        *c = '_';
    snprintf(name, NAME_BYTES, "expertd-%s.%03dZ-%s-%s-%08x.records", stamp,
             (int)(unix_ns % XPD_SECOND / XPD_MS), kind, tame, (unsigned)xpd_random_id());
}

typedef struct {
    ProtobufCBuffer base;
    FILE *file;
} sink_t;

static void append(ProtobufCBuffer *sink, size_t bytes, const uint8_t *data)
{
    fwrite(data, 1, bytes, ((sink_t *)sink)->file);
}

/* Closes `fd`. Returns 0 or an errno. */
static int fill(int fd, const Expertd__V1__Report *report)
{
    sink_t sink = {{append}, fdopen(fd, "w")};
    if (!sink.file) {
        close(fd);
        return ENOMEM;
    }
    fputs(XPD_DUMP_HEADER, sink.file);
    protobuf_c_message_pack_to_buffer(&report->base, &sink.base);
    int error = fflush(sink.file) != 0 || ferror(sink.file) || fsync(fd) != 0 ? errno : 0;
    return fclose(sink.file) != 0 && !error ? errno : error;
}

/* Returns 0 or an errno. */
static int write_file(int folder, const char *name, const Expertd__V1__Report *report)
{
    char unfinished[NAME_BYTES + sizeof UNFINISHED];
    snprintf(unfinished, sizeof unfinished, "%s" UNFINISHED, name);
    int fd = openat(folder, unfinished, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (fd < 0)
        return errno;
    int error = fill(fd, report);
    if (!error && renameat(folder, unfinished, folder, name) != 0)
        error = errno;
    if (error)
        unlinkat(folder, unfinished, 0);
    return error;
}

/* A daemon that was killed may have left an unfinished one. */
static int is_ours(const struct dirent *entry)
{
    return fnmatch(OURS, entry->d_name, 0) == 0 || fnmatch(OURS UNFINISHED, entry->d_name, 0) == 0;
}

static void prune(int folder, const char *newest)
{
    struct dirent **entries;
    int count = scandirat(folder, ".", &entries, is_ours, alphasort);
    struct stat about;
    int64_t files = 1, bytes = fstatat(folder, newest, &about, 0) == 0 ? about.st_size : 0;
    for (int i = count - 1; i >= 0; free(entries[i--])) {
        const char *name = entries[i]->d_name;
        if (strcmp(name, newest) == 0 || fstatat(folder, name, &about, AT_SYMLINK_NOFOLLOW) != 0)
            continue;
        bytes += about.st_size;
        if (++files > MOST_FILES || bytes > MOST_BYTES)
            unlinkat(folder, name, 0);
    }
    if (count >= 0)
        free((void *)entries);
}

xpd_status_t xpd_folder_write(const char *kind, const char *group,
                              const Expertd__V1__Report *report, char path[PATH_MAX])
{
    int folder;
    XPD_TRY(open_folder(path, &folder));
    char name[NAME_BYTES];
    make_name(kind, group, report->nodes[0]->unix_ns, name);
    int error = write_file(folder, name, report);
    if (!error)
        prune(folder, name);
    close(folder);
    if (error)
        return xpd_fail(XPD_ERR_SYSTEM, "cannot write in %s: %s", path, strerror(error));
    snprintf(path + strlen(path), NAME_BYTES + 1, "/%s", name);
    return XPD_OK;
}
