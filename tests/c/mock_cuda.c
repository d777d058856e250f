/*
 * Stands in for the CUDA driver, with GPUs whose memory is memfds and that run no kernel. It obeys
 * CUDA_VISIBLE_DEVICES. MOCK_CUDA holds settings, split by spaces. A pair is two digits: a GPU, and
 * the one whose memory it maps.
 *
 *   gpus=1          up to 8. Each byte of GPU n's UUID is 0xa0 + n
 *   apart=01,10     pairs with no peer access
 *   stale=01        pairs whose mapping is only a copy, made as access is granted
 *   slow=01         pairs for which a large read takes a second
 *   lacks=113,124   attributes that the driver does not know
 *   version=13000   the driver's
 *   major=9         of the compute capability
 *   isolated=1      memory of a GPU that is not visible cannot be imported, as in a container
 *   exclusive=NAME  each GPU admits one process of those with that NAME
 *   starting=0      the seconds that making a context takes
 *   failed=FILE     while it exists, contexts have failed; or if from the start, there is no device
 *   revoked=FILE    while it exists, /dev/nvidiactl may not be opened
 */
#include "base/cuda_api.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

enum { INVALID = 1, UNAVAILABLE = 46, NO_DEVICE = 100, BAD_DEVICE = 101, UNCORRECTABLE = 214 };
enum { NOT_SUPPORTED = 801, MOST_GPUS = 8, MOST_MAPPINGS = 4096 };

typedef struct {
    char *at;
    size_t bytes;
    int owner;
    bool slow;
} mapping_t;

static int visible[MOST_GPUS], visible_count;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static mapping_t mappings[MOST_MAPPINGS];

/* Lasts until the thread's next call. */
static const char *setting(const char *name, const char *otherwise)
{
    static _Thread_local char value[256];
    char key[32], all[1024];
    const char *variable = getenv("MOCK_CUDA");
    snprintf(all, sizeof all, " %s", variable ? variable : "");
    int length = snprintf(key, sizeof key, " %s=", name);
    const char *at = strstr(all, key);
    if (!at)
        return otherwise;
    snprintf(value, sizeof value, "%.*s", (int)strcspn(at + length, " "), at + length);
    return value;
}

static int number(const char *name, const char *otherwise)
{
    return (int)strtol(setting(name, otherwise), NULL, 10);
}

static bool lists(const char *name, int wanted)
{
    for (char *at = (char *)setting(name, ""); *at; at += *at == ',')
        if (strtol(at, &at, 10) == wanted)
            return true;
    return false;
}

static bool exists(const char *name)
{
    return access(setting(name, ""), F_OK) == 0;
}

int open(const char *file, int oflag, ...)
{
    va_list values;
    va_start(values, oflag);
    int mode = oflag & O_CREAT ? va_arg(values, int) : 0;
    va_end(values);
    if (strcmp(file, "/dev/nvidiactl") != 0)
        return openat(AT_FDCWD, file, oflag, mode);
    errno = exists("revoked") ? EPERM : ENOENT;
    return -1;
}

int cuInit(unsigned flags)
{
    (void)flags;
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    int gpus = number("gpus", "1");
    visible_count = 0;
    for (const char *at = list ? list : "0,1,2,3,4,5,6,7"; *at; at += *at == ',') {
        int gpu = (*at == 'G' ? at[strlen("GPU-a")] : *at) - '0';
        if (gpu < gpus && visible_count < MOST_GPUS)
            visible[visible_count++] = gpu;
        at += strcspn(at, ",");
    }
    return exists("failed") || !visible_count ? NO_DEVICE : 0;
}

int cuDriverGetVersion(int *version)
{
    *version = number("version", "13000");
    return 0;
}

int cuGetErrorString(int result, const char **text)
{
    *text = result == NO_DEVICE ? "no device" : result == UNCORRECTABLE ? "bad memory" : "refused";
    return 0;
}

int cuDeviceGetCount(int *count)
{
    *count = visible_count;
    return 0;
}

