/*
 * The daemon executor: a thread for each rank takes jobs off its ring, and starts a publish when
 * its slot is free and a collect when its flags are up. So no kernel waits, and a stalled group
 * costs only sleeping threads.
 */
#ifndef XPD_SERVER_EXECUTORS_EXECUTOR_H
#define XPD_SERVER_EXECUTORS_EXECUTOR_H

#include "server/executors/buffers.h"
#include "server/groups/group.h"

typedef struct xpd_rank_executor xpd_rank_executor_t;

xpd_status_t xpd_executor_start(xpd_member_t *member, xpd_buffers_t *buffers,
                                xpd_rank_executor_t **started);
/* Returns when no kernel of the rank runs any more. NULL is ignored. */
void xpd_executor_stop(xpd_rank_executor_t *executor);

#endif
