/* The library's side of a group, and what its files call in each other. */
#ifndef XPD_CLIENT_LIB_GROUP_H
#define XPD_CLIENT_LIB_GROUP_H

#include "base/region.h"
#include "base/wait.h"
#include "proto/collective.h"
#include "proto/control.h"
#include "proto/handle.h"
#include "proto/message.h"

#include <pthread.h>
#include <stdatomic.h>

/* How often a waiting thread calls `interrupted`. */
#define XPD_POLL_NS (50 * XPD_MS)
/* The daemon's own deadlines come first, because it can name the ranks that are missing. */
#define XPD_DAEMON_MARGIN_NS (2 * XPD_SECOND)
#define XPD_DEFAULT_JOIN_TIMEOUT_MS 120000
#define XPD_MAX_STAGINGS 256
#define XPD_STAGING_ALIGNMENT 256

/* One of the two arrays of a handle that grow with its calls. */
typedef struct {
    uint64_t address, bytes;
} xpd_handle_array_t;

typedef struct {
    _Atomic uint64_t id;  /* 0 while free. */
    atomic_bool complete; /* Its latest dispatch has been collected. */
    uint64_t memory;      /* The kernels' head, then room for its runs. */
    xpd_handle_array_t sent, received;
    /* Of its dispatch. */
    uint32_t generation, tokens, max_tokens, max_received, most_tokens, experts, top_k, hidden,
        dtype;
    uint32_t layout, capacity;
    uint32_t lines; /* XPD_JOB_LINES, or 0. */
    bool weighted;
    uint32_t combined; /* Under node folding: 0, or 1 + whether its combines send weights. */
    /* The capture that it was last used in (0 for none), and that one's clock at the time. */
    uint64_t capture, last_use;
} xpd_handle_record_t;

/* An operation between its halves. */
typedef struct {
    _Atomic uint64_t id; /* 0 while there is none. */
    atomic_flag in_use;  /* A thread is counting or collecting it. */
    xpd_job_t job;
    xpd_handle_record_t *handle;
    void *stream, *event; /* Where its latest half was queued, and the point after that. */
    uint64_t capture;
    bool counted;
    bool collected;  /* On a GPU, and no later operation has taken its slot yet. */
    bool bounded;    /* The caller has stated its max_tokens. */
    int32_t *counts; /* What its count has written: by local expert, and then by source. */
} xpd_pending_t;

/* `bytes` is released after `base`, and is 0 while the number is free. */
typedef struct {
    _Atomic uint64_t base, bytes;
    int fd;
    bool clients_own;
} xpd_buffer_range_t;

/* A region for the daemon's successor. */
typedef struct {
    xpd_region_t region;
    int fd;
} xpd_kept_t;

/* What the daemon sends a rank for one generation of its group. */
typedef struct {
    xpd_mapping_t mappings[XPD_ROLE_BUFFER];
    xpd_kept_t *kept;
    uint32_t kept_count;
} xpd_regions_t;

typedef struct {
    atomic_flag in_use;
    void *stream;
    char *memory;
    uint64_t bytes, touched;
} xpd_staging_t;

/* What the watcher last saw of the control page, and how long the rank has waited unwatched. */
typedef struct {
    uint64_t published;
    uint32_t waited, looked;
    int64_t checked_at, ns;
} xpd_silence_t;

/* The point after the last job of a GPU group that collects in order. */
typedef struct {
    void *stream, *event; /* The event is that of the job's slot, or NULL before the first. */
    uint64_t capture;
} xpd_chain_t;

/* The rank's in-place area. */
typedef struct {
    xpd_memory_t memory;
    _Atomic uint64_t address; /* 0 unless the caller has it mapped. */
} xpd_area_t;

/* A call to a pool that has more tokens than one request, between its halves. */
typedef struct {
    xpd_job_t job;
    _Atomic xpd_operation_t first; /* Its first request, or 0 if there is no such call. */
} xpd_long_run_t;

struct xpd_group {
    xpd_group_t *next; /* In the process's list of connections. */
    xpd_extents_t extents;
    uint32_t rank, sms;
    char warning[XPD_MESSAGE_BYTES];
    uint32_t generation; /* Readmits so far. */
    int32_t local_experts[XPD_MAX_EXPERTS];
    int (*interrupted)(void *);
    void *context;
    bool spins;       /* Whether there are cores to spare. */
    uint32_t threads; /* The most for a copy on the CPU. */

    atomic_int socket; /* -1 when not connected, as in a forked child. */
    char socket_path[sizeof(struct sockaddr_un)];
    pthread_mutex_t send_lock, request_lock;
    pthread_t watcher;
    bool watched;
    atomic_bool said_goodbye;
    _Atomic int64_t join_deadline; /* While it joins or readmits. Else 0. */
    uint32_t timeout_ms;
    xpd_silence_t silence;

