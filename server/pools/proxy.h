/* What the proxies of clients and servers share. Their member can write all that they read. */
#ifndef XPD_SERVER_POOLS_PROXY_H
#define XPD_SERVER_POOLS_PROXY_H

#include "server/pools/broker.h"

typedef struct {
    /* Of its struct, which begins with the xpd_proxy_t. */
    size_t (*bytes)(const xpd_group_state_t *group);
    /* For each operation that the member has published, in order, with its header. */
    xpd_status_t (*hear)(xpd_proxy_t *proxy, uint64_t epoch, const xpd_header_t *header);
    /* It sets `*worked` if it has done anything. */
    xpd_status_t (*poll)(xpd_proxy_t *proxy, int64_t *most_ns, bool *worked);
    void (*close)(xpd_proxy_t *proxy); /* It may be called twice. */
} xpd_role_ops_t;

struct xpd_proxy {
    xpd_member_t *member;
    xpd_pool_t *pool;
    const xpd_role_ops_t *role;
    uint64_t heard; /* The last epoch. */
    bool failed;
    bool copying; /* On its member's GPU. */
};

extern const xpd_role_ops_t xpd_client_ops, xpd_server_ops;

/* copies.c */
/* In the member's outbox or mirrors. */
xpd_rows_at_t xpd_proxy_rows(const xpd_proxy_t *proxy, char *at);
/* It may only have begun, until xpd_proxy_settle(). Call that even after a failure. */
xpd_status_t xpd_proxy_copy(xpd_proxy_t *proxy, xpd_rows_at_t to, xpd_rows_at_t from, size_t bytes);
/* Gives `status`, unless that is good and a copy has failed. */
xpd_status_t xpd_proxy_settle(xpd_proxy_t *proxy, xpd_status_t status);

/* flags.c. Stand-ins have the vranks from 1 on. */
static inline uint32_t xpd_proxy_slot(const xpd_proxy_t *proxy, uint64_t epoch)
{
    return (uint32_t)(epoch % proxy->member->view.shape.depth);
}

/* Takes up the flags and acknowledgements that an earlier daemon has left. */
void xpd_proxy_recover(const xpd_proxy_t *proxy);
/* Whether a stand-in's parcel is up. The member may then be reading it. */
bool xpd_proxy_has_raised(const xpd_proxy_t *proxy, uint64_t epoch, uint32_t vrank);
/* Begins an empty parcel that agrees with the member's header. */
xpd_inbox_t *xpd_proxy_echo(const xpd_proxy_t *proxy, uint64_t epoch, uint32_t vrank,
                            const xpd_header_t *header);
void xpd_proxy_raise(const xpd_proxy_t *proxy, uint64_t epoch, uint32_t vrank);
/* Whether the member may overwrite what it has published, and the call that lets it. */
bool xpd_proxy_has_released(const xpd_proxy_t *proxy, uint64_t epoch);
void xpd_proxy_release(const xpd_proxy_t *proxy, uint64_t epoch);

#endif
