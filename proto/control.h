/*
 * A rank's control page: host memory that its library, its kernels and the daemon all use. It
 * holds the rank's progress, its status, its abort word, its job ring and its marks.
 */
#ifndef XPD_PROTO_CONTROL_H
#define XPD_PROTO_CONTROL_H

#include "proto/job.h"

/* While one job waits, fewer than this many can overtake it: three per operation in flight. */
#define XPD_RING_CELLS 64
#define XPD_CAUSE_BYTES 512

enum {
    XPD_FAULT_ABORTED = 1,   /* The cause is in the control page, or known to the library. */
    XPD_FAULT_MISMATCH = 2,  /* values: a rank, its signature and origin, then ours. */
    XPD_FAULT_BAD_ID = 3,    /* values: token, choice, id, experts. */
    XPD_FAULT_CAPACITY = 4,  /* values: rows needed, capacity, layout. */
    XPD_FAULT_SEND_SIZE = 5, /* values: the other rank, which of its sends, its bytes, then ours. */
    XPD_FAULT_MASKED = 6,    /* values: a rank that has masked this one. */
    XPD_FAULT_OUTGROWN = 7,  /* values: the local experts of a captured job, then the rank's. */
    XPD_FAULT_DROPPED = 8,   /* values: a rank that had no room for rows of this one's. */
    XPD_FAULT_TOKENS = 9     /* values: a rank, its tokens, and this call's max_tokens. */
};

/* What a kernel reports. `status` is stored last, with release. */
typedef struct {
    uint32_t status;
    uint32_t kind;
    uint64_t epoch;
    int64_t values[7];
} xpd_fault_t;

XPD_INLINE int64_t xpd_two_words(uint32_t low, uint32_t high)
{
    return (int64_t)((uint64_t)high << 32 | low);
}

XPD_INLINE xpd_fault_t xpd_mismatch(uint64_t epoch, uint32_t source, xpd_signature_t theirs,
                                    uint64_t their_origin, xpd_signature_t ours, uint64_t origin)
{
    bool masked = theirs.operation == XPD_OPERATION_MASKED;
    xpd_fault_t fault = {(uint32_t)(masked ? XPD_ERR_RANK_LOST : XPD_ERR_MISMATCH),
                         (uint32_t)(masked ? XPD_FAULT_MASKED : XPD_FAULT_MISMATCH),
                         epoch,
                         {source, xpd_two_words(theirs.operation, theirs.shape),
                          xpd_two_words(theirs.side, (uint32_t)theirs.tag), (int64_t)their_origin,
                          xpd_two_words(ours.operation, ours.shape),
                          xpd_two_words(ours.side, (uint32_t)ours.tag), (int64_t)origin}};
    return fault;
}

/*
 * Job n, counted from 1 and wrapping, takes cell n % XPD_RING_CELLS. The client (or its stream)
 * writes `job`, then releases `posted` = n. The daemon acquires that and copies the job before it
 * checks it. On the CPU it then writes `result` and releases `done` = n. On a GPU, `done` is in
 * the rank's GPU state instead, where the waiting stream sees it sooner.
 */
typedef struct {
    alignas(64) xpd_job_t job;
    uint32_t posted;
    uint64_t posted_ns; /* By the rank's clock: its GPU's, or the node's. */
    alignas(64) uint32_t done;
    xpd_fault_t result;
} xpd_ring_cell_t;

/* The job after `sequence`. It skips 0, because 0 means "no job". */
XPD_INLINE uint32_t xpd_next_sequence(uint32_t sequence)
{
    return sequence + 1 ? sequence + 1 : 1;
}

#define XPD_MARKS 4096
#define XPD_MARK_LABEL_BITS 8

/* Mark n, counted from 1 and wrapping, takes place n % XPD_MARKS. `sequence` = n is stored last. */
typedef struct {
    alignas(16) uint64_t ns;
    uint32_t tag, sequence;
} xpd_mark_t;

/* Labels count from 1, and 0 is none. `number` counts the marks with that label, and wraps. */
XPD_INLINE uint32_t xpd_mark_tag(uint32_t label, uint32_t number)
{
    return number << XPD_MARK_LABEL_BITS | label;
}

/* How a collect finds the epoch of its publish. */
typedef struct {
    uint64_t handle, epoch;
    uint32_t ticket;
} xpd_stub_t;

