/*
 * An LD_AUDIT library that shows the first GPU as $SPLIT_GPU, each with its share of the SMs. It
 * answers only dlsym(), so UCX and CUDA's runtime still see the real one.
 *
 * A process's ordinal 0 is number $SPLIT_GPU_OWN, and the others follow in turn. With that and
 * $SPLIT_GPU_ALONE, it sees no other.
 */
#include "base/cuda_api.h"

#include <link.h>
#include <stdlib.h>
#include <string.h>

static xpd_cuda_api_t real;
static int parts, own, visible;

static int number(const char *variable, int otherwise)
{
    const char *text = getenv(variable);
    return text ? (int)strtol(text, NULL, 10) : otherwise;
}

static int count(int *gpus)
{
    int result = real.DeviceGetCount(gpus);
    *gpus = *gpus ? visible : 0;
    return result;
}

static int uuid(xpd_uuid_t *id, int ordinal)
{
    int result = real.DeviceGetUuid(id, 0);
    id->bytes[15] ^= (own + ordinal) % parts;
    return result;
}

static int name(char *text, int room, int ordinal)
{
    (void)ordinal;
    return real.DeviceGetName(text, room, 0);
}

static int bus_id(char *text, int room, int ordinal)
{
    (void)ordinal;
    return real.DeviceGetPCIBusId(text, room, 0);
}

static int attribute(int *value, int which, int ordinal)
{
    (void)ordinal;
    int result = real.DeviceGetAttribute(value, which, 0);
    if (which == XPD_CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
        *value /= parts;
    return result;
}

static int reaches(int *can, int ordinal, int other)
{
    *can = ordinal != other;
    return 0;
}

static int retain(void **context, int ordinal)
{
    (void)ordinal;
    return real.DevicePrimaryCtxRetain(context, 0);
}

static int create(uint64_t *made, size_t bytes, const xpd_cu_allocation_t *kind, uint64_t flags)
{
    xpd_cu_allocation_t first = *kind;
    first.location_id = 0;
    return real.MemCreate(made, bytes, &first, flags);
}

static int set_access(uint64_t at, size_t bytes, const xpd_cu_access_t *access, size_t entries)
{
    (void)entries;
    xpd_cu_access_t first = *access;
    first.location_id = 0;
    return real.MemSetAccess(at, bytes, &first, 1);
}

unsigned la_version(unsigned version)
{
    parts = number("SPLIT_GPU", 1);
    own = number("SPLIT_GPU_OWN", 0);
    visible = getenv("SPLIT_GPU_OWN") && getenv("SPLIT_GPU_ALONE") ? 1 : parts;
    return version < LAV_CURRENT ? version : LAV_CURRENT;
}

/* NOLINTBEGIN(readability-non-const-parameter,readability-inconsistent-declaration-*): link.h's. */
unsigned la_objopen(struct link_map *map, Lmid_t space, uintptr_t *cookie)
{
    (void)space, (void)cookie;
    return strstr(map->l_name, "cuda.so") ? LA_FLG_BINDTO : 0;
}

uintptr_t la_symbind64(Elf64_Sym *symbol, unsigned index, uintptr_t *user, uintptr_t *owner,
                       unsigned *flags, const char *wanted)
{
    (void)index, (void)user, (void)owner;
    const struct {
        const char *symbol;
        void *real;
        uintptr_t own;
    } calls[] = {
        {"cuDeviceGetCount", (void *)&real.DeviceGetCount, (uintptr_t)count},
        {"cuDeviceGetUuid_v2", (void *)&real.DeviceGetUuid, (uintptr_t)uuid},
        {"cuDeviceGetName", (void *)&real.DeviceGetName, (uintptr_t)name},
        {"cuDeviceGetPCIBusId", (void *)&real.DeviceGetPCIBusId, (uintptr_t)bus_id},
        {"cuDeviceGetAttribute", (void *)&real.DeviceGetAttribute, (uintptr_t)attribute},
        {"cuDeviceCanAccessPeer", (void *)&real.DeviceCanAccessPeer, (uintptr_t)reaches},
        {"cuDevicePrimaryCtxRetain", (void *)&real.DevicePrimaryCtxRetain, (uintptr_t)retain},
        {"cuMemCreate", (void *)&real.MemCreate, (uintptr_t)create},
        {"cuMemSetAccess", (void *)&real.MemSetAccess, (uintptr_t)set_access}};
    for (size_t i = 0; *flags & LA_SYMB_DLSYM && i < sizeof calls / sizeof *calls; i++) {
        if (strcmp(wanted, calls[i].symbol) == 0) {
            memcpy(calls[i].real, &symbol->st_value, sizeof symbol->st_value);
            return calls[i].own;
        }
    }
    return symbol->st_value;
}
/* NOLINTEND(readability-non-const-parameter,readability-inconsistent-declaration-*) */
