/* The CUDA driver, loaded on first use, and the GPUs that it shows. */
#ifndef XPD_BASE_GPU_H
#define XPD_BASE_GPU_H

#include "base/cuda_api.h"
#include "base/error.h"

#include <stdbool.h>

#define XPD_MAX_GPUS 64
#define XPD_UUID_TEXT 41

typedef struct {
    int ordinal;
    int sms, major;       /* The second is of its compute capability. */
    bool pins_read_only;  /* Host memory that it may not write. */
    bool mps;             /* This process reaches the GPU through MPS. */
    bool direct, dma_buf; /* A NIC can reach its regions; and does so with no kernel module. */
    bool needs_flush, can_flush; /* Of a NIC's writes, before other GPUs read them. */
    char bus_id[16];
    xpd_uuid_t uuid;
    void *context; /* The primary one, kept for the life of the process. */
} xpd_gpu_t;

/* Filled once a GPU has been opened. */
extern xpd_cuda_api_t xpd_cuda;

/* Calls the driver and translates its result. */
#define XPD_CUDA(name, ...) xpd_cuda_status(xpd_cuda.name(__VA_ARGS__), "cu" #name)
xpd_status_t xpd_cuda_status(int result, const char *call);

xpd_status_t xpd_gpu_count(int *count);
/* One of those that were counted. Unlike opening it, this makes no context. */
const xpd_gpu_t *xpd_gpu_at(int ordinal);
xpd_status_t xpd_gpu_open(int ordinal, const xpd_gpu_t **gpu);
xpd_status_t xpd_gpu_find(const xpd_uuid_t *uuid, const xpd_gpu_t **gpu);

/* Whether the driver says that `gpu` can map the other's memory. */
bool xpd_gpu_reaches(const xpd_gpu_t *gpu, const xpd_gpu_t *other);

/*
 * Makes the GPU current, and lets this thread allocate or query while a stream is being
 * captured. Pass the result to xpd_gpu_exit(). Both do nothing for NULL.
 */
int xpd_gpu_enter(const xpd_gpu_t *gpu);
void xpd_gpu_exit(const xpd_gpu_t *gpu, int entered);

/* Nonzero, and unique in the process, while `stream` is being captured. */
xpd_status_t xpd_gpu_capture(void *stream, uint64_t *capture);

bool xpd_uuid_equal(const xpd_uuid_t *a, const xpd_uuid_t *b);
/* As nvidia-smi prints it. */
const char *xpd_uuid_text(const xpd_uuid_t *uuid, char text[XPD_UUID_TEXT]);

#endif
