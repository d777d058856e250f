/* One rank's connection as its thread sees it, and what may be said on it at any stage. */
#ifndef XPD_SERVER_CONNECTIONS_CLIENT_H
#define XPD_SERVER_CONNECTIONS_CLIENT_H

#include "server/executors/executor.h"
#include "server/groups/registry.h"

typedef struct {
    int socket;
    xpd_member_t *member;
    xpd_member_t *next; /* Its place in the next generation, during a readmit. */
    xpd_rank_executor_t *executor;
    xpd_applicant_t applicant;
    uint32_t mask_changes; /* The group's, as last acted on. */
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

/* Gives up a seat that xpd_member_lose() has left it, and destroys the group if it was the last. */
void xpd_vacate(xpd_member_t *member);

#endif
