/* UCX's own log. */
#ifndef XPD_SERVER_TRANSPORTS_UCX_OWN_LOG_H
#define XPD_SERVER_TRANSPORTS_UCX_OWN_LOG_H

/* Makes its lines the daemon's, unless $UCX_LOG_FILE gives them a place. */
void xpd_ucx_capture_log(void);

#endif
