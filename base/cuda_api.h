/*
 * The part of the CUDA driver API that expertd uses. It is declared here so that a library built
 * without the toolkit still serves a daemon built with it. tests/c/cuda_api_check.c compares
 * these declarations with cuda.h.
 */
#ifndef XPD_BASE_CUDA_API_H
#define XPD_BASE_CUDA_API_H

#include <stddef.h>
#include <stdint.h>

enum {
    XPD_CUDA_ERROR_OUT_OF_MEMORY = 2,
    XPD_CUDA_ERROR_NOT_READY = 600,
    XPD_CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16,
    XPD_CU_DEVICE_ATTRIBUTE_COMPUTE_MODE = 20,
    XPD_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75,
    XPD_CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED = 103,
    XPD_CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED = 113,
    XPD_CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED = 110,
    XPD_CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS = 117,
    XPD_CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING = 118,
    XPD_CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED = 124,
    XPD_CU_DEVICE_ATTRIBUTE_MPS_ENABLED = 133,
    XPD_CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST = 1,
    XPD_CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX = 0,
    XPD_CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_ALL_DEVICES = 200,
    XPD_CU_GPU_DIRECT_RDMA_WRITES_ORDERING_ALL_DEVICES = 200,
    XPD_CU_FUNC_ATTRIBUTE_PTX_VERSION = 5,
    XPD_CU_STREAM_NON_BLOCKING = 1,
    XPD_CU_STREAM_CAPTURE_MODE_RELAXED = 2,
    XPD_CU_EVENT_DISABLE_TIMING = 2,
    XPD_CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6,
    XPD_CU_MEM_ALLOCATION_TYPE_PINNED = 1,
    XPD_CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR = 1,
    XPD_CU_MEM_LOCATION_TYPE_DEVICE = 1,
    XPD_CU_MEM_ACCESS_FLAGS_PROT_READ = 1,
    XPD_CU_MEM_ACCESS_FLAGS_PROT_READWRITE = 3,
    XPD_CU_MEMHOSTREGISTER_PORTABLE = 1,
    XPD_CU_MEMHOSTREGISTER_DEVICEMAP = 2,
    XPD_CU_MEMHOSTREGISTER_READ_ONLY = 8
};

#define XPD_CU_STREAM_PER_THREAD ((void *)2)

typedef struct {
    uint8_t bytes[16];
} xpd_uuid_t;

typedef struct {
    int type, handle_types, location_type, location_id;
    void *unused;
    uint8_t compression, gpu_direct, other_flags[6];
} xpd_cu_allocation_t;

typedef struct {
    int location_type, location_id, flags;
} xpd_cu_access_t;

typedef struct {
    int id, padding, value, unused[15];
} xpd_cu_launch_attribute_t;

typedef struct {
    unsigned grid[3], block[3], shared_bytes;
    void *stream;
    const xpd_cu_launch_attribute_t *attributes;
    unsigned attribute_count;
} xpd_cu_launch_t;

