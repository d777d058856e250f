/*
 * The broker: pools, their servers on every node, and the requests in between. A request stays with
 * its client's daemon, which offers it until it is answered. tests/model/pool.pml has the rules.
 *
 * One lock guards it all. That is taken after the groups' lock, and never held over a copy of rows.
 */
#ifndef XPD_SERVER_POOLS_BROKER_H
#define XPD_SERVER_POOLS_BROKER_H

#include "proto/wire.h"
#include "server/payload.h"
#include "server/pools/pools.h"

#include <pthread.h>
#include <sys/queue.h>

#define XPD_KEPT_BATCHES 256

typedef struct xpd_pool xpd_pool_t;

typedef struct xpd_request xpd_request_t;

/* Rows in a GPU's memory, or without one in the host's. */
typedef struct {
    char *at;
    const xpd_gpu_t *gpu;
} xpd_rows_at_t;

/* A part of a client's regions, which stay mapped until it is returned. See loans.c. */
typedef struct {
    xpd_rows_at_t rows;
    uint32_t *count; /* NULL if nothing is lent. */
} xpd_loan_t;

/* A request in a local server's queue. A long one is answered over several batches. */
typedef struct xpd_work {
    TAILQ_ENTRY(xpd_work) link;
    xpd_envelope_t envelope;
    xpd_peer_t *origin; /* NULL for this node. */
    /* A request of this node has only its choices here, and lends its rows while it is open. */
    xpd_payload_t *request, *answer;
    xpd_request_t *lender;
    LIST_ENTRY(xpd_work) borrowers;
    xpd_loan_t loan;
    bool landed;      /* Its answer has gone straight to its client. */
    uint64_t charged; /* To the server's tenant. */
    int64_t came_at;
    xpd_run_t taken; /* Its tokens in the batch. Those before have been answered. */
} xpd_work_t;

typedef TAILQ_HEAD(xpd_works, xpd_work) xpd_works_t;

typedef struct {
    double batches, requests, tokens, rows, busy_seconds;
} xpd_effort_t;

typedef struct {
    int64_t taken_at, busy_ns;
    int32_t tag;
    uint32_t requests, tokens, rows;
    uint64_t queued_tokens;
} xpd_batch_t;

/* A local server's part. */
typedef struct {
    const xpd_member_t *member;
    xpd_works_t waiting; /* In the order of their turns. */
    xpd_works_t held;    /* Only its proxy's thread changes this, so that reads it freely. */
    uint64_t bytes;      /* Of other nodes' requests. */
    xpd_effort_t before; /* The server's total, as of the last second. */
    xpd_batch_t batches[XPD_KEPT_BATCHES];
} xpd_queue_t;

typedef struct xpd_server {
    LIST_ENTRY(xpd_server) link;
    xpd_pool_t *pool;
    uint64_t id;
    uint32_t shard, pid, max_tokens, device;
    char label[XPD_MAX_NAME + 1];
    xpd_queue_t *queue; /* Either this, */
    xpd_peer_t *peer;   /* or this. */

    /* Another node's are as last heard. */
    uint32_t queued_requests;
    uint64_t queued_tokens;
    xpd_effort_t total, recent;

    /* For choosing among a shard's servers. */
    uint64_t owed_tokens, others_tokens; /* A remote one's: to this node, and to the others. */
    uint64_t chosen, surveyed, pipe;
    int64_t heard_at;
    bool stuck, gone;
} xpd_server_t;

typedef struct {
    LIST_HEAD(, xpd_server) servers;
    bool unserved; /* That has been reported. */
} xpd_shard_t;

struct xpd_pool {
    LIST_ENTRY(xpd_pool) link;
    char name[XPD_MAX_NAME + 1];
    uint8_t digest[XPD_DIGEST_BYTES];
    xpd_pool_shape_t shape;
    uint32_t request_stride, answer_stride;
    uint64_t since_ns;
    uint32_t members, clients;
    /* On other nodes: by the last survey, and by this one. */
    uint32_t far_clients, counted_clients;
    atomic_bool ended; /* An older pool has its name, and another shape. Stored after `cause`. */
    char cause[XPD_MESSAGE_BYTES];
    xpd_shard_t shards[];
};

typedef enum { XPD_REQUEST_NONE, XPD_REQUEST_OPEN, XPD_REQUEST_DONE } xpd_request_state_t;

