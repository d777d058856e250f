/*
 * Messages on the daemon's socket. Each is a header and a body, and may carry one descriptor.
 * A body may be short of its struct, whose rest is then zeros.
 *
 *   client                daemon
 *   SHARDS          ->    any number of times: a pool's name, in a join
 *                   <-    SHARDS, in a region's `count`, or 0 if it knows no such pool
 *   JOIN            ->
 *                   <-    TRIAL, once every rank has asked: one for each other GPU of its node's
 *   TRIAL           ->    how that went
 *                   <-    WELCOME, then its REGIONs
 *   READY           ->
 *                   <-    READY, once every rank has mapped its regions
 *   ALLOC           ->    perhaps with a region of the client's own, which is then that buffer
 *                   <-    REGION
 *   AREA            ->
 *                   <-    WELCOME, then the REGIONs of the in-place areas
 *   TIMING          ->
 *                   <-    TIMING
 *   MASK            ->
 *                   <-    MASK
 *   FREE, GOODBYE   ->    (no reply)
 *
 * A rank whose daemon has gone resumes with the next one:
 *
 *   JOIN            ->    with its ticket, then a REGION for each that it kept, and each buffer
 *                   <-    READY, once every rank has come back
 *
 * A readmit is a further JOIN, answered like the first. After WELCOME the client sends READY, or
 * ERROR if it cannot map the regions. The rank changes generation at the daemon's READY.
 *
 * ERROR can take the place of any reply.
 */
#ifndef XPD_PROTO_MESSAGE_H
#define XPD_PROTO_MESSAGE_H

#include "base/error.h"
#include "proto/plan.h"
#include "proto/pool.h"

#include <sys/un.h>

/* message.c */
#define XPD_DEFAULT_SOCKET "/run/expertd/expertd.sock"
#define XPD_DEFAULT_ADDRESS "127.0.0.1:7410"
#define XPD_TICKET_BYTES 256

typedef enum {
    XPD_MESSAGE_ERROR = 1,
    XPD_MESSAGE_JOIN = 2,
    XPD_MESSAGE_WELCOME = 3,
    XPD_MESSAGE_REGION = 4,
    XPD_MESSAGE_READY = 5,
    XPD_MESSAGE_ALLOC = 6,
    XPD_MESSAGE_FREE = 7,
    XPD_MESSAGE_GOODBYE = 8,
    XPD_MESSAGE_TIMING = 9,
    XPD_MESSAGE_MASK = 10,
    XPD_MESSAGE_TRIAL = 11,
    XPD_MESSAGE_AREA = 12,
    XPD_MESSAGE_SHARDS = 13
} xpd_message_type_t;

typedef struct {
    uint32_t magic;
    uint16_t version, type;
    uint32_t bytes;
} xpd_message_header_t;

/* ERROR, a client's TRIAL, and GOODBYE, where XPD_OK means that the rank chose to leave. */
typedef struct {
    uint32_t status;
    char text[XPD_MESSAGE_BYTES];
} xpd_report_t;

typedef struct {
    char name[XPD_MAX_NAME + 1];
    xpd_shape_t shape;
    uint32_t rank, sms, join_timeout_ms, timeout_ms;
    xpd_uuid_t gpu;
    int32_t placement[XPD_MAX_EXPERTS];
    char label[XPD_MAX_NAME + 1];
    uint32_t pid;
    uint32_t regions;                 /* How many REGION messages follow. */
    uint8_t ticket[XPD_TICKET_BYTES]; /* All zeros, unless it resumes. */
    char secret[XPD_MAX_SECRET + 1];
    char job[XPD_MAX_NAME + 1]; /* Empty if none was given. */
    /* At a readmit, one rank lists those that get no replacement. Its node holds their places. */
    uint8_t absent[XPD_MAX_RANKS];
    uint32_t mask_after_ms;
    uint32_t sent_ms;    /* Unless 0: the Unix time from which its join timeout counts. It wraps. */
    uint64_t area_bytes; /* If it resumes or readmits: of an area reserved after its join. */
    xpd_pool_join_t pool;
} xpd_join_t;

/* The daemon's READY. */
typedef struct {
    uint32_t grace_ms; /* How long to wait for its successor. */
    uint8_t ticket[XPD_TICKET_BYTES];
} xpd_ready_t;

typedef struct {
    uint32_t sms;
    uint32_t regions; /* How many REGION messages follow. */
    uint32_t spins;   /* The node has cores to spare, so the library may poll before it sleeps. */
    uint32_t threads; /* A CPU rank's. Its copies take turns with its steps, so they get as many. */
    xpd_extents_t extents;
    xpd_plan_t plan;
    uint32_t window_memory; /* Also of the rank's own in-place area, which is a kept region. */
    char warning[XPD_MESSAGE_BYTES];
} xpd_welcome_t;

typedef enum {
    XPD_ROLE_CONTROL,
    XPD_ROLE_STATE,
    XPD_ROLE_HOST_BOARD,
    XPD_ROLE_OUTBOX,
    XPD_ROLE_RECORDS,
    XPD_ROLE_WINDOW, /* One for each of the node's ranks, in order; likewise the next three. */
    XPD_ROLE_BOARD,
    XPD_ROLE_MIRRORS,
    XPD_ROLE_AREA,
    XPD_ROLE_IMAGE = XPD_KERNEL_ROLES,
    XPD_ROLE_BUFFER = XPD_ROLE_IMAGE + XPD_IMAGES
} xpd_role_t;

/* REGION. ALLOC and AREA use only `bytes`, FREE and MASK `index`, and TRIAL both. */
typedef struct {
    uint32_t role, memory;
    uint32_t index, count; /* Its place in its mapping, or a buffer's number. */
    uint32_t writable;
    /* Not to be mapped, but handed to the daemon's successor. `index` is 0, or its rank + 1. */
    uint32_t kept;
    uint64_t bytes;
    uint32_t clients_own; /* A buffer that the client has made, and that no quota counts. */
} xpd_region_t;

typedef struct {
    xpd_message_type_t type;
    uint32_t version;
    int fd; /* -1 if none came. The receiver closes it. */
    union {
        xpd_report_t report;
        xpd_join_t join;
        xpd_welcome_t welcome;
        xpd_ready_t ready;
        xpd_region_t region;
        xpd_timing_t timing;
    };
} xpd_message_t;

xpd_status_t xpd_socket_address(const char *path, struct sockaddr_un *address);

/* Both return XPD_ERR_SYSTEM once the other side has gone. `fd` may be -1. */
xpd_status_t xpd_send(int socket, xpd_message_type_t type, const void *body, size_t bytes, int fd);
xpd_status_t xpd_receive(int socket, xpd_message_t *message);

xpd_status_t xpd_send_report(int socket, xpd_message_type_t type, xpd_status_t status,
                             const char *text);

/*
 * absence.c
 * A daemon that is told to stop leaves a file beside each socket, whose time of modification says
 * until when its successor is worth waiting for. Clients need no connection to read that.
 */
xpd_status_t xpd_absence_begin(const char *socket, int64_t ns);
void xpd_absence_end(const char *socket);
/* By xpd_now_ns(). It is in the past if no successor is expected. */
int64_t xpd_absence_deadline(const char *socket);

#endif