int cuDeviceGetUuid_v2(xpd_uuid_t *uuid, int ordinal)
{
    memset(uuid, 0xa0 + visible[ordinal], sizeof *uuid);
    return 0;
}

int cuDeviceGetPCIBusId(char *text, int room, int ordinal)
{
    snprintf(text, (size_t)room, "FFFE:A%d:00.0", visible[ordinal]);
    return 0;
}

int cuDeviceGetAttribute(int *value, int attribute, int ordinal)
{
    (void)ordinal;
    if (lists("lacks", attribute))
        return INVALID;
    if (attribute == XPD_CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
        *value = 132;
    else if (attribute == XPD_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
        *value = number("major", "9");
    else if (attribute == XPD_CU_DEVICE_ATTRIBUTE_COMPUTE_MODE)
        *value = setting("exclusive", NULL) ? 3 : 0;
    else
        *value = attribute != XPD_CU_DEVICE_ATTRIBUTE_MPS_ENABLED;
    return 0;
}

int cuDeviceCanAccessPeer(int *can, int ordinal, int other)
{
    *can = !lists("apart", 10 * visible[ordinal] + visible[other]);
    return 0;
}

int cuDevicePrimaryCtxRetain(void **context, int ordinal)
{
    const char *name = setting("exclusive", NULL);
    if (name) { /* An abstract address is held until its process ends. */
        struct sockaddr_un address = {.sun_family = AF_UNIX};
        snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%.80s-%d", name,
                 visible[ordinal]);
        int fd = socket(AF_UNIX, SOCK_DGRAM, 0);
        if (fd < 0 || bind(fd, (struct sockaddr *)&address, sizeof address) != 0)
            return UNAVAILABLE;
    }
    sleep((unsigned)number("starting", "0"));
    *context = &visible[ordinal];
    return 0;
}

/* An allocation is its descriptor, and its GPU is in the memfd's name. */
static int owner_of(int fd)
{
    char path[32], name[64] = "";
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    return readlink(path, name, sizeof name - 1) > 0 ? name[strlen("/memfd:gpu-")] - '0' : -1;
}

int cuMemCreate(uint64_t *allocation, size_t bytes, const xpd_cu_allocation_t *kind, uint64_t flags)
{
    (void)flags;
    char name[16];
    snprintf(name, sizeof name, "gpu-%d", visible[kind->location_id]);
    int fd = memfd_create(name, MFD_CLOEXEC);
    *allocation = (uint64_t)fd;
    return ftruncate(fd, (off_t)bytes) == 0 ? 0 : XPD_CUDA_ERROR_OUT_OF_MEMORY;
}

int cuMemRelease(uint64_t allocation)
{
    return close((int)allocation);
}

int cuMemExportToShareableHandle(void *fd, uint64_t allocation, int type, uint64_t flags)
{
    (void)type, (void)flags;
    *(int *)fd = dup((int)allocation);
    return 0;
}

int cuMemImportFromShareableHandle(uint64_t *allocation, void *handle, int type)
{
    (void)type;
    int fd = (int)(intptr_t)handle;
    bool reachable = !setting("isolated", NULL);
    for (int i = 0; i < visible_count; i++)
        reachable |= visible[i] == owner_of(fd);
    if (!reachable)
        return BAD_DEVICE;
    *allocation = (uint64_t)dup(fd);
    return 0;
}

int cuMemAddressReserve(uint64_t *address, size_t bytes, size_t align, uint64_t at, uint64_t flags)
{
    (void)align, (void)at, (void)flags;
    *address = (uint64_t)mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return 0;
}

int cuMemAddressFree(uint64_t address, size_t bytes)
{
    return munmap((void *)address, bytes);
}

/* Or with NULL a free place. The caller holds the lock. */
static mapping_t *find(const char *at)
{
    for (mapping_t *each = mappings; each < mappings + MOST_MAPPINGS; each++)
        if (at ? at >= each->at && at < each->at + each->bytes : !each->at)
            return each;
    return NULL;
}

int cuMemMap(uint64_t address, size_t bytes, size_t offset, uint64_t allocation, uint64_t flags)
{
    (void)offset, (void)flags;
    char *at = mmap((void *)address, bytes, PROT_NONE, MAP_SHARED | MAP_FIXED, (int)allocation, 0);
    pthread_mutex_lock(&lock);
    mapping_t *place = at == MAP_FAILED ? NULL : find(NULL);
    if (place)
        *place = (mapping_t){at, bytes, owner_of((int)allocation), false};
    pthread_mutex_unlock(&lock);
    return place ? 0 : INVALID;
}

int cuMemUnmap(uint64_t address, size_t bytes)
{
    (void)bytes;
    pthread_mutex_lock(&lock);
    mapping_t *mapping = find((char *)address);
    if (mapping)
        *mapping = (mapping_t){0};
    pthread_mutex_unlock(&lock);
    return mapping ? 0 : INVALID;
}

static int grant(mapping_t *mapping, int gpu, int flags)
{
    int pair = 10 * gpu + mapping->owner, both = PROT_READ | PROT_WRITE;
    if (lists("apart", pair))
        return BAD_DEVICE;
    mapping->slow = lists("slow", pair);
    mprotect(mapping->at, mapping->bytes,
             flags == XPD_CU_MEM_ACCESS_FLAGS_PROT_READ ? PROT_READ : both);
    if (lists("stale", pair)) {
        void *copy = mmap(NULL, mapping->bytes, both, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        syscall(SYS_mremap, memcpy(copy, mapping->at, mapping->bytes), mapping->bytes,
                mapping->bytes, MREMAP_MAYMOVE | MREMAP_FIXED, mapping->at);
    }
    return 0;
}

int cuMemSetAccess(uint64_t address, size_t bytes, const xpd_cu_access_t *access, size_t count)
{
    (void)count;
    int result = 0;
    pthread_mutex_lock(&lock);
    for (char *at = (char *)address; !result && at < (char *)address + bytes;) {
        mapping_t *mapping = find(at);
        result = mapping ? grant(mapping, visible[access->location_id], access->flags) : INVALID;
        at += mapping ? mapping->bytes : 0;
    }
    pthread_mutex_unlock(&lock);
    return result;
}

/* As the driver does, it refuses to pin for writing what cannot be written. */
int cuMemHostRegister_v2(void *at, size_t bytes, unsigned flags)
{
    (void)bytes;
    if (flags & XPD_CU_MEMHOSTREGISTER_READ_ONLY)
        return lists("lacks", XPD_CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED)
                   ? NOT_SUPPORTED
                   : 0;
    return madvise(at, 1, MADV_POPULATE_WRITE) == 0 ? 0 : INVALID;
}

int cuMemHostGetDevicePointer_v2(uint64_t *address, void *at, unsigned flags)
{
    (void)flags;
    *address = (uint64_t)at;
    return 0;
}

/* These three give way to those of tests/emulator/. */
__attribute__((weak)) int cuMemcpyAsync(uint64_t to, uint64_t from, size_t bytes, void *stream)
{
    (void)stream;
    pthread_mutex_lock(&lock);
    const mapping_t *source = find((char *)from);
    bool slow = source && source->slow && bytes > (16 << 20);
    pthread_mutex_unlock(&lock);
    if (slow)
        nanosleep(&(struct timespec){.tv_sec = 1}, NULL);
    memcpy((void *)to, (void *)from, bytes);
    return 0;
}

__attribute__((weak)) int cuMemsetD8Async(uint64_t to, unsigned char byte, size_t bytes,
                                          void *stream)
{
    (void)stream;
    memset((void *)to, byte, bytes);
    return 0;
}

__attribute__((weak)) int cuStreamQuery(void *stream)
{
    (void)stream;
    return exists("failed") ? UNCORRECTABLE : 0;
}

int cuMemcpyPeerAsync(uint64_t to, void *to_context, uint64_t from, void *from_context,
                      size_t bytes, void *stream)
{
    return to_context == from_context ? INVALID : cuMemcpyAsync(to, from, bytes, stream);
}

int cuFuncGetAttribute(int *value, int attribute, void *function)
{
    (void)attribute, (void)function;
    *value = 90;
    return 0;
}