    /* For going on with the daemon's successor. */
    xpd_join_t request;
    int64_t grace_ns;
    uint32_t join_timeout_ms;        /* As first asked for. */
    pthread_mutex_t descriptor_lock; /* Keeps a buffer's open while it is handed over. */
    atomic_int next_socket;
    atomic_bool away; /* Set under `request_lock`. */
    atomic_uint reconnections;

    /* A failure that the library itself found. */
    atomic_flag giving_up;
    atomic_bool warned; /* It told the daemon first, which may have failed it in other words. */
    _Atomic xpd_status_t own_status;
    char own_cause[XPD_MESSAGE_BYTES];

    /* A refused call, which the rank must not skip. */
    atomic_bool awaits_retry;
    char refusal[XPD_MESSAGE_BYTES];

    const xpd_gpu_t *gpu; /* NULL on the CPU. */
    void *idle_stream;
    xpd_launcher_t launcher;
    xpd_chain_t chain;
    xpd_regions_t regions;
    xpd_area_t area;
    xpd_control_t *control;
    _Atomic uint32_t sequence; /* The last job put on the ring from the host. */

    /* Whoever holds `publishing` owns the rest of this block. */
    atomic_flag publishing;
    uint64_t clocks[2]; /* Operations published eagerly, and into captures. */
    xpd_handle_record_t *handles;
    uint32_t handle_count, next_handle;
    bool self_contained_graphs;
    xpd_pending_t pending[XPD_MAX_DEPTH]; /* By ticket. */
    xpd_mapping_t counts; /* Those of all of them. Kernels write this host memory. */
    uint64_t bare_handle; /* Serves every collective: each ends before the next is published. */
    xpd_move_t *moves;    /* Where an exchange's table is made. */
    size_t move_room;
    xpd_long_run_t long_run;
    xpd_handle_t batch; /* A server's last. */

    _Atomic uint32_t label_count; /* Released after the label, under `request_lock`. */
    _Atomic uint32_t marks,
        spans[1 + XPD_MAX_LABELS]; /* On the CPU: counts; the second by label. */

    _Atomic uint32_t buffer_count; /* The highest number yet. */
    xpd_buffer_range_t buffers[XPD_MAX_BUFFERS];
    xpd_staging_t stagings[XPD_MAX_STAGINGS];
};

static inline uint32_t xpd_pool_role(const xpd_group_t *group)
{
    return group->request.pool.role;
}

/* A call's hold on `publishing`, for operations in a row. */
typedef struct {
    xpd_group_t *group;
    void *stream;
    int32_t *lacking; /* Each operation writes it, and masks only grow. */
    int32_t tag;
    uint32_t role; /* In a pool, that the call needs. */
    bool goes_on; /* With a call that has begun, so it is too late to report an earlier one's fault.
                   */
    uint64_t capture; /* This and the rest start as 0. */
    int entered;
    bool sent;
} xpd_turn_t;

/* structs.c */
/* Copies a size-versioned struct, zeroing what it lacks and refusing set fields past ours. */
xpd_status_t xpd_read_struct(const char *name, const void *from, void *to, size_t bytes);
#define XPD_READ_STRUCT(from, to) xpd_read_struct(#from, from, to, sizeof *(to))
/* Fills a size-versioned struct of the caller's, all but its size. */
xpd_status_t xpd_write_struct(const char *name, void *to, const void *from, size_t bytes);
#define XPD_NEED(pointer) ((pointer) ? XPD_OK : xpd_fail(XPD_ERR_INVALID, #pointer " is NULL"))
/* Puts in the job what a call states of its shape, and leaves the rest 0. `shape` may be NULL. */
xpd_status_t xpd_read_call_shape(const xpd_call_shape_t *shape, xpd_job_t *job);
#define XPD_UNSTATED_DTYPE UINT32_MAX
/* A number that no other handle or operation in the process has had. */
uint64_t xpd_unique(void);

/* config.c */
/* From the group's request. */
void xpd_list_local_experts(xpd_group_t *group);
xpd_status_t xpd_make_request(const xpd_config_t *config, xpd_join_t *join);
const char *xpd_socket_path(const xpd_config_t *config);

/* join.c */
/* Without `group`, it only waits until it can give `pool` its number of shards. */
xpd_status_t xpd_enter(const xpd_config_t *config, xpd_pool_join_t *pool, xpd_group_t **group);

