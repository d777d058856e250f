/* The part of expertctl status that shows peers, rails and NICs. */
#ifndef XPD_CLIENT_CTL_STATUS_NETWORK_H
#define XPD_CLIENT_CTL_STATUS_NETWORK_H

#include <expertd.pb-c.h>

/* Prints nothing for a daemon without --peers. */
void xpd_ctl_print_network(const Expertd__V1__StatusResponse *status);

#endif
