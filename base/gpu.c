#include "base/gpu.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

xpd_cuda_api_t xpd_cuda;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static xpd_gpu_t gpus[XPD_MAX_GPUS];
static int gpu_count;

xpd_status_t xpd_cuda_status(int result, const char *call)
{
    if (result == 0)
        return XPD_OK;
    const char *text = NULL;
    xpd_cuda.GetErrorString(result, &text);
    return xpd_fail(result == XPD_CUDA_ERROR_OUT_OF_MEMORY ? XPD_ERR_NO_MEMORY : XPD_ERR_DEVICE,
                    "%s: %s (CUDA error %d)", call, text ? text : "unknown", result);
}

static xpd_status_t load_driver(void)
{
    static const struct {
        const char *symbol;
        size_t offset;
    } calls[] = {
#define ENTRY(name, symbol, parameters) {#symbol, offsetof(xpd_cuda_api_t, name)},
        XPD_CUDA_CALLS(ENTRY)
#undef ENTRY
    };
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    if (!driver)
        return xpd_fail(XPD_ERR_UNSUPPORTED, "no CUDA driver: %s", dlerror());
    for (size_t i = 0; i < sizeof calls / sizeof *calls; i++) {
        void *call = dlsym(driver, calls[i].symbol);
        if (!call)
            return xpd_fail(XPD_ERR_UNSUPPORTED, "the CUDA driver is too old: it lacks %s",
                            calls[i].symbol);
        memcpy((char *)&xpd_cuda + calls[i].offset, &call, sizeof call);
    }
    if (XPD_CUDA(Init, 0) != XPD_OK)
        return xpd_fail(XPD_ERR_UNSUPPORTED, "no usable GPU: %s", xpd_last_error());
    return XPD_OK;
}

/* 0 where an older driver lacks the attribute. */
static int ask(int ordinal, int attribute)
{
    int value = 0;
    xpd_cuda.DeviceGetAttribute(&value, attribute, ordinal);
    return value;
}

