#include "base/region.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#define GPU_GRANULE ((size_t)2 << 20)

size_t xpd_region_size(xpd_memory_t memory, size_t bytes)
{
    size_t granule = memory == XPD_MEMORY_GPU ? GPU_GRANULE : (size_t)sysconf(_SC_PAGESIZE);
    return bytes ? (bytes + granule - 1) / granule * granule : granule;
}

/* In this mode, a page that the kernel cannot account for raises SIGBUS at first touch. */
static bool overcommit_is_strict(void)
{
    char mode = '0';
    int fd = open("/proc/sys/vm/overcommit_memory", O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    bool strict = read(fd, &mode, 1) == 1 && mode == '2';
    close(fd);
    return strict;
}

static xpd_status_t create_host(size_t bytes, const char *name, int *fd)
{
    struct sysinfo machine;
    if (sysinfo(&machine) == 0 && bytes / machine.mem_unit > machine.totalram)
        return xpd_fail(XPD_ERR_NO_MEMORY, "the machine has only %zu",
                        (size_t)machine.totalram * machine.mem_unit);
    int file = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (file < 0)
        return xpd_fail(XPD_ERR_SYSTEM, "memfd_create: %m");
    /* Sealed, or a client could shrink it under the daemon. */
    if (ftruncate(file, (off_t)bytes) != 0 ||
        (overcommit_is_strict() && fallocate(file, 0, 0, (off_t)bytes) != 0) ||
        fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
        xpd_set_error("%m");
        close(file);
        return XPD_ERR_NO_MEMORY;
    }
    *fd = file;
    return XPD_OK;
}

static xpd_status_t create_gpu(const xpd_gpu_t *gpu, size_t bytes, int *fd)
{
    const xpd_cu_allocation_t kind = {
        .type = XPD_CU_MEM_ALLOCATION_TYPE_PINNED,
        .handle_types = XPD_CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
        .location_type = XPD_CU_MEM_LOCATION_TYPE_DEVICE,
        .location_id = gpu->ordinal,
        .gpu_direct = gpu->direct,
    };
    uint64_t allocation;
    int entered = xpd_gpu_enter(gpu);
    xpd_status_t status = XPD_CUDA(MemCreate, &allocation, bytes, &kind, 0);
    if (status == XPD_OK) {
        status = XPD_CUDA(MemExportToShareableHandle, fd, allocation, kind.handle_types, 0);
        xpd_cuda.MemRelease(allocation); /* The descriptor keeps it alive. */
    }
    xpd_gpu_exit(gpu, entered);
    return status;
}

xpd_status_t xpd_region_create(xpd_memory_t memory, const xpd_gpu_t *gpu, size_t bytes,
                               const char *name, int *fd)
{
    bool on_gpu = memory == XPD_MEMORY_GPU;
    xpd_status_t status = on_gpu ? create_gpu(gpu, bytes, fd) : create_host(bytes, name, fd);
    if (status != XPD_OK)
        return xpd_fail(status, "cannot allocate %zu bytes of %s memory for a %s: %s", bytes,
                        on_gpu ? "GPU" : "host", name, xpd_last_error());
    return XPD_OK;
}

xpd_status_t xpd_region_check(xpd_memory_t memory, size_t bytes, const char *name, int fd)
{
    if (memory == XPD_MEMORY_GPU) /* The driver checks it as it is mapped. */
        return XPD_OK;
    struct stat file;
    struct statfs system;
    int seals = fcntl(fd, F_GET_SEALS);
    if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstatfs(fd, &system) != 0 ||
        system.f_type != TMPFS_MAGIC || fstat(fd, &file) != 0)
        return xpd_fail(XPD_ERR_INVALID, "a %s is missing, or is not a sealed memfd", name);
    if ((size_t)file.st_size != bytes)
        return xpd_fail(XPD_ERR_INVALID, "a %s has %zu bytes, not %zu", name, (size_t)file.st_size,
                        bytes);
    return XPD_OK;
}

xpd_status_t xpd_mapping_open(xpd_mapping_t *mapping, xpd_memory_t memory, const xpd_gpu_t *gpu,
                              size_t stride, uint32_t count)
{
    size_t bytes = stride * count;
    char *base;
    if (memory == XPD_MEMORY_GPU) {
        uint64_t address = 0;
        int entered = xpd_gpu_enter(gpu);
        xpd_status_t status = XPD_CUDA(MemAddressReserve, &address, bytes, GPU_GRANULE, 0, 0);
        xpd_gpu_exit(gpu, entered);
        if (status != XPD_OK)
            return xpd_fail(status, "cannot reserve %zu bytes of addresses: %s", bytes,
                            xpd_last_error());
        base = (char *)address;
    } else {
        base = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (base == MAP_FAILED)
            return xpd_fail(XPD_ERR_NO_MEMORY, "cannot reserve %zu bytes of addresses: %m", bytes);
    }
    *mapping = (xpd_mapping_t){memory, gpu, base, stride, count, 0};
    return XPD_OK;
}

