/*
 * A client or server of a pool is the only real rank of a group of its own. The daemon stands in
 * for the others, each of which the kernels take for a node.
 *
 *   client   rank 0, and rank 1 + s stands for shard s. A request is a dispatch and then a combine.
 *   server   rank 1, and rank 0 stands for all clients. It takes a batch by a dispatch of no
 *            tokens, whose all_counts are an xpd_taken_t, and answers by a combine.
 */
#ifndef XPD_PROTO_POOL_H
#define XPD_PROTO_POOL_H

#include "proto/job.h"

enum { XPD_POOL_NONE, XPD_POOL_CLIENT, XPD_POOL_SERVER };

/* What a pool's clients and servers agree on. */
typedef struct {
    char model[XPD_MAX_NAME + 1];
    uint32_t shards, experts, top_k, hidden, dtype;
    uint32_t format, answer_format, scale_words, extra_bytes;
    uint32_t placement; /* A hash. */
} xpd_pool_shape_t;

/* A join's part for a pool. It is all zeros for a group's rank. */
typedef struct {
    uint32_t role, shard;
    uint32_t patience_ms, linger_us, idle_ms;
    xpd_pool_shape_t shape;
} xpd_pool_join_t;

/* Checks it, and gives the group what follows from it. The rest of `shape` is the caller's. */
xpd_status_t xpd_pool_fit_group(const xpd_pool_join_t *pool, xpd_shape_t *shape);

/* A dispatch or a combine, with its shape and the sizes of its rows. */
xpd_job_t xpd_pool_job(const xpd_pool_shape_t *shape, uint32_t kind);

/* Fails with the first field in which a newcomer differs from the pool of that name. */
xpd_status_t xpd_pool_compare(const char *name, const xpd_pool_shape_t *asked,
                              const xpd_pool_shape_t *held);

static inline uint32_t xpd_pool_rank(uint32_t role)
{
    return role == XPD_POOL_SERVER;
}

#endif