/* dispatch.c and combine.c: each puts a caller's struct in a job. */
xpd_status_t xpd_read_dispatch_in(const xpd_group_t *group, const xpd_dispatch_in_t *in,
                                  xpd_job_t *job, xpd_handle_t *repeat);
xpd_status_t xpd_read_dispatch_out(const xpd_group_t *group, const xpd_dispatch_out_t *out,
                                   xpd_job_t *job);
xpd_status_t xpd_read_combine_out(const xpd_combine_out_t *out, xpd_job_t *job);

/* connection.c */
/* Makes a socket that a forked child closes, as `*place`, and returns it or -1. */
int xpd_open_socket(xpd_group_t *group, atomic_int *place);
void xpd_close_socket(atomic_int *place);
/* Leaves the system's cause in errno. */
xpd_status_t xpd_dial(int socket, const char *path);
/* With 0, sends and connects may block for any time. */
void xpd_limit_sends(int socket, int64_t ns);
xpd_status_t xpd_tell(xpd_group_t *group, xpd_message_type_t type, const void *body, size_t bytes);
xpd_status_t xpd_hand_over(xpd_group_t *group, xpd_message_type_t type, const void *body,
                           size_t bytes, int fd);
void xpd_say_goodbye(xpd_group_t *group, xpd_status_t status, const char *text);
void xpd_disconnect(xpd_group_t *group);

/* replies.c */
/* Waits for a daemon's successor, if one is expected. */
xpd_status_t xpd_reach_daemon(xpd_group_t *group, const char *path);
/* Waits for a message of this type. An ERROR becomes the result. */
xpd_status_t xpd_hear(xpd_group_t *group, xpd_message_type_t type, xpd_message_t *message);

/* regions.c */
/* Reads all `count` REGION messages even if one cannot be mapped, unless the connection fails. */
xpd_status_t xpd_regions_receive(xpd_group_t *group, uint32_t count, xpd_regions_t *regions);
/* The descriptor of the rank's own region of that role, or -1. */
int xpd_regions_kept(const xpd_regions_t *regions, xpd_role_t role);
void xpd_take_welcome(xpd_group_t *group, const xpd_welcome_t *welcome);
void xpd_regions_close(xpd_regions_t *regions);
/* Gives the kernels the addresses of the group's regions. Needs its first handles. */
xpd_status_t xpd_regions_show(xpd_group_t *group);

/* watcher.c */
void xpd_take_ticket(xpd_group_t *group, const xpd_ready_t *ready);
xpd_status_t xpd_watch(xpd_group_t *group);
/* Runs `ask` under `request_lock`, and again with the daemon's successor if the daemon goes. */
xpd_status_t xpd_request(xpd_group_t *group, xpd_status_t (*ask)(xpd_group_t *, void *),
                         void *context);

/* failure.c */
/* For a fault that the rank goes on after. */
xpd_status_t xpd_explain_skipped(const xpd_group_t *group, const xpd_fault_t *fault);
/* Makes the thread's error the rank's failure, unless it has one, and returns the failure. */
xpd_status_t xpd_give_up(xpd_group_t *group, xpd_status_t status);
/* The sticky failure, or the refusal of a group that is NULL or a parent process's. */
xpd_status_t xpd_failure(xpd_group_t *group);
/* The same, but also fails if the group cannot finish another operation. */
xpd_status_t xpd_failure_ahead(xpd_group_t *group);
/* For a thread that waits, every XPD_POLL_NS. */
xpd_status_t xpd_poll_interrupt(xpd_group_t *group);
/* For the watcher, often. Fails a rank that has waited out its timeout for a silent daemon. */
void xpd_check_silence(xpd_group_t *group);
/* Needs the GPU to be current. */
xpd_status_t xpd_await_stream(xpd_group_t *group, void *stream);

/* refusals.c */
/* Gives a publishing call's result. After a refusal, the rank then awaits xpd_retry(). */
xpd_status_t xpd_end_call(xpd_group_t *group, xpd_status_t status);
/* Refuses a call that would skip a refused one, or that follows a GPU's unreported bad input. */
xpd_status_t xpd_check_step(xpd_group_t *group);
/* Whether the call with that result ran, or was queued. */
bool xpd_went(const xpd_group_t *group, xpd_status_t status);

/* buffers.c */
/* Adds one of the library's own, which goes with the group. */
xpd_status_t xpd_buffer_add(xpd_group_t *group, size_t bytes, void **memory);
xpd_status_t xpd_buffer_remove(void *memory, bool own);
/* Refers to the bytes if they lie in one buffer of the group, and gives 0 otherwise. */
uint64_t xpd_buffer_reference(const xpd_group_t *group, uint64_t address, uint64_t bytes);
/* Makes it a job in place, on those rows. */
xpd_status_t xpd_put_in_place(const xpd_group_t *group, const void *rows, xpd_job_t *job);
/* After a readmit: puts the new in-place area where the caller has the old, with its contents. */
xpd_status_t xpd_area_follow(xpd_group_t *group, xpd_memory_t memory);
/* Frees the library's buffers, and leaves the caller's mapped. */
void xpd_buffers_detach(const xpd_group_t *group);

