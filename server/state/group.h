/* A group and its members. groups/groups.h says which thread may change what. */
#ifndef XPD_SERVER_STATE_GROUP_H
#define XPD_SERVER_STATE_GROUP_H

#include "proto/footprint.h"
#include "server/peers/peer.h"
#include "server/tenants/tenant.h"

#include <stdatomic.h>
#include <stdint.h>

/*
 * A ticket: what a daemon's successor needs, beside a rank's request and regions, to take a running
 * group over. Every rank keeps one without reading it.
 */
typedef struct {
    uint32_t given; /* Never 0. */
    uint32_t executor, host_windows, direct;
    uint64_t share, revision, key;
} xpd_ticket_t;

/* group.c */
typedef enum {
    XPD_STAGE_GATHERING, /* Ranks are missing. */
    XPD_STAGE_BUILDING,  /* Members try each other's GPUs, and then one makes the memory. */
    XPD_STAGE_MAPPING,   /* Clients map it, here and on the other nodes. */
    XPD_STAGE_RUNNING
} xpd_stage_t;

typedef struct xpd_group_state xpd_group_state_t;

typedef struct {
    xpd_group_state_t *group;
    uint32_t rank;
    bool present, ready;
    bool vacant; /* It has a place here, but no process: it is masked from the start. */
    bool brings_vacancies;
    bool elsewhere;      /* It has joined on another node. */
    const char *refusal; /* Set if it turns out that it may not have its rank. */
    int wake_fd;         /* An eventfd, written when its connection's thread has work. */
    uint64_t joined_ns;
    char label[XPD_MAX_NAME + 1];
    uint32_t pid;

    uint32_t sms;
    xpd_uuid_t uuid;
    bool tried; /* Its trials of its neighbours' GPUs are over. Only its own thread sets this. */

    /* From MAPPING on. */
    uint32_t rail; /* Its daemon's RDMA rail for it. */
    const xpd_gpu_t *gpu;
    xpd_view_t view;
    int fds[XPD_MEMBER_REGIONS]; /* Open until the group runs. */
    /* The first epoch that goes on without it, or 0. Stored after the control pages' copies. */
    _Atomic uint64_t masked_from;
    /* If its process has ended and no operation has lacked it yet: the first epoch that would. */
    uint64_t exited_at;
    bool departed;       /* It is masked, and its process will not join again. */
    atomic_bool lost;    /* Under the fail policy, and while its group ran. */
    bool lives_on;       /* It is lost, but its process may still write its area. */
    atomic_bool blocked; /* Its executor holds a job that waits for another rank. */
    _Atomic uint64_t
        landed[XPD_MAX_DEPTH]; /* By slot: a remote rank's position, as far as it is here. */
    /* By slot: an epoch whose headers are here before its rows, above a count that rises with them.
     */
    _Atomic uint64_t arriving[XPD_MAX_DEPTH];
    /* By slot: when the daemon first knew of its flag. The epoch is stored last. */
    struct {
        _Atomic int64_t ns;
        _Atomic uint64_t epoch;
    } raised[XPD_MAX_DEPTH];
} xpd_member_t;

/* One of the nodes that a group spans. The first is this one, and has no peer. */
typedef struct {
    _Atomic(xpd_peer_t *) peer; /* Its daemon's successor may take its place. */
    uint64_t share, revision;
    uint32_t first_vrank, count;
    uint32_t our_vrank; /* Of this node's first rank there. */
    bool finished;      /* Nothing more can be heard of it. */

    bool direct;
    atomic_bool ready; /* Parcels can land there. Stored after `direct` and its members' rails. */
    atomic_bool gone;  /* It needs no more of them. */
    _Atomic uint64_t acknowledged[XPD_MAX_DEPTH]; /* By slot: a position of all its ranks. */
} xpd_node_t;

/* Kept until the group goes, because shippers read a node's peer without a lock. */
typedef struct xpd_past_peer {
    struct xpd_past_peer *next;
    xpd_peer_t *peer;
} xpd_past_peer_t;

/* What a group that resumes has from its ranks. */
typedef struct {
    xpd_ticket_t ticket;
    xpd_masks_t masks;        /* Under the mask policy: what its ranks' pages say. */
    int64_t ranks_give_up_at; /* When they stop waiting for a daemon. */
    int64_t vacant_at;        /* Under the mask policy: when it stops waiting for them. */
} xpd_inheritance_t;

