#include "server/nics/nics.h"

#include <inttypes.h>
#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The kernel's PROC_USER_INIT_INO. */
#define INITIAL_USER_NAMESPACE 0xeffffffdU

static bool privileged(void)
{
    /* Root in a rootless container has the capability too, but the kernel ignores it there. */
    struct stat users;
    if (stat("/proc/self/ns/user", &users) == 0 && users.st_ino != INITIAL_USER_NAMESPACE)
        return false;
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = {0};
    return syscall(SYS_capget, &header, sets) == 0 &&
           (sets[CAP_TO_INDEX(CAP_IPC_LOCK)].effective & CAP_TO_MASK(CAP_IPC_LOCK));
}

uint64_t xpd_locked_memory_limit(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_MEMLOCK, &limit) != 0)
        return UINT64_MAX;
    const struct rlimit raised = {limit.rlim_max, limit.rlim_max};
    if (setrlimit(RLIMIT_MEMLOCK, &raised) == 0)
        limit = raised;
    return limit.rlim_cur == RLIM_INFINITY || privileged() ? UINT64_MAX : limit.rlim_cur;
}

xpd_status_t xpd_locked_memory_check(uint64_t limit, uint32_t ports)
{
    uint64_t needed = ports * XPD_LOCKED_BYTES_PER_PORT;
    if (limit >= needed)
        return XPD_OK;
    return xpd_fail(XPD_ERR_NO_MEMORY,
                    "the locked-memory limit is %" PRIu64 " bytes, but RDMA on %u port%s needs "
                    "%" PRIu64 " bytes to start, and more for each group. Lift it (ulimit -l "
                    "unlimited, systemd's LimitMEMLOCK=infinity or the IPC_LOCK capability), or "
                    "name only a TCP interface in --net-devices",
                    limit, ports, ports == 1 ? "" : "s", needed);
}