static xpd_status_t set_access(const char *at, size_t bytes, const xpd_gpu_t *gpu, bool writable)
{
    const xpd_cu_access_t access = {XPD_CU_MEM_LOCATION_TYPE_DEVICE, gpu->ordinal,
                                    writable ? XPD_CU_MEM_ACCESS_FLAGS_PROT_READWRITE
                                             : XPD_CU_MEM_ACCESS_FLAGS_PROT_READ};
    return XPD_CUDA(MemSetAccess, (uint64_t)at, bytes, &access, 1);
}

static xpd_status_t map_gpu(char *at, size_t bytes, int fd, const xpd_gpu_t *gpu, bool writable)
{
    uint64_t allocation;
    XPD_TRY(XPD_CUDA(MemImportFromShareableHandle, &allocation, (void *)(intptr_t)fd,
                     XPD_CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
    xpd_status_t status = XPD_CUDA(MemMap, (uint64_t)at, bytes, 0, allocation, 0);
    xpd_cuda.MemRelease(allocation); /* The mapping keeps it alive. */
    if (status != XPD_OK)
        return status;
    status = set_access(at, bytes, gpu, writable);
    if (status != XPD_OK)
        xpd_cuda.MemUnmap((uint64_t)at, bytes);
    return status;
}

static xpd_status_t pin(char *at, size_t bytes, bool writable)
{
    unsigned flags = XPD_CU_MEMHOSTREGISTER_PORTABLE | XPD_CU_MEMHOSTREGISTER_DEVICEMAP |
                     (writable ? 0 : XPD_CU_MEMHOSTREGISTER_READ_ONLY);
    XPD_TRY(XPD_CUDA(MemHostRegister, at, bytes, flags));
    uint64_t address = 0;
    if (xpd_cuda.MemHostGetDevicePointer(&address, at, 0) == 0 && address == (uint64_t)at)
        return XPD_OK;
    xpd_cuda.MemHostUnregister(at);
    return xpd_fail(XPD_ERR_UNSUPPORTED, "this GPU cannot use host addresses for pinned memory");
}

static xpd_status_t map_host(char *at, size_t bytes, int fd, bool pinned, bool writable)
{
    int access = PROT_READ | (writable ? PROT_WRITE : 0);
    if (mmap(at, bytes, access, MAP_SHARED | MAP_FIXED, fd, 0) == MAP_FAILED)
        return xpd_fail(errno == ENOMEM ? XPD_ERR_NO_MEMORY : XPD_ERR_SYSTEM, "mmap: %m");
    madvise(at, bytes, MADV_HUGEPAGE); /* Only a hint: many kernels have it off for memfds. */
    return pinned ? pin(at, bytes, writable) : XPD_OK;
}

xpd_status_t xpd_mapping_add(xpd_mapping_t *mapping, int fd, const xpd_gpu_t *gpu, bool writable)
{
    size_t bytes = mapping->stride;
    char *at = mapping->base + mapping->mapped * bytes;
    /* A mapping that cannot be written guards only against bugs. */
    writable |= mapping->memory == XPD_MEMORY_PINNED && !gpu->pins_read_only;
    int entered = xpd_gpu_enter(gpu);
    xpd_status_t status =
        mapping->memory == XPD_MEMORY_GPU
            ? map_gpu(at, bytes, fd, gpu, writable)
            : map_host(at, bytes, fd, mapping->memory == XPD_MEMORY_PINNED, writable);
    xpd_gpu_exit(gpu, entered);
    if (status != XPD_OK)
        return xpd_fail(status, "cannot map %zu bytes: %s", bytes, xpd_last_error());
    mapping->mapped++;
    return XPD_OK;
}

xpd_status_t xpd_mapping_single(xpd_mapping_t *mapping, xpd_memory_t memory, const xpd_gpu_t *gpu,
                                size_t bytes, int fd)
{
    XPD_TRY(xpd_mapping_open(mapping, memory, gpu, bytes, 1));
    xpd_status_t status = xpd_mapping_add(mapping, fd, gpu, true);
    if (status != XPD_OK)
        xpd_mapping_close(mapping);
    return status;
}

xpd_status_t xpd_mapping_create(xpd_mapping_t *mapping, xpd_memory_t memory, const xpd_gpu_t *gpu,
                                size_t bytes, const char *name, int *fd)
{
    XPD_TRY(xpd_region_create(memory, gpu, bytes, name, fd));
    XPD_TRY(xpd_mapping_single(mapping, memory, gpu, bytes, *fd));
    if (memory != XPD_MEMORY_GPU)
        return XPD_OK;
    xpd_status_t status = xpd_gpu_fill(gpu, mapping->base, 0, bytes); /* It may hold old tokens. */
    if (status != XPD_OK)
        xpd_mapping_close(mapping);
    return status;
}

xpd_status_t xpd_mapping_move(xpd_mapping_t *mapping, xpd_mapping_t *replaced)
{
    bool pinned = mapping->memory == XPD_MEMORY_PINNED;
    int entered = xpd_gpu_enter(mapping->gpu);
    if (pinned) { /* The GPU would go on using the pages that it knows. */
        xpd_cuda.MemHostUnregister(mapping->base);
        xpd_cuda.MemHostUnregister(replaced->base);
    }
    xpd_status_t status = XPD_OK;
    /* UCX 1.13 hooks mremap() in any process that loads it, and loses the last argument. */
    if (syscall(SYS_mremap, mapping->base, mapping->stride, replaced->stride,
                MREMAP_MAYMOVE | MREMAP_FIXED, replaced->base) == -1)
        status = xpd_fail(XPD_ERR_SYSTEM, "mremap: %m");
    else if (pinned)
        status = pin(replaced->base, replaced->stride, true);
    xpd_gpu_exit(mapping->gpu, entered);
    XPD_TRY(status);
    *mapping = *replaced;
    *replaced = (xpd_mapping_t){0};
    return XPD_OK;
}

xpd_status_t xpd_mapping_replace(xpd_mapping_t *mapping, int fd)
{
    xpd_mapping_t next = {0};
    xpd_status_t status =
        xpd_mapping_single(&next, mapping->memory, mapping->gpu, mapping->stride, fd);
    if (status == XPD_OK && mapping->memory != XPD_MEMORY_GPU) {
        memcpy(next.base, mapping->base, mapping->stride);
        status = xpd_mapping_move(&next, mapping);
        if (status == XPD_OK) {
            *mapping = next;
            return XPD_OK;
        }
    }
    if (status == XPD_OK)
        status = xpd_gpu_write(mapping->gpu, next.base, mapping->base, mapping->stride);
    xpd_mapping_close(&next);
    XPD_TRY(status);
    int entered = xpd_gpu_enter(mapping->gpu);
    xpd_cuda.MemUnmap((uint64_t)mapping->base, mapping->stride);
    xpd_gpu_exit(mapping->gpu, entered);
    mapping->mapped = 0;
    return xpd_mapping_add(mapping, fd, mapping->gpu, true);
}

static xpd_status_t write_or_fill(const xpd_gpu_t *gpu, void *to, const void *data, uint8_t byte,
                                  size_t bytes)
{
    void *stream;
    int entered = xpd_gpu_enter(gpu);
    xpd_status_t status = XPD_CUDA(StreamCreate, &stream, XPD_CU_STREAM_NON_BLOCKING);
    if (status == XPD_OK) {
        status = data ? XPD_CUDA(MemcpyAsync, (uint64_t)to, (uint64_t)data, bytes, stream)
                      : XPD_CUDA(MemsetD8Async, (uint64_t)to, byte, bytes, stream);
        if (status == XPD_OK)
            status = XPD_CUDA(StreamSynchronize, stream);
        xpd_cuda.StreamDestroy(stream);
    }
    xpd_gpu_exit(gpu, entered);
    return status;
}

xpd_status_t xpd_gpu_write(const xpd_gpu_t *gpu, void *to, const void *data, size_t bytes)
{
    return write_or_fill(gpu, to, data, 0, bytes);
}

xpd_status_t xpd_gpu_fill(const xpd_gpu_t *gpu, void *to, uint8_t byte, size_t bytes)
{
    return write_or_fill(gpu, to, NULL, byte, bytes);
}

xpd_status_t xpd_mapping_grant(const xpd_mapping_t *mapping, const xpd_gpu_t *gpu)
{
    if (mapping->memory != XPD_MEMORY_GPU)
        return XPD_OK; /* Pinned memory is registered for every GPU. */
    int entered = xpd_gpu_enter(gpu);
    xpd_status_t status = set_access(mapping->base, mapping->mapped * mapping->stride, gpu, true);
    xpd_gpu_exit(gpu, entered);
    return status;
}

void xpd_mapping_close(xpd_mapping_t *mapping)
{
    if (!mapping->base)
        return;
    int entered = xpd_gpu_enter(mapping->gpu);
    for (uint32_t i = 0; i < mapping->mapped; i++) {
        char *at = mapping->base + i * mapping->stride;
        if (mapping->memory == XPD_MEMORY_GPU)
            xpd_cuda.MemUnmap((uint64_t)at, mapping->stride);
        else if (mapping->memory == XPD_MEMORY_PINNED)
            xpd_cuda.MemHostUnregister(at);
    }
    if (mapping->memory == XPD_MEMORY_GPU)
        xpd_cuda.MemAddressFree((uint64_t)mapping->base, mapping->stride * mapping->count);
    else
        munmap(mapping->base, mapping->stride * mapping->count);
    xpd_gpu_exit(mapping->gpu, entered);
    *mapping = (xpd_mapping_t){0};
}

void xpd_mapping_disown(xpd_mapping_t *mapping)
{
    if (mapping->base && mapping->memory != XPD_MEMORY_GPU)
        munmap(mapping->base, mapping->stride * mapping->count);
    *mapping = (xpd_mapping_t){0};
}
