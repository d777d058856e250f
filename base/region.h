/* Regions: memory that travels as a descriptor, and rows of them mapped side by side. */
#ifndef XPD_BASE_REGION_H
#define XPD_BASE_REGION_H

#include "base/gpu.h"

/* These values cross the socket. */
typedef enum {
    XPD_MEMORY_HOST = 0,
    XPD_MEMORY_PINNED = 1, /* Host memory that kernels reach at the same address. */
    XPD_MEMORY_GPU = 2
} xpd_memory_t;

/* Region i is at base + i * stride, so a kernel finds a peer's memory without a load. */
typedef struct {
    xpd_memory_t memory;
    const xpd_gpu_t *gpu;
    char *base;
    size_t stride;
    uint32_t count;  /* Places reserved. */
    uint32_t mapped; /* Places filled, from the first. */
} xpd_mapping_t;

/* Rounds up to the size in which such memory comes. */
size_t xpd_region_size(xpd_memory_t memory, size_t bytes);

/* Makes a region of a size from xpd_region_size(). Only host memory starts zeroed. */
xpd_status_t xpd_region_create(xpd_memory_t memory, const xpd_gpu_t *gpu, size_t bytes,
                               const char *name, int *fd);

/* Checks that a host region from a client has that size, and can never fault. */
xpd_status_t xpd_region_check(xpd_memory_t memory, size_t bytes, const char *name, int fd);

/* Reserves addresses. `gpu` may be NULL for XPD_MEMORY_HOST. */
xpd_status_t xpd_mapping_open(xpd_mapping_t *mapping, xpd_memory_t memory, const xpd_gpu_t *gpu,
                              size_t stride, uint32_t count);
/* Maps a region at the next place, for kernels on `gpu`. The descriptor stays the caller's. */
xpd_status_t xpd_mapping_add(xpd_mapping_t *mapping, int fd, const xpd_gpu_t *gpu, bool writable);
/* Both, for one writable region. */
xpd_status_t xpd_mapping_single(xpd_mapping_t *mapping, xpd_memory_t memory, const xpd_gpu_t *gpu,
                                size_t bytes, int fd);
/* The same for a new region of zeros. Once `*fd` is set it is the caller's, even on failure. */
xpd_status_t xpd_mapping_create(xpd_mapping_t *mapping, xpd_memory_t memory, const xpd_gpu_t *gpu,
                                size_t bytes, const char *name, int *fd);
/* Moves a single writable host region to the address of another of its kind, which it replaces. */
xpd_status_t xpd_mapping_move(xpd_mapping_t *mapping, xpd_mapping_t *replaced);
/* Puts another region of its kind at the address of a single writable one, with its contents. */
xpd_status_t xpd_mapping_replace(xpd_mapping_t *mapping, int fd);
/* Copies `data` to or from `gpu`'s memory, or fills it. Each waits for that alone. */
xpd_status_t xpd_gpu_write(const xpd_gpu_t *gpu, void *to, const void *data, size_t bytes);
xpd_status_t xpd_gpu_fill(const xpd_gpu_t *gpu, void *to, uint8_t byte, size_t bytes);
/* Lets one more GPU read and write every region. */
xpd_status_t xpd_mapping_grant(const xpd_mapping_t *mapping, const xpd_gpu_t *gpu);
/* Does nothing to a zeroed struct. */
void xpd_mapping_close(xpd_mapping_t *mapping);
/* The same in a forked child, which cannot call CUDA. */
void xpd_mapping_disown(xpd_mapping_t *mapping);

#endif
