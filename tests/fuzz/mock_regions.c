/*
 * Takes the place of base/region.c. Regions are not rounded up to pages and have poisoned gaps
 * between them, so ASan sees an access that is one byte out.
 */
#include "base/region.h"
#include "proto/shape.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/poison.h"

#include <string.h>
#include <sys/mman.h>

#define ARENA_BYTES ((size_t)96 << 20)
#define GAP_BYTES 4096

static char *arena;
static size_t used, open_mappings;

size_t xpd_region_size(xpd_memory_t memory, size_t bytes)
{
    (void)memory;
    return bytes;
}

xpd_status_t xpd_region_create(xpd_memory_t memory, const xpd_gpu_t *gpu, size_t bytes,
                               const char *name, int *fd)
{
    (void)memory, (void)gpu, (void)bytes, (void)name;
    *fd = -1;
    return XPD_OK;
}

xpd_status_t xpd_region_check(xpd_memory_t memory, size_t bytes, const char *name, int fd)
{
    (void)memory, (void)bytes, (void)name, (void)fd;
    return XPD_OK;
}

xpd_status_t xpd_mapping_open(xpd_mapping_t *mapping, xpd_memory_t memory, const xpd_gpu_t *gpu,
                              size_t stride, uint32_t count)
{
    if (!arena) {
        arena = mmap(NULL, ARENA_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        REQUIRE(arena != MAP_FAILED);
        __asan_poison_memory_region(arena, ARENA_BYTES);
    }
    size_t spaced = xpd_round_up(stride, GAP_BYTES) + GAP_BYTES;
    if (spaced * count + GAP_BYTES > ARENA_BYTES - used)
        return xpd_fail(XPD_ERR_NO_MEMORY, "a fuzzer has no room for %zu bytes", stride);
    char *base = arena + GAP_BYTES + used;
    for (uint32_t i = 0; i < count; i++) {
        __asan_unpoison_memory_region(base + i * spaced, stride);
        memset(base + i * spaced, 0, stride);
    }
    *mapping = (xpd_mapping_t){memory, gpu, base, count > 1 ? spaced : stride, count, 0};
    used += spaced * count;
    open_mappings++;
    return XPD_OK;
}

xpd_status_t xpd_mapping_add(xpd_mapping_t *mapping, int fd, const xpd_gpu_t *gpu, bool writable)
{
    (void)fd, (void)gpu, (void)writable;
    mapping->mapped++;
    return XPD_OK;
}

xpd_status_t xpd_mapping_single(xpd_mapping_t *mapping, xpd_memory_t memory, const xpd_gpu_t *gpu,
                                size_t bytes, int fd)
{
    XPD_TRY(xpd_mapping_open(mapping, memory, gpu, bytes, 1));
    return xpd_mapping_add(mapping, fd, gpu, true);
}

xpd_status_t xpd_mapping_create(xpd_mapping_t *mapping, xpd_memory_t memory, const xpd_gpu_t *gpu,
                                size_t bytes, const char *name, int *fd)
{
    XPD_TRY(xpd_region_create(memory, gpu, bytes, name, fd));
    return xpd_mapping_single(mapping, memory, gpu, bytes, *fd);
}

void xpd_mapping_close(xpd_mapping_t *mapping)
{
    if (!mapping->base)
        return;
    __asan_poison_memory_region(mapping->base, xpd_round_up(mapping->stride * mapping->count, 8));
    *mapping = (xpd_mapping_t){0};
    if (--open_mappings == 0)
        used = 0;
}

xpd_status_t xpd_gpu_write(const xpd_gpu_t *gpu, void *to, const void *data, size_t bytes)
{
    (void)gpu, (void)to, (void)data, (void)bytes;
    return xpd_fail(XPD_ERR_UNSUPPORTED, "a fuzzer has no GPU");
}

xpd_status_t xpd_gpu_fill(const xpd_gpu_t *gpu, void *to, uint8_t byte, size_t bytes)
{
    return xpd_gpu_write(gpu, to, &byte, bytes);
}

xpd_status_t xpd_mapping_grant(const xpd_mapping_t *mapping, const xpd_gpu_t *gpu)
{
    (void)mapping, (void)gpu;
    return XPD_OK;
}
