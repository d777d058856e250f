/* What the daemon sends a rank that joins: its plan, its regions, and at last its ticket. */
#ifndef XPD_SERVER_CONNECTIONS_WELCOME_H
#define XPD_SERVER_CONNECTIONS_WELCOME_H

#include "server/groups/group.h"

xpd_status_t xpd_send_welcome(int socket, const xpd_member_t *member);
xpd_status_t xpd_send_areas(int socket, const xpd_member_t *member);
xpd_status_t xpd_send_ready(int socket, const xpd_group_state_t *group);

#endif