/* One call's tokens for one shard. While it is open, it is the broker's. */
struct xpd_request {
    TAILQ_ENTRY(xpd_request) link;
    const xpd_member_t *client;
    xpd_pool_t *pool;
    uint32_t shard, crashes;
    xpd_envelope_t envelope;
    xpd_payload_t *choices, *whole; /* The second is made only for another node. */
    xpd_payload_t *answer;      /* It has failed if it is done without that, and has not landed. */
    xpd_rows_at_t rows, mirror; /* The second is set once the client has read its last answer. */
    LIST_HEAD(, xpd_work) borrowers;
    uint32_t *loans;      /* Its client's count of those. */
    bool landing, landed; /* In the mirror, by a local server's proxy. */
    atomic_bool wants_whole;
    xpd_server_t *server; /* That has it now, if any. */
    uint64_t pipe;        /* To that, as it was then. */
    int64_t offered_at;   /* Or when it last lost its server. */
    _Atomic xpd_request_state_t state;
};

typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t returned; /* A client's last loan. */
    LIST_HEAD(, xpd_pool) pools;
    TAILQ_HEAD(, xpd_request) requests; /* The open ones, oldest first. */
    uint64_t last_id;
    bool changed; /* Peers have yet to be told. */
} xpd_broker_t;

extern xpd_broker_t xpd_broker;

static inline uint64_t xpd_choices_bytes(const xpd_pool_t *pool, uint64_t tokens)
{
    return tokens * pool->shape.top_k * sizeof(xpd_pool_choice_t);
}

static inline const char *xpd_server_node(const xpd_server_t *server, const char *own)
{
    return server->peer ? server->peer->card->node : own;
}

/* Unless they say otherwise, the functions below need the lock. */

/* queue.c: a local server's requests. */
/* Returns NULL, with no reply sent, if it has no room. */
xpd_work_t *xpd_queue_add(xpd_server_t *server, xpd_peer_t *origin, const xpd_envelope_t *envelope,
                          xpd_payload_t *payload);
/* Moves a batch to `held`. Or it returns false, and may lower `*due` to when one will be ready. */
bool xpd_queue_take(xpd_server_t *server, xpd_batch_t *batch, int64_t now, int64_t *due);
/* Once the batch's answers are in its works. It moves those that are whole to `done`. */
void xpd_queue_finish(xpd_server_t *server, const xpd_batch_t *batch, xpd_works_t *done);
/* Moves all its works to `done`, each with the kind of its reply. */
void xpd_queue_empty(xpd_server_t *server, bool crashed, xpd_works_t *done);
void xpd_work_free(const xpd_server_t *server, xpd_work_t *work);

/* loans.c. Each of the first two may leave the work's loan empty. */
void xpd_work_borrow_rows(xpd_work_t *work);
/* Only for an answer that is whole. No other counts until it is returned. */
void xpd_work_borrow_mirror(xpd_work_t *work);
void xpd_work_return(xpd_work_t *work);
/* It lends no more to that work. */
void xpd_work_disown(xpd_work_t *work);

/* requests.c */
void xpd_request_open(xpd_request_t *request);
/* Takes over the reference to what the request has wanted. */
void xpd_request_give_whole(xpd_request_t *request, xpd_payload_t *whole);
/* After xpd_work_borrow_mirror(), and before the work's reply. */
void xpd_work_end_landing(xpd_work_t *work, bool landed);
/* In any state. */
void xpd_request_close(xpd_request_t *request);
/* Offers again those that have no server, have lost theirs, or have waited too long for it. */
void xpd_requests_review(int64_t now);
/* For a server that is about to go. */
void xpd_requests_recall(const xpd_server_t *server);
/* Tells each work's origin how it went, and frees it. */
void xpd_works_reply(xpd_server_t *server, xpd_works_t *done);
/* Takes the lock. */
void xpd_broker_hear(xpd_peer_t *peer, const xpd_envelope_t *envelope, xpd_payload_t *payload);

/* registry.c. The first four take the lock. */
xpd_status_t xpd_pool_enter(const xpd_member_t *member, xpd_pool_t **pool);
void xpd_pool_leave(const xpd_member_t *member, xpd_pool_t *pool);
/* A local server, whose memory stays the caller's. */
void xpd_server_add(xpd_server_t *server);
void xpd_server_remove(xpd_server_t *server);
/* For the upkeep's thread, with no lock: brings the pools up to date with the peers' cards. */
void xpd_pools_survey(void);

/* upkeep.c: starts or wakes the thread that surveys, reviews and advertises. It takes the lock. */
xpd_status_t xpd_upkeep_wake(void);

/* report.c */
void xpd_server_describe(xpd_arena_t *arena, const xpd_server_t *server,
                         Expertd__V1__Server *shown);

#endif
