/*
 * Stands in for NVML, beside mock_cuda.c. Every link gives 25 GB/s. MOCK_NVLINKS has a word for
 * each GPU, with a character for each link: the GPU at its far end, s for a switch, or - if it is
 * down.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { INVALID = 2, GPU = 0, SWITCH = 2, LINK_MB_PER_S = 90, FIELD_VALUE_WORD = 8 };

int nvmlInit_v2(void)
{
    return 0;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, const char **links)
{
    *links = getenv("MOCK_NVLINKS");
    for (int skipped = uuid[strlen("GPU-a")] - '0'; *links && skipped; skipped--)
        *links = strchr(*links, ' ') ? strchr(*links, ' ') + 1 : NULL;
    return *links ? 0 : INVALID;
}

int nvmlDeviceGetNvLinkState(const char *links, unsigned link, int *active)
{
    if (link >= strcspn(links, " "))
        return INVALID;
    *active = links[link] != '-';
    return 0;
}

int nvmlDeviceGetNvLinkRemoteDeviceType(const char *links, unsigned link, int *kind)
{
    *kind = links[link] == 's' ? SWITCH : GPU;
    return 0;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(const char *links, unsigned link, char bus_id[16])
{
    snprintf(bus_id, 16, "fffe:a%c:00.0", links[link]);
    return 0;
}

int nvmlDeviceGetFieldValues(const char *links, int count, unsigned *field)
{
    (void)links;
    field[FIELD_VALUE_WORD] = 25000;
    return count == 1 && *field == LINK_MB_PER_S ? 0 : INVALID;
}
