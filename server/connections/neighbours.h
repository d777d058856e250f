/* Whether a rank can use the memory of its node's other GPUs, which decides where windows go. */
#ifndef XPD_SERVER_CONNECTIONS_NEIGHBOURS_H
#define XPD_SERVER_CONNECTIONS_NEIGHBOURS_H

#include "server/connections/client.h"

/* Ends with xpd_member_tried(), unless the connection fails. */
xpd_status_t xpd_try_neighbours(xpd_client_t *rank, xpd_member_t *member);

#endif
