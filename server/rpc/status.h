/* The parts of a reply to Status. */
#ifndef XPD_SERVER_RPC_STATUS_H
#define XPD_SERVER_RPC_STATUS_H

#include "server/arena.h"

#include <expertd.pb-c.h>

typedef struct {
    xpd_arena_t arena;
    Expertd__V1__StatusResponse reply;
} xpd_status_report_t;

void xpd_status_add_groups(xpd_status_report_t *report);
void xpd_status_add_network(xpd_status_report_t *report);

#endif
