/* The UCX that this process has loaded. */
#ifndef XPD_SERVER_TRANSPORTS_UCX_LIBRARY_H
#define XPD_SERVER_TRANSPORTS_UCX_LIBRARY_H

#include <stdbool.h>

/* Sets the variables that the user has not. Returns how its TCP is set, for the handshake. */
const char *xpd_ucx_configure(void);
/* Before a worker is opened. */
void xpd_ucx_leave_cuda_alone(void);

const char *xpd_ucx_version(void);
/* From 1.19 on, one process can use UCX with several GPUs. */
bool xpd_ucx_takes_gpus(void);
/* The FENCE_MODE in which puts are ordered without a wait: "" for the default, or NULL for none. */
const char *xpd_ucx_fence_mode(void);

/* What it finds of an RDMA port's device. All false if it cannot open that. */
typedef struct {
    bool has_srd;                    /* EFA's transport. */
    bool has_peermem, takes_dma_buf; /* The two ways for it to reach a GPU's memory. */
} xpd_ucx_device_t;

xpd_ucx_device_t xpd_ucx_ask(const char *port);

/* UCX's own log. */
/* Makes its lines the daemon's, unless $UCX_LOG_FILE gives them a place. */
void xpd_ucx_capture_log(void);

#endif
