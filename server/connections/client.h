/* One rank's connection as its thread sees it, and what may be said on it at any stage. */
#ifndef XPD_SERVER_CONNECTIONS_CLIENT_H
#define XPD_SERVER_CONNECTIONS_CLIENT_H

#include "proto/control.h"
#include "server/executors/executor.h"
#include "server/groups/groups.h"
#include "server/state/group.h"
#include "server/tenants/tenant.h"

#include <sys/queue.h>

/* client.c */
typedef struct {
    int socket;
    xpd_member_t *member;
    xpd_member_t *next; /* Its place in the next generation, during a readmit. */
    xpd_rank_executor_t *executor;
    xpd_applicant_t applicant;
    const atomic_bool *stopping; /* The daemon is. */
    uint32_t mask_changes;       /* The group's, as last acted on. */
    uint32_t looks;
    uint64_t signs;        /* Of life, at the last look. */
    uint64_t logged_epoch; /* Of the last bad input that a kernel found. */
    int64_t may_log_at;
    bool gone;            /* The socket closed, or the client said goodbye. */
    xpd_status_t verdict; /* From its goodbye, or XPD_ERR_SYSTEM if it went with none. */
    xpd_message_t message;
    xpd_buffers_t buffers;
} xpd_client_t;

#define XPD_ONE(type) (1U << XPD_MESSAGE_##type)

/*
 * Fails if the next message is of none of the types; a goodbye or a closed socket sets `gone`. Only
 * the descriptor of a REGION or an ALLOC is left open.
 */
xpd_status_t xpd_client_receive(xpd_client_t *rank, uint32_t types);
/* Returns whether a message has come, rather than news of the group or nothing. */
bool xpd_client_await(const xpd_client_t *rank, int most_ms);

/* These answer the message. A buffer that cannot be made is the client's trouble, and no error. */
xpd_status_t xpd_client_allocate(xpd_client_t *rank);
void xpd_client_free_buffer(xpd_client_t *rank);

/* Closes the regions that it handed back and that no group has taken. */
void xpd_client_close_spares(xpd_client_t *rank);

/* After xpd_member_lose(): gives up its place, and destroys the group if it was the last. */
void xpd_vacate(xpd_member_t *member);

/*
 * dozing.c
 * A GPU cannot wake a thread, so a rank's control page is polled. For the ranks that are idle, one
 * thread does that, and their connections' threads sleep.
 */
typedef struct xpd_dozer {
    LIST_ENTRY(xpd_dozer) link;
    const xpd_control_t *control;
    uint64_t signs;
    uint32_t next_mark;
    int look_ms, wake_fd;
} xpd_dozer_t;

/* Changes when the rank does anything but mark. Take it before the look that finds it idle. */
uint64_t xpd_signs_of_life(const xpd_control_t *control);

/* In between, its eventfd is written at the first sign of life, within `look_ms`. */
void xpd_doze_begin(xpd_dozer_t *dozer);
void xpd_doze_end(xpd_dozer_t *dozer);

/* Returns how many milliseconds until the next call. */
int xpd_dozers_look(void);

/* joining.c: a connection joins, resumes after a restart, or readmits. */
/* Reads a new connection's request, and returns when its group runs. */
xpd_status_t xpd_client_admit(xpd_client_t *rank);

/* Answers a running rank's JOIN. A readmit that fails is no error, unless the rank cannot go on. */
xpd_status_t xpd_client_readmit(xpd_client_t *rank);

/* Makes the memory of a full group, and hands it to the rails. */
xpd_status_t xpd_group_build(xpd_group_state_t *group);

/* neighbours.c: whether a rank can reach its node's other GPUs decides where windows go. */
/* Ends with xpd_member_tried(), unless the connection fails. */
xpd_status_t xpd_try_neighbours(xpd_client_t *rank, xpd_member_t *member);

/* rank.c: what is said on one connection: the join, then buffers until the rank goes. */
/*
 * Returns when the socket has closed and all that the client held is freed. If `stopping` is set
 * by then, the other ranks are told that the daemon went, not this rank.
 */
void xpd_serve_rank(int socket, xpd_tenant_t *tenant, const atomic_bool *stopping);

/* welcome.c: a rank that joins is sent its plan, its regions, and at last its ticket. */
xpd_status_t xpd_send_welcome(int socket, const xpd_member_t *member);
xpd_status_t xpd_send_areas(int socket, const xpd_member_t *member);
xpd_status_t xpd_send_ready(int socket, const xpd_group_state_t *group);

#endif
