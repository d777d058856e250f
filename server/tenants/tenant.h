/* A tenant: one socket, with its own names of groups, and what may be done through it. */
#ifndef XPD_SERVER_TENANTS_TENANT_H
#define XPD_SERVER_TENANTS_TENANT_H

#include "proto/message.h"

#include <stdatomic.h>

#define XPD_MAX_TENANTS 64 /* With the default one. */
#define XPD_MAX_USERS 32
#define XPD_DIGEST_BYTES 32

typedef enum { XPD_QUOTA_MEMORY, XPD_QUOTA_GROUPS, XPD_QUOTA_CONNECTIONS, XPD_QUOTAS } xpd_quota_t;
extern const char *const xpd_quota_names[XPD_QUOTAS];

/* Only the atomic fields change once the daemon serves. */
typedef struct {
    const char *name, *socket;
    bool checks_users; /* Then the socket's mode lets everyone through to that check. */
    bool any_user, any_gpu;
    uint32_t user_count, gpu_count;
    uint32_t users[XPD_MAX_USERS];
    const char *gpus[XPD_MAX_GPUS];
    int32_t top_level;           /* An xpd_level_t. */
    uint64_t limits[XPD_QUOTAS]; /* 0 for none. */
    _Atomic uint64_t used[XPD_QUOTAS], refusals[XPD_QUOTAS];
    atomic_uint leaving; /* Connections that have hung up, and are still being cleared away. */
} xpd_tenant_t;

/* The first is the default one, on --socket. */
extern xpd_tenant_t xpd_tenants[XPD_MAX_TENANTS];
extern uint32_t xpd_tenant_count;

/* list.c: reads --tenants, which may be NULL, in place. */
xpd_status_t xpd_tenants_parse(char *list, const char *default_socket);

/* access.c */
xpd_status_t xpd_tenant_check_user(const xpd_tenant_t *tenant, int socket);
/* Puts the tenant's name before a group's or a pool's. */
xpd_status_t xpd_tenant_qualify(const xpd_tenant_t *tenant, char name[XPD_MAX_NAME + 1]);
/*
 * Checks a request against the tenant's rights, and qualifies its name.
 * Ranks belong together only if their digests are equal. Wipes the secret, and names a job after
 * it if there is none.
 */
xpd_status_t xpd_tenant_admit(const xpd_tenant_t *tenant, xpd_join_t *join,
                              uint8_t digest[XPD_DIGEST_BYTES]);

/* quotas.c. `what` ends the sentence "... cannot have". */
xpd_status_t xpd_quota_take(xpd_tenant_t *tenant, xpd_quota_t quota, uint64_t amount,
                            const char *what);
void xpd_quota_return(xpd_tenant_t *tenant, xpd_quota_t quota, uint64_t amount);

typedef struct {
    uint64_t bytes, host_bytes; /* The second is part of the first. */
} xpd_charge_t;

/* Against the tenant's quota, and unless the memory `exists` already, against the machine's. */
xpd_status_t xpd_memory_take(xpd_tenant_t *tenant, xpd_charge_t charge, bool exists,
                             const char *what);
void xpd_memory_return(xpd_tenant_t *tenant, xpd_charge_t charge);

/* Waits a little for those that are leaving, so that a client can join again at once. */
void xpd_quotas_settle(const xpd_tenant_t *tenant);

#endif