/* handles.c */
/* The new ones suit calls of `max_tokens`, or with 0 the group's. */
xpd_status_t xpd_handles_grow(xpd_group_t *group, uint32_t max_tokens);
/* Points the job at the handle's arrays, which it first makes large enough. */
xpd_status_t xpd_handle_fit(xpd_group_t *group, xpd_handle_record_t *handle, xpd_job_t *job);
/* Gives a handle that no kernel can still be using. It stays free until it gets an id. */
xpd_status_t xpd_handle_take(xpd_group_t *group, uint64_t capture, uint32_t max_tokens,
                             xpd_handle_record_t **handle);
xpd_status_t xpd_handle_find(const xpd_group_t *group, xpd_handle_t id,
                             xpd_handle_record_t **handle);
xpd_status_t xpd_handle_check_capture(const xpd_group_t *group, const xpd_handle_record_t *handle,
                                      uint64_t capture);
/* Notes that an operation was published with the handle, and gives a free one its id. */
xpd_handle_t xpd_handle_use(xpd_group_t *group, xpd_handle_record_t *handle, uint64_t capture,
                            bool taken);

/* staging.c */
/* Borrows memory that the daemon reaches, for a call on `stream` that `fills` its first bytes. */
xpd_status_t xpd_staging_take(xpd_group_t *group, void *stream, uint64_t bytes, uint64_t fills,
                              xpd_staging_t **staging);
void xpd_staging_return(xpd_staging_t *staging);

/* copying.c: each copies on the host, or queues that on the stream with the GPU current. */
xpd_status_t xpd_copy(const xpd_group_t *group, void *to, const void *from, size_t bytes,
                      void *stream);
/* With several `columns`, each `capacity` rows lie as that many arrays. Only the CPU has those. */
xpd_status_t xpd_copy_runs(xpd_group_t *group, xpd_runs_copy_t *runs, uint64_t columns,
                           uint64_t capacity, void *stream);

/* submit.c */
/* Only the CPU's ids can be seen from here. A GPU kernel reports bad ones itself. */
xpd_status_t xpd_check_ids(const xpd_group_t *group, const xpd_job_t *job);
/* Refuses what xpd_submit() would. */
xpd_status_t xpd_vet(const xpd_group_t *group, xpd_job_t job);
/*
 * Checks a job and runs it, or queues it on the stream. After a half, it records the event of the
 * job's slot. Needs the GPU to be current.
 */
xpd_status_t xpd_submit(xpd_group_t *group, xpd_job_t job, void *stream);

/* operations.c */
xpd_status_t xpd_check_stream(const xpd_group_t *group, const void *stream);
/* Undoes xpd_gpu_enter(), and makes a CUDA error the rank's failure. */
xpd_status_t xpd_exit_gpu(xpd_group_t *group, int entered, xpd_status_t status);
/* Publishes a job, or runs it whole if `operation` is NULL. A `*handle` of 0 asks for a new one. */
xpd_status_t xpd_publish(xpd_group_t *group, xpd_job_t *job, void *stream, xpd_handle_t *handle,
                         xpd_operation_t *operation);
/* Refuses unless that many operations can be published. Makes the GPU current until the end. */
xpd_status_t xpd_turn_begin(xpd_turn_t *turn, uint64_t operations);
/* As xpd_publish(), within a turn. */
xpd_status_t xpd_turn_publish(const xpd_turn_t *turn, xpd_job_t *job, xpd_handle_t *handle,
                              xpd_operation_t *operation);
/* Runs a collective's job whole. */
xpd_status_t xpd_turn_run(xpd_turn_t *turn, xpd_job_t job);
/* Gives the call's result. An error after something was sent becomes the rank's failure. */
xpd_status_t xpd_turn_end(xpd_turn_t *turn, xpd_status_t status);
/* Holds a pending operation for one call, which ends with xpd_pending_put(). */
xpd_status_t xpd_pending_get(xpd_group_t *group, xpd_operation_t operation, uint32_t kind,
                             xpd_pending_t **pending);
void xpd_pending_put(xpd_pending_t *pending);
/* Runs a collect, or a count, after the operation's publish. */
xpd_status_t xpd_collect(xpd_group_t *group, xpd_pending_t *pending, xpd_job_t *job, void *stream);

#endif
