/* The limit on locked memory, against which the kernel counts all that is registered for RDMA. */
#ifndef XPD_SERVER_NICS_LOCKED_MEMORY_H
#define XPD_SERVER_NICS_LOCKED_MEMORY_H

#include "base/error.h"

/*
 * A UCX 1.13 worker with one peer on rc_verbs and ud_verbs pins 75 MiB for its buffer pools
 * (VmPin, on Soft-RoCE). The rest leaves room for a pool to grow. Windows and mirrors come on top.
 */
#define XPD_LOCKED_BYTES_PER_PORT (UINT64_C(128) << 20)

/* Raises the soft limit to the hard one. UINT64_MAX if there is none, or privilege lifts it. */
uint64_t xpd_locked_memory_limit(void);

xpd_status_t xpd_locked_memory_check(uint64_t limit, uint32_t ports);

#endif
