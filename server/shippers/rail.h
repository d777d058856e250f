/*
 * A rail: one device, one worker and one thread. That thread alone touches the rail's links and
 * channels, so the data path takes no lock.
 */
#ifndef XPD_SERVER_SHIPPERS_RAIL_H
#define XPD_SERVER_SHIPPERS_RAIL_H

#include "kernels/cpu/yield.h"
#include "proto/wire.h"
#include "server/shippers/pacing.h"
#include "server/shippers/shippers.h"
#include "server/transports/ucx/library.h"

#include <pthread.h>
#include <sys/queue.h>

typedef struct xpd_rail xpd_rail_t;
typedef struct xpd_channel xpd_channel_t;
typedef struct xpd_probe xpd_probe_t;

typedef struct {
    xpd_mapping_t mapping;
    xpd_bytes_t bytes;
} xpd_probe_buffer_t;

/* A pool's message, on its way out or in. */
typedef struct xpd_mail {
    TAILQ_ENTRY(xpd_mail) link;
    xpd_peer_t *peer;
    uint64_t pipe;
    xpd_envelope_t envelope;
    xpd_payload_t *payload;
    uint64_t offset;  /* Of its next piece. */
    uint64_t missing; /* Bytes that have yet to land. */
    uint32_t references;
} xpd_mail_t;

typedef TAILQ_HEAD(xpd_mails, xpd_mail) xpd_mails_t;

typedef struct {
    bool open;
    uint64_t resets; /* The link's, as last acted on. */
    xpd_mails_t outgoing;
    xpd_mail_t *incoming; /* Some of its pieces have yet to come. */
} xpd_pipe_t;

/* The way from one rail to one of a peer's, which all groups share. */
typedef struct xpd_link {
    struct xpd_link *next;
    xpd_rail_t *rail;
    xpd_peer_t *peer;
    uint32_t far_rail;
    uint32_t streams, transfers; /* What refers to it. */
    xpd_endpoint_t endpoint;
    uint32_t connection, its_connection; /* The numbers of each side's newest endpoint. */
    int64_t open_at, backoff_ns;
    const char *last_fault;
    /* It carries only pings until one sent after `tried_at_mark` has had its receipt. */
    enum { XPD_LINK_CONNECTING, XPD_LINK_CONNECTED, XPD_LINK_TIMING, XPD_LINK_PROVEN } state;
    uint64_t tried_at_mark;
    xpd_flights_t flights;
    xpd_turns_t turns;

    uint64_t resets;     /* Raised when what was sent may be lost. */
    uint64_t its_resets; /* The peer's count, as last acted on. */
    uint64_t sent;       /* Bytes. */
    uint64_t marked;     /* Up to here, a receipt has been asked for. */
    uint64_t landed;     /* Up to here, one has come. */
    uint64_t owed_receipt;
    /* Messages whose data is still coming, oldest first. No later one's receipt may pass them. */
    TAILQ_HEAD(xpd_pulls, xpd_packet) pulls;
    int64_t heard_at, pinged_at; /* Heard: the last receipt. */

    xpd_probe_buffer_t probe_buffers[2][2]; /* By whether incoming, and whether on a GPU. */
    int64_t probed_at;                      /* 0 while it has none. */
    xpd_pipe_t pipe;
} xpd_link_t;

/* A message on its way out, or being pulled in. */
typedef struct xpd_packet {
    xpd_completion_t transfer;
    struct xpd_packet *next;
    TAILQ_ENTRY(xpd_packet) among_pulls;
    bool is_listed; /* There. */
    xpd_link_t *link;
    xpd_channel_t *channel; /* NULL if it is of no group. */
    xpd_mail_t *mail;       /* That it holds a piece of, if any. */
    uint64_t resets;        /* The link's, when it was sent. */
    int64_t left_at;        /* When one that is pulled in was sent, by our clock. */
    xpd_wire_header_t header;
} xpd_packet_t;

struct xpd_rail {
    uint32_t index;
    bool rdma;
    xpd_worker_t *worker;
    const xpd_nic_t *port; /* Of an RDMA rail; likewise the next. */
    xpd_ucx_device_t nic;
    cpu_set_t cores; /* Beside its device. */
    xpd_rail_counters_t counters;
    pthread_t thread;
    int wake_fd;
    atomic_bool asleep, stop, abandoned;
    atomic_bool stirred; /* One of `dozing` is. */
    _Atomic(xpd_channel_t *) new_channels;
    _Atomic(xpd_probe_t *) probe;
    _Atomic(xpd_mail_t *) new_mail; /* A stack, the newest first. */