/* Its regions on this node, which groups/memory.c makes. */
typedef struct {
    xpd_charge_t charge;
    xpd_memory_t kinds[XPD_MEMBER_REGIONS]; /* As clients map them. */
    xpd_mapping_t mappings[XPD_MEMBER_REGIONS];
    uint64_t area_bytes; /* Of in-place areas that its ranks reserved after their join. */
    int image_fds[XPD_IMAGES];
    char windows_reason[XPD_MESSAGE_BYTES];
} xpd_group_memory_t;

/* The shippers' part, if there are other nodes. */
typedef struct {
    struct xpd_shipping *shipping;
    bool direct; /* Outboxes and mirrors are in GPU memory. */
    char path_reason[XPD_MESSAGE_BYTES];
    _Atomic uint64_t released[XPD_MAX_DEPTH]; /* By slot: the least of the other nodes'. */
} xpd_group_network_t;

struct xpd_group_state {
    xpd_group_state_t *next;
    bool concerned;              /* By the peer's state that is being taken in. */
    char name[XPD_MAX_NAME + 1]; /* After its tenant's and a slash, but for the default tenant. */
    char job[XPD_MAX_NAME + 1];  /* Empty if it needs none. */
    xpd_tenant_t *tenant;
    uint8_t digest[XPD_DIGEST_BYTES];
    xpd_shape_t shape; /* As asked for; the members' views have the executor that was chosen. */
    int32_t placement[XPD_MAX_EXPERTS];
    xpd_pool_join_t pool; /* If it has a role, the name is a pool's, and there is one real rank. */
    xpd_stage_t stage;
    uint32_t present, tried, ready;
    struct xpd_share *share;
    bool resumed;            /* It ran under an earlier daemon. */
    atomic_bool handed_over; /* This daemon is stopping, and leaves it to the next. */
    xpd_inheritance_t inherited;
    bool has_namesake; /* Ranks of its name gather apart, with another digest. */
    bool retries;      /* One of its ranks has heard of an earlier mismatch under this name. */

    xpd_status_t ended;   /* XPD_OK until then. */
    xpd_status_t verdict; /* The same, but what a rank reported as it went: XPD_OK if no fault. */
    char cause[XPD_MESSAGE_BYTES];
    atomic_uint exits; /* Members that have an `exited_at`. */
    /* The daemon's own copy of the abort word. Released after `ended` and `cause`. */
    _Atomic uint64_t abort_from;

    /* From BUILDING on. */
    bool has_builder;
    uint32_t locals, node_count; /* In a pool, `nodes` goes on with one for each stand-in. */
    xpd_node_t *nodes;
    xpd_past_peer_t *past_peers;
    xpd_tables_t tables;
    uint64_t key;

    /* From MAPPING on. */
    xpd_executor_t executor; /* Before that, the last generation's if a survivor is here. */
    xpd_group_memory_t memory;
    xpd_group_network_t network;
    struct xpd_group_history *history;
    atomic_uint mask_changes;
    int64_t masked_at; /* When they last changed. */

    xpd_member_t members[]; /* By rank. */
};

static inline xpd_control_t *xpd_member_control(const xpd_member_t *member)
{
    return (xpd_control_t *)member->view.control;
}

static inline xpd_member_t *xpd_member_at(const xpd_group_state_t *group, uint32_t vrank)
{
    return (xpd_member_t *)&group->members[group->tables.rank_at[vrank]];
}

/* Where the daemon tells a local member of a remote vrank's parcel. */
static inline xpd_inbox_t *xpd_member_inbox(const xpd_member_t *member, uint32_t slot,
                                            uint32_t vrank)
{
    return member->gpu ? xpd_landed_inbox(&member->view, slot, vrank)
                       : xpd_inbox_from(&member->view, slot, member->group->tables.rank_at[vrank]);
}

/* The rail on which a local member's parcels leave for a node, and its mirrors are filled. */
static inline uint32_t xpd_rail_for(const xpd_member_t *member, const xpd_node_t *node)
{
    return node->peer->rdma ? member->rail : (uint32_t)xpd_tcp_rail(&xpd_self);
}

/* Whether a group that does not run yet is waiting for this rank. */
bool xpd_member_is_awaited(const xpd_member_t *member);

/* Whether the node has a core for each thread that the group keeps busy. */
bool xpd_group_spins(const xpd_group_state_t *group);
/* A CPU rank's share of the cores that shipping leaves. */
uint32_t xpd_group_threads(const xpd_group_state_t *group);

/* Fails with the first field in which rank `rank`'s wishes differ from the group's. */
xpd_status_t xpd_group_compare(const xpd_group_state_t *group, uint32_t rank,
                               const xpd_shape_t *shape, const int32_t *placement);

#endif
