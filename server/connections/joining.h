/* How a connection comes by its seat: it joins, resumes after a restart, or readmits. */
#ifndef XPD_SERVER_CONNECTIONS_JOINING_H
#define XPD_SERVER_CONNECTIONS_JOINING_H

#include "server/connections/client.h"

/* Reads a new connection's request, and returns when its group runs. */
xpd_status_t xpd_client_admit(xpd_client_t *rank);

/* Answers a running rank's JOIN. A readmit that fails is no error, unless the rank cannot go on. */
xpd_status_t xpd_client_readmit(xpd_client_t *rank);

/* Makes the memory of a full group, and hands it to the rails. */
xpd_status_t xpd_group_build(xpd_group_state_t *group);

#endif
