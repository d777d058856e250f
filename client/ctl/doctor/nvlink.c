/* What NVLink should give, by NVML, which comes with the driver. */
#include "client/ctl/doctor/doctor.h"

#include <dlfcn.h>
#include <string.h>
#include <strings.h>

enum { MOST_LINKS = 36, TO_A_SWITCH = 2, LINK_MB_PER_S = 90 };

typedef struct {
    char bus_id[16];
    unsigned numbers[5];
    char long_bus_id[32];
} pci_t;

typedef struct {
    unsigned id, scope;
    long long times[2];
    int type, failed;
    unsigned value, unused;
} field_t;

/* Each returns 0 if it succeeds. */
typedef struct {
    int (*init)(void);
    int (*find)(const char *uuid, void **device);
    int (*is_active)(void *device, unsigned link, int *active);
    int (*far_kind)(void *device, unsigned link, int *kind);
    int (*far_place)(void *device, unsigned link, pci_t *pci);
    int (*read)(void *device, int count, field_t *fields);
} nvml_t;

static bool load(nvml_t *nvml)
{
    static const char *const names[] = {"nvmlInit_v2",
                                        "nvmlDeviceGetHandleByUUID",
                                        "nvmlDeviceGetNvLinkState",
                                        "nvmlDeviceGetNvLinkRemoteDeviceType",
                                        "nvmlDeviceGetNvLinkRemotePciInfo_v2",
                                        "nvmlDeviceGetFieldValues"};
    void *library = dlopen("libnvidia-ml.so.1", RTLD_NOW);
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        void *call = library ? dlsym(library, names[i]) : NULL;
        if (!call)
            return false;
        memcpy((char *)nvml + i * sizeof call, (void *)&call, sizeof call);
    }
    return nvml->init() == 0;
}

static bool leads_to(const nvml_t *nvml, void *device, unsigned link, const xpd_gpu_t *other)
{
    int active, kind;
    pci_t far;
    if (nvml->is_active(device, link, &active) != 0 || !active)
        return false;
    return (nvml->far_kind(device, link, &kind) == 0 && kind == TO_A_SWITCH) ||
           (nvml->far_place(device, link, &far) == 0 && strcasecmp(far.bus_id, other->bus_id) == 0);
}

double xpd_nvlink_rate(const xpd_gpu_t *gpu, const xpd_gpu_t *other)
{
    static nvml_t nvml;
    static bool loaded;
    loaded = loaded || load(&nvml);
    void *device;
    char uuid[XPD_UUID_TEXT];
    field_t speed = {.id = LINK_MB_PER_S};
    if (!loaded || nvml.find(xpd_uuid_text(&gpu->uuid, uuid), &device) != 0 ||
        nvml.read(device, 1, &speed) != 0 || speed.failed)
        return 0;
    int links = 0;
    for (unsigned link = 0; link < MOST_LINKS; link++)
        links += leads_to(&nvml, device, link, other);
    return 1e6 * speed.value * links;
}