/* What a daemon executor leaves for its successor. `sequence` is released after the rest. */
typedef struct {
    uint32_t sequence; /* The last job taken. */
    uint64_t epochs[XPD_RING_CELLS];
    xpd_stub_t stubs[XPD_MAX_DEPTH];
} xpd_recovery_t;

/* Which nodes a group has, for a successor that must go on without some of them. */
typedef struct {
    uint16_t node_of[XPD_MAX_RANKS]; /* By rank. This node is 0. */
    struct {
        uint64_t share, revision, rdma;
    } nodes[XPD_MAX_RANKS];
} xpd_roster_t;

/* Who is lost, under either policy. The daemon writes it. */
typedef struct {
    /* By rank: the first epoch that cannot count on it, or 0. Once set, it only falls. */
    uint64_t from[XPD_MAX_RANKS];
    /* These only under the mask policy. */
    uint8_t departed[XPD_MAX_RANKS];
    xpd_roster_t roster;
} xpd_masks_t;

XPD_INLINE bool xpd_lacks(uint64_t masked_from, uint64_t epoch)
{
    return masked_from && epoch >= masked_from;
}

typedef struct {
    /* By slot: the rank's position. Kernels release it after its copies on the boards. */
    alignas(64) uint64_t progress[XPD_MAX_DEPTH];
    /* If the rank has not published this epoch, it is waiting for its slot. */
    alignas(64) uint64_t held_epoch;
    /* The last epoch whose collect writes its neighbours' rows. It is stored before the flags. */
    uint64_t pushing_epoch;

    alignas(64) xpd_fault_t failure; /* Sticky. */
    alignas(64) xpd_fault_t skipped; /* Cleared by the library when it has reported it. */

    /*
     * If nonzero, a wait in this epoch or a later one gives up. Earlier ones can still finish,
     * because the lost rank had published them. Released after `cause_status` and `cause`.
     */
    alignas(64) uint64_t abort_from;
    /*
     * What `abort_from` is about to become. The daemon sets it for all ranks before any of them may
     * overwrite what another is reading. So a collect that still finds it clear has read no such
     * rows.
     */
    uint64_t ending_from;
    uint32_t cause_status;
    char cause[XPD_CAUSE_BYTES];

    /* Bumped after posting a job or freeing a slot. The rank's executor sleeps on it. */
    alignas(64) uint32_t doorbell;
    xpd_ring_cell_t cells[XPD_RING_CELLS];

    char labels[XPD_MAX_LABELS][XPD_MAX_NAME + 1]; /* Each is written before its first mark. */
    xpd_mark_t marks[XPD_MARKS];

    alignas(64) xpd_recovery_t recovery;
    uint32_t lanes; /* That the daemon cuts the rank's chunks for, on TCP. */
    xpd_masks_t masks;

    /*
     * Each changes now and then: the first while the rank is in a long wait, and the second while
     * the daemon watches it. So the library can tell when the daemon cannot enforce a timeout.
     */
    alignas(64) uint32_t waited;
    uint32_t looked;
} xpd_control_t;

/* Whether the rank's collect must look at `ending_from`, once it has read everything. */
XPD_INLINE bool xpd_may_be_overwritten(const xpd_shape_t *shape, const xpd_job_t *job)
{
    return xpd_masks(shape) || xpd_job_lends(job);
}

#ifndef __CUDACC__
/* The last epoch that the rank has published. */
uint64_t xpd_published(const xpd_control_t *control);

/* Records the fault's message as this thread's error, and returns its status. */
xpd_status_t xpd_fault_explain(const xpd_fault_t *fault, uint32_t rank);

/* Whether it is a disagreement that every rank would find, given the time. */
bool xpd_fault_is_mutual(const xpd_fault_t *fault);

/* Makes the rank's failure sticky, unless it has one. */
void xpd_control_fail(xpd_control_t *control, const xpd_fault_t *fault);
/* Ends waits from epoch `from` on. The daemon and the library both do this, so it only lowers. */
void xpd_control_abort(xpd_control_t *control, uint64_t from);
/* Sets `ending_from`, ahead of that. */
void xpd_control_warn(xpd_control_t *control, uint64_t from);
void xpd_control_ring(xpd_control_t *control);
#endif

#endif
