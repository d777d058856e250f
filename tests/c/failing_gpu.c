/*
 * Stands in for the CUDA driver, with one GPU that can run nothing. Its context has failed while
 * the file FAILING_GPU exists. If that is there from the start, the driver finds no device.
 */
#include "base/cuda_api.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { NO_DEVICE = 100, UNCORRECTABLE = 214 };

static int answer(int failure)
{
    const char *path = getenv("FAILING_GPU");
    return path && access(path, F_OK) == 0 ? failure : 0;
}

int cuInit(unsigned flags)
{
    (void)flags;
    return answer(NO_DEVICE);
}

/* A client makes these two before it joins. */
int cuStreamCreate(void **stream, unsigned flags)
{
    (void)flags;
    *stream = NULL;
    return 0;
}

int cuEventCreate(void **event, unsigned flags)
{
    return cuStreamCreate(event, flags);
}

int cuStreamQuery(void *stream)
{
    (void)stream;
    return answer(UNCORRECTABLE);
}

int cuGetErrorString(int result, const char **text)
{
    *text = result == NO_DEVICE ? "no device" : result == UNCORRECTABLE ? "bad memory" : "refused";
    return 0;
}

int cuDeviceGetCount(int *count)
{
    *count = 1;
    return 0;
}

int cuDeviceGetUuid_v2(xpd_uuid_t *uuid, int ordinal)
{
    memset(uuid, 0xab + ordinal, sizeof *uuid);
    return 0;
}

int cuDeviceGetAttribute(int *value, int attribute, int ordinal)
{
    (void)ordinal;
    *value = attribute == XPD_CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
    return 0;
}

int cuDevicePrimaryCtxRetain(void **context, int ordinal)
{
    static char contexts[1];
    *context = &contexts[ordinal];
    return 0;
}
