/* The shippers' part of a group that spans nodes. */
#ifndef XPD_SERVER_SHIPPERS_SPAN_H
#define XPD_SERVER_SHIPPERS_SPAN_H

#include "server/shippers/rail.h"
#include "server/timing/timing.h"

#include <semaphore.h>

/* Each generation of a group has a key of its own, so this field of the wire need not count. */
#define XPD_GENERATION 1

typedef struct xpd_span xpd_span_t;

/* One local rank's parcels for one node, in order of epoch. */
typedef struct {
    const xpd_member_t *source;
    uint32_t node;
    xpd_link_t *link; /* NULL until the node is ready. */
    uint64_t resets;  /* The link's, as last acted on. */
    uint64_t mark;    /* The link's `sent` after its last chunk. */
    bool reported;    /* As silent. */
    char *manifests;  /* By slot. */

    _Atomic uint64_t epoch; /* Executors read it too. */
    uint32_t chunk, chunks; /* `chunks` is 0 until the parcel has been packed. */
    uint32_t section;
    uint64_t offset;
    uint64_t *sizes; /* By section. */

    uint64_t seen;                  /* The newest epoch whose flag the shipper has seen. */
    int64_t seen_at[XPD_MAX_DEPTH]; /* By slot. */
    int64_t begun_at;               /* When this parcel's first chunk went. */
} xpd_stream_t;

/* A parcel as it lands. One rail owns it. */
typedef struct {
    uint32_t chunks, landed;
    uint64_t manifest_bytes;
    xpd_shipment_t shipment;
    int64_t left_at; /* When its last chunk was sent, by our clock. */
    uint8_t *begun;  /* By chunk. */
    char *manifest;
} xpd_landing_t;

/* Whether it has had work since its rail's last sweep, or has been set aside. */
enum { XPD_DUTY_STIRRED, XPD_DUTY_QUIET, XPD_DUTY_DOZING };

/* One rail's work for one group. */
struct xpd_duty {
    xpd_duty_t *next;
    xpd_span_t *span;
    xpd_rail_t *rail;
    atomic_int state;
    uint32_t stream_count, transfers;
    uint32_t landings;                 /* Parcels of which some chunks have come. */
    bool last_was_small;               /* The last parcel to land was one message. */
    xpd_stream_t *streams;             /* In order of node. */
    xpd_bytes_t *outboxes, *mirrors;   /* By local seat; registered if this rail serves it. */
    uint64_t collected[XPD_MAX_DEPTH]; /* By slot: what every local rank has, when last read. */
};

/* What this node owes another. Any rail may send it. */
typedef struct {
    _Atomic uint64_t told[XPD_MAX_DEPTH];
    _Atomic uint64_t newest[2]; /* The newest epoch landed from there, by whether it was whole. */
    atomic_bool must_repeat;
} xpd_debt_t;

struct xpd_span {
    xpd_group_state_t *group;
    const xpd_view_t *view;  /* Of the first local rank. */
    xpd_landing_t *landings; /* [remote seat][slot] */
    uint64_t most_chunks;
    bool spins;
    _Atomic int64_t filling_until; /* A long publish has begun, so rails only nap. Only a hint. */
    xpd_debt_t *debts;             /* By node. */
    char *memory;
    size_t memory_bytes;
    atomic_bool closing, broken; /* Broken: what lands can no longer be trusted. */
    sem_t left;                  /* Posted by each rail as it lets go. */
    xpd_duty_t duties[];
};

static inline xpd_level_t xpd_duty_level(const xpd_duty_t *duty)
{
    return xpd_level(&duty->span->view->shape);
}

static inline void xpd_raise(_Atomic uint64_t *word, uint64_t value)
{
    for (uint64_t seen = *word; seen < value && !atomic_compare_exchange_weak(word, &seen, value);)
        continue;
}

/* outgoing.c */
/* Sends a chunk for each stream that may, and acknowledgements. Returns whether it did anything. */
bool xpd_duty_ship(xpd_duty_t *duty);
/* Whether the rail can let go of a group that is closing. */
bool xpd_duty_is_done(xpd_duty_t *duty);
/* Whether a pass would do nothing until a rank publishes or collects, or a message comes. */
bool xpd_duty_is_idle(xpd_duty_t *duty);

/* dozing.c */
/* Any thread. Call it after the store that gives the duty work. */
void xpd_duty_wake(xpd_duty_t *duty);
/* The same, for the rail's own thread. */
void xpd_duty_stir(xpd_duty_t *duty);
/* Before a pass, and after one. */
void xpd_rail_rouse(xpd_rail_t *rail);
void xpd_rail_sweep(xpd_rail_t *rail);

/* acknowledgements.c */
void xpd_duty_read_collects(xpd_duty_t *duty);
/* Whether a node's next publish needs one that no parcel is about to carry. */
bool xpd_acknowledgement_is_due(const xpd_span_t *span, uint32_t node, uint64_t epoch);
void xpd_acknowledgements_write(xpd_duty_t *duty, uint32_t node, xpd_wire_header_t *header);
/* Frees a slot as far as every node that still reads it has acknowledged. */
void xpd_release_slot(xpd_group_state_t *group, uint32_t slot);
void xpd_acknowledgements_read(xpd_span_t *span, uint32_t node, const xpd_wire_header_t *header);

/* recovery.c: before the rails have the span. */
void xpd_span_recover(xpd_span_t *span);

/* manifest.c */
uint64_t xpd_manifest_capacity(const xpd_shape_t *shape, uint32_t readers);
/* Writes the manifest of a source's parcel for a node, and gives the size of each section. */
void xpd_manifest_write(const xpd_member_t *source, const xpd_node_t *node, uint32_t slot,
                        char *manifest, uint64_t *sizes);
/* Fills the local ranks' inboxes from a remote seat's manifest. Returns false if it is unsound. */
bool xpd_manifest_read(const xpd_group_state_t *group, uint32_t seat, uint32_t slot,
                       const char *manifest, uint64_t bytes, bool *whole);

#endif
