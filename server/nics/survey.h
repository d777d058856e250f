/* The survey, with its surroundings as arguments so that tests can make them up. */
#ifndef XPD_SERVER_NICS_SURVEY_H
#define XPD_SERVER_NICS_SURVEY_H

#include "server/nics/nics.h"

#include <ifaddrs.h>

typedef struct {
    const char *root; /* Goes before /proc. */
    struct ifaddrs *interfaces;
    uint64_t locked_memory_limit;
} xpd_host_t;

xpd_status_t xpd_survey_host(const xpd_host_t *host, const xpd_nic_wishes_t *wishes,
                             xpd_nics_t *nics);

#endif