    int64_t now, sweep_at, review_at;
    xpd_channel_t *channels, *dozing;
    xpd_link_t *links;
    uint32_t connections; /* Endpoints so far. A link is made anew for a peer that returns. */
    xpd_packet_t *spare_packets;
    xpd_yield_t yield; /* For the pieces that it has lately copied. */
    int64_t probed_at; /* When a probe's message last came or went. */
    int64_t mailed_at; /* Likewise, a pool's. */
    bool pipes_wait;   /* Some pipe is down or has mail, so the rail must not sleep for long. */
    bool probe_first;  /* Before the channels. */
    bool lowest_first; /* A lower level that is owed a turn has found its link at the cap. */
};

extern xpd_rail_t xpd_rails[XPD_MAX_RAILS];

/* poller.c */
void *xpd_rail_run(void *argument);

/* rail.c */
/* Any thread. Call it after the store that gives the rail work. */
void xpd_rail_wake(xpd_rail_t *rail);
/* Notes data that the rail has sent or landed. Over TCP that is a copy, as a kernel's is. */
void xpd_rail_count(xpd_rail_t *rail, xpd_level_t level, uint64_t bytes);

/* NULL is ignored. */
void xpd_mail_release(xpd_mail_t *mail);

/* pipes.c */
/* Sends a piece for each pipe that may. Returns whether it did. */
bool xpd_pipes_serve(xpd_rail_t *rail);
xpd_drop_t xpd_pipe_land(xpd_link_t *link, const xpd_wire_header_t *header, xpd_arrival_t *arrival);
/* Once the rail's thread has ended. */
void xpd_pipes_close(xpd_rail_t *rail);

/* link.c */
/* NULL for want of memory; likewise the next. */
xpd_link_t *xpd_link_to(xpd_rail_t *rail, xpd_peer_t *peer, uint32_t far_rail);
xpd_packet_t *xpd_packet_take(xpd_link_t *link, xpd_channel_t *channel);
/* Counts a stream or a probe, so that the link is opened and kept alive. */
void xpd_link_use(xpd_link_t *link);
/* Learns from a message's stamps, and returns when it was sent, by our clock. */
int64_t xpd_link_time(xpd_link_t *link, const xpd_wire_header_t *header);
/* Whether it is open and proven. Messages without data need no more. */
bool xpd_link_can_send(const xpd_link_t *link);
/* Whether the cap and priorities let `bytes` of data go now. Ask only with the data ready. */
bool xpd_link_has_room(xpd_link_t *link, xpd_level_t level, uint64_t bytes);
/* Completes the packet's header, sends it, and returns the packet in time. */
void xpd_link_send(xpd_packet_t *packet, const xpd_bytes_t *data, xpd_send_mode_t mode);
/* The same, for a worker that puts. */
void xpd_link_put(xpd_packet_t *packet, const xpd_bytes_t *data, const xpd_put_t *put);
/* The same for a message with no data, if the link is open. Returns whether it went. */
bool xpd_link_send_bare(xpd_link_t *link, const xpd_wire_header_t *header);
/* Holds receipts back for a message whose data is still coming, until xpd_link_pulled(). */
void xpd_link_expect(xpd_packet_t *packet);
/* That, for a rendezvous, which it pulls in. */
void xpd_link_pull(xpd_packet_t *packet, xpd_arrival_t *arrival, const xpd_bytes_t *to);
void xpd_link_pulled(xpd_packet_t *packet, bool ok);
void xpd_link_owe_receipt(xpd_link_t *link, uint64_t mark);
/* Asks for a receipt that covers `mark`, unless one has been asked for. */
void xpd_link_ask_receipt(xpd_link_t *link, uint64_t mark);
void xpd_link_take_receipt(xpd_link_t *link, uint64_t mark);
bool xpd_link_is_silent(const xpd_link_t *link);
/* Opens, mends, pings and drops links, and sends their receipts. */
void xpd_links_tend(xpd_rail_t *rail);
/* Once its thread has ended. Closes the worker too. */
void xpd_links_close(xpd_rail_t *rail);

/* incoming.c */
void xpd_rail_receive(void *context, xpd_arrival_t *arrival);

#endif
