/* The UCX that this process has loaded. */
#ifndef XPD_SERVER_TRANSPORTS_UCX_LIBRARY_H
#define XPD_SERVER_TRANSPORTS_UCX_LIBRARY_H

#include <stdbool.h>

/*
 * Sets the variables that the user has not. Without `gpus`, UCX leaves CUDA alone. Returns how
 * its TCP is set, for the handshake.
 */
const char *xpd_ucx_configure(bool gpus);

const char *xpd_ucx_version(void);
/* From 1.19 on, one process can use UCX with several GPUs. */
bool xpd_ucx_takes_gpus(void);

#endif