static xpd_gpu_t describe(int i)
{
    xpd_gpu_t gpu = {
        .ordinal = i,
        .major = ask(i, XPD_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
        .pins_read_only = ask(i, XPD_CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED),
        .mps = ask(i, XPD_CU_DEVICE_ATTRIBUTE_MPS_ENABLED),
        .direct = ask(i, XPD_CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED),
        .dma_buf = ask(i, XPD_CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED),
        .needs_flush = ask(i, XPD_CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING) <
                       XPD_CU_GPU_DIRECT_RDMA_WRITES_ORDERING_ALL_DEVICES,
        .can_flush = ask(i, XPD_CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS) &
                     XPD_CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST};
    xpd_cuda.DeviceGetPCIBusId(gpu.bus_id, sizeof gpu.bus_id, i);
    return gpu;
}

static xpd_status_t list_gpus(void)
{
    int count;
    XPD_TRY(load_driver());
    XPD_TRY(XPD_CUDA(DeviceGetCount, &count));
    if (count == 0)
        return xpd_fail(XPD_ERR_UNSUPPORTED, "the CUDA driver shows no GPU");
    count = count < XPD_MAX_GPUS ? count : XPD_MAX_GPUS;
    for (int i = 0; i < count; i++) {
        gpus[i] = describe(i);
        XPD_TRY(XPD_CUDA(DeviceGetUuid, &gpus[i].uuid, i));
        XPD_TRY(XPD_CUDA(DeviceGetAttribute, &gpus[i].sms,
                         XPD_CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, i));
    }
    gpu_count = count;
    return XPD_OK;
}

xpd_status_t xpd_gpu_count(int *count)
{
    pthread_mutex_lock(&lock);
    xpd_status_t status = gpu_count ? XPD_OK : list_gpus();
    *count = gpu_count;
    pthread_mutex_unlock(&lock);
    return status;
}

const xpd_gpu_t *xpd_gpu_at(int ordinal)
{
    return &gpus[ordinal];
}

static xpd_status_t make_context(xpd_gpu_t *gpu)
{
    char uuid[XPD_UUID_TEXT];
    xpd_uuid_text(&gpu->uuid, uuid);
    if (!ask(gpu->ordinal, XPD_CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED))
        return xpd_fail(XPD_ERR_UNSUPPORTED,
                        "the driver of %s cannot share its memory between processes", uuid);
    xpd_status_t status = XPD_CUDA(DevicePrimaryCtxRetain, &gpu->context, gpu->ordinal);
    if (status != XPD_OK && ask(gpu->ordinal, XPD_CU_DEVICE_ATTRIBUTE_COMPUTE_MODE))
        return xpd_fail(status,
                        "%s admits one process at most, but the daemon and its ranks each need it: "
                        "use MPS, or nvidia-smi -c DEFAULT (%s)",
                        uuid, xpd_last_error());
    return status;
}

xpd_status_t xpd_gpu_open(int ordinal, const xpd_gpu_t **gpu)
{
    int count;
    XPD_TRY(xpd_gpu_count(&count));
    XPD_TRY(xpd_check_range("gpu", ordinal, 0, count - 1));
    xpd_status_t status = XPD_OK;
    pthread_mutex_lock(&lock);
    if (!gpus[ordinal].context)
        status = make_context(&gpus[ordinal]);
    pthread_mutex_unlock(&lock);
    if (status == XPD_OK)
        *gpu = &gpus[ordinal];
    return status;
}

xpd_status_t xpd_gpu_find(const xpd_uuid_t *uuid, const xpd_gpu_t **gpu)
{
    int count;
    XPD_TRY(xpd_gpu_count(&count));
    for (int i = 0; i < count; i++)
        if (xpd_uuid_equal(&gpus[i].uuid, uuid))
            return xpd_gpu_open(i, gpu);
    char text[XPD_UUID_TEXT];
    return xpd_fail(XPD_ERR_UNSUPPORTED, "%s is not among the %d visible GPUs",
                    xpd_uuid_text(uuid, text), count);
}

bool xpd_gpu_reaches(const xpd_gpu_t *gpu, const xpd_gpu_t *other)
{
    int reaches = gpu == other;
    if (!reaches)
        xpd_cuda.DeviceCanAccessPeer(&reaches, gpu->ordinal, other->ordinal);
    return reaches;
}

int xpd_gpu_enter(const xpd_gpu_t *gpu)
{
    int mode = XPD_CU_STREAM_CAPTURE_MODE_RELAXED;
    if (gpu) {
        xpd_cuda.CtxPushCurrent(gpu->context);
        xpd_cuda.ThreadExchangeStreamCaptureMode(&mode);
    }
    return mode;
}

void xpd_gpu_exit(const xpd_gpu_t *gpu, int entered)
{
    void *context;
    if (gpu) {
        xpd_cuda.ThreadExchangeStreamCaptureMode(&entered);
        xpd_cuda.CtxPopCurrent(&context);
    }
}

xpd_status_t xpd_gpu_capture(void *stream, uint64_t *capture)
{
    int capturing;
    uint64_t id = 0;
    XPD_TRY(XPD_CUDA(StreamGetCaptureInfo, stream, &capturing, &id, NULL, NULL, NULL));
    *capture = capturing ? id + 1 : 0;
    return XPD_OK;
}

bool xpd_uuid_equal(const xpd_uuid_t *a, const xpd_uuid_t *b)
{
    return memcmp(a, b, sizeof *a) == 0;
}

const char *xpd_uuid_text(const xpd_uuid_t *uuid, char text[XPD_UUID_TEXT])
{
    int length = snprintf(text, XPD_UUID_TEXT, "GPU");
    for (int i = 0; i < 16; i++) {
        bool dash = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
        length += snprintf(text + length, (size_t)(XPD_UUID_TEXT - length), "%s%02x",
                           dash ? "-" : "", uuid->bytes[i]);
    }
    return text;
}
