/*
 * Compares base/cuda_api.h with the toolkit's cuda.h. Constants and layouts are checked as this
 * compiles; symbols are looked up in the toolkit's stub of the driver, so no GPU is needed.
 */
#include "base/cuda_api.h"
#include "tests/c/check.h"

#include <assert.h>
#include <cuda.h>
#include <dlfcn.h>
#include <stdio.h>

#define SAME(name) static_assert((int)XPD_##name == (int)(name), #name)
SAME(CUDA_ERROR_OUT_OF_MEMORY);
SAME(CUDA_ERROR_NOT_READY);
SAME(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
SAME(CU_DEVICE_ATTRIBUTE_COMPUTE_MODE);
SAME(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
SAME(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED);
SAME(CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED);
SAME(CU_DEVICE_ATTRIBUTE_MPS_ENABLED);
SAME(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
SAME(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS);
SAME(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING);
SAME(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED);
SAME(CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST);
SAME(CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX);
SAME(CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_ALL_DEVICES);
SAME(CU_GPU_DIRECT_RDMA_WRITES_ORDERING_ALL_DEVICES);
SAME(CU_FUNC_ATTRIBUTE_PTX_VERSION);
SAME(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
SAME(CU_STREAM_NON_BLOCKING);
SAME(CU_STREAM_CAPTURE_MODE_RELAXED);
SAME(CU_EVENT_DISABLE_TIMING);
SAME(CU_MEM_ALLOCATION_TYPE_PINNED);
SAME(CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
SAME(CU_MEM_LOCATION_TYPE_DEVICE);
SAME(CU_MEM_ACCESS_FLAGS_PROT_READ);
SAME(CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
SAME(CU_MEMHOSTREGISTER_PORTABLE);
SAME(CU_MEMHOSTREGISTER_DEVICEMAP);
SAME(CU_MEMHOSTREGISTER_READ_ONLY);

#define SAME_FIELD(ours, our_field, theirs, their_field)                                           \
    static_assert(offsetof(ours, our_field) == offsetof(theirs, their_field) &&                    \
                      sizeof((ours){0}.our_field) == sizeof((theirs){0}.their_field),              \
                  #their_field)

static_assert(sizeof(xpd_uuid_t) == sizeof(CUuuid), "CUuuid");
static_assert(sizeof(xpd_cu_allocation_t) == sizeof(CUmemAllocationProp), "CUmemAllocationProp");
SAME_FIELD(xpd_cu_allocation_t, type, CUmemAllocationProp, type);
SAME_FIELD(xpd_cu_allocation_t, handle_types, CUmemAllocationProp, requestedHandleTypes);
SAME_FIELD(xpd_cu_allocation_t, location_type, CUmemAllocationProp, location.type);
SAME_FIELD(xpd_cu_allocation_t, location_id, CUmemAllocationProp, location.id);
SAME_FIELD(xpd_cu_allocation_t, gpu_direct, CUmemAllocationProp, allocFlags.gpuDirectRDMACapable);
static_assert(sizeof(xpd_cu_access_t) == sizeof(CUmemAccessDesc), "CUmemAccessDesc");
SAME_FIELD(xpd_cu_access_t, location_type, CUmemAccessDesc, location.type);
SAME_FIELD(xpd_cu_access_t, location_id, CUmemAccessDesc, location.id);
SAME_FIELD(xpd_cu_access_t, flags, CUmemAccessDesc, flags);
static_assert(sizeof(xpd_cu_launch_attribute_t) == sizeof(CUlaunchAttribute), "CUlaunchAttribute");
SAME_FIELD(xpd_cu_launch_attribute_t, value, CUlaunchAttribute,
           value.programmaticStreamSerializationAllowed);
static_assert(sizeof(xpd_cu_launch_t) == sizeof(CUlaunchConfig), "CUlaunchConfig");
SAME_FIELD(xpd_cu_launch_t, shared_bytes, CUlaunchConfig, sharedMemBytes);
SAME_FIELD(xpd_cu_launch_t, attribute_count, CUlaunchConfig, numAttrs);

static_assert(sizeof(CUresult) == sizeof(int) && sizeof(CUdevice) == sizeof(int), "int");
static_assert(sizeof(CUdeviceptr) == sizeof(uint64_t) &&
                  sizeof(CUmemGenericAllocationHandle) == sizeof(uint64_t),
              "uint64_t");

static void the_driver_exports_every_symbol(void **driver)
{
#define NAME(name, symbol, parameters) #symbol,
    const char *const symbols[] = {XPD_CUDA_CALLS(NAME)};
    for (size_t i = 0; i < COUNT(symbols); i++)
        if (!dlsym(*driver, symbols[i]))
            fail_msg("the driver does not export %s", symbols[i]);
}

int main(void)
{
    /* A bundle may run where there is a driver and no toolkit. */
    void *driver = dlopen(DRIVER_STUB, RTLD_LAZY);
    if (!driver)
        driver = dlopen("libcuda.so.1", RTLD_LAZY);
    if (!driver) {
        printf("skipped: there is neither %s nor a driver\n", DRIVER_STUB);
        return SKIPPED;
    }
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(the_driver_exports_every_symbol, driver),
    };
    return cmocka_run_group_tests(tests, NULL, NULL) != 0;
}