/* X(name, exported symbol, parameters). Every call returns a CUresult. */
#define XPD_CUDA_CALLS(X)                                                                          \
    X(Init, cuInit, (unsigned))                                                                    \
    X(DriverGetVersion, cuDriverGetVersion, (int *))                                               \
    X(GetErrorString, cuGetErrorString, (int, const char **))                                      \
    X(DeviceGetCount, cuDeviceGetCount, (int *))                                                   \
    X(DeviceGetUuid, cuDeviceGetUuid_v2, (xpd_uuid_t *, int))                                      \
    X(DeviceGetName, cuDeviceGetName, (char *, int, int))                                          \
    X(DeviceGetPCIBusId, cuDeviceGetPCIBusId, (char *, int, int))                                  \
    X(DeviceGetAttribute, cuDeviceGetAttribute, (int *, int, int))                                 \
    X(DeviceCanAccessPeer, cuDeviceCanAccessPeer, (int *, int, int))                               \
    X(DevicePrimaryCtxRetain, cuDevicePrimaryCtxRetain, (void **, int))                            \
    X(CtxPushCurrent, cuCtxPushCurrent_v2, (void *))                                               \
    X(CtxPopCurrent, cuCtxPopCurrent_v2, (void **))                                                \
    X(CtxSynchronize, cuCtxSynchronize, (void))                                                    \
    X(CtxSetCurrent, cuCtxSetCurrent, (void *))                                                    \
    X(FlushGPUDirectRDMAWrites, cuFlushGPUDirectRDMAWrites, (int, int))                            \
    X(MemCreate, cuMemCreate, (uint64_t *, size_t, const xpd_cu_allocation_t *, uint64_t))         \
    X(MemRelease, cuMemRelease, (uint64_t))                                                        \
    X(MemExportToShareableHandle, cuMemExportToShareableHandle, (void *, uint64_t, int, uint64_t)) \
    X(MemImportFromShareableHandle, cuMemImportFromShareableHandle, (uint64_t *, void *, int))     \
    X(MemAddressReserve, cuMemAddressReserve, (uint64_t *, size_t, size_t, uint64_t, uint64_t))    \
    X(MemAddressFree, cuMemAddressFree, (uint64_t, size_t))                                        \
    X(MemMap, cuMemMap, (uint64_t, size_t, size_t, uint64_t, uint64_t))                            \
    X(MemUnmap, cuMemUnmap, (uint64_t, size_t))                                                    \
    X(MemSetAccess, cuMemSetAccess, (uint64_t, size_t, const xpd_cu_access_t *, size_t))           \
    X(MemHostRegister, cuMemHostRegister_v2, (void *, size_t, unsigned))                           \
    X(MemHostUnregister, cuMemHostUnregister, (void *))                                            \
    X(MemHostGetDevicePointer, cuMemHostGetDevicePointer_v2, (uint64_t *, void *, unsigned))       \
    X(MemcpyAsync, cuMemcpyAsync, (uint64_t, uint64_t, size_t, void *))                            \
    X(MemcpyPeerAsync, cuMemcpyPeerAsync, (uint64_t, void *, uint64_t, void *, size_t, void *))    \
    X(MemsetD8Async, cuMemsetD8Async, (uint64_t, unsigned char, size_t, void *))                   \
    X(ModuleLoadData, cuModuleLoadData, (void **, const void *))                                   \
    X(ModuleUnload, cuModuleUnload, (void *))                                                      \
    X(ModuleGetFunction, cuModuleGetFunction, (void **, void *, const char *))                     \
    X(FuncGetAttribute, cuFuncGetAttribute, (int *, int, void *))                                  \
    X(LaunchKernelEx, cuLaunchKernelEx, (const xpd_cu_launch_t *, void *, void **, void **))       \
    X(StreamCreate, cuStreamCreate, (void **, unsigned))                                           \
    X(StreamCreateWithPriority, cuStreamCreateWithPriority, (void **, unsigned, int))              \
    X(StreamDestroy, cuStreamDestroy_v2, (void *))                                                 \
    X(StreamQuery, cuStreamQuery, (void *))                                                        \
    X(StreamSynchronize, cuStreamSynchronize, (void *))                                            \
    X(StreamWaitEvent, cuStreamWaitEvent, (void *, void *, unsigned))                              \
    X(StreamGetCaptureInfo, cuStreamGetCaptureInfo_v2,                                             \
      (void *, int *, uint64_t *, void **, const void **, size_t *))                               \
    X(ThreadExchangeStreamCaptureMode, cuThreadExchangeStreamCaptureMode, (int *))                 \
    X(StreamBeginCapture, cuStreamBeginCapture_v2, (void *, int))                                  \
    X(StreamEndCapture, cuStreamEndCapture, (void *, void **))                                     \
    X(GraphInstantiate, cuGraphInstantiateWithFlags, (void **, void *, uint64_t))                  \
    X(GraphLaunch, cuGraphLaunch, (void *, void *))                                                \
    X(GraphUpload, cuGraphUpload, (void *, void *))                                                \
    X(GraphDestroy, cuGraphDestroy, (void *))                                                      \
    X(GraphExecDestroy, cuGraphExecDestroy, (void *))                                              \
    X(EventCreate, cuEventCreate, (void **, unsigned))                                             \
    X(EventDestroy, cuEventDestroy_v2, (void *))                                                   \
    X(EventRecord, cuEventRecord, (void *, void *))                                                \
    X(EventElapsedTime, cuEventElapsedTime, (float *, void *, void *))

typedef struct {
/* NOLINTNEXTLINE(bugprone-macro-parentheses): the arguments are parts of a declarator. */
#define XPD_CUDA_FIELD(name, symbol, parameters) int(*name) parameters;
    XPD_CUDA_CALLS(XPD_CUDA_FIELD)
#undef XPD_CUDA_FIELD
} xpd_cuda_api_t;

#endif
