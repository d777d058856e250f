/* The shippers' part of a group that spans nodes. */
#ifndef XPD_SERVER_SHIPPERS_SHIPPING_H
#define XPD_SERVER_SHIPPERS_SHIPPING_H

#include "server/shippers/rail.h"
#include "server/timing/timing.h"

#include <semaphore.h>

typedef struct xpd_shipping xpd_shipping_t;

/* A run of a ring's bytes, which may wrap. */
typedef struct {
    uint64_t offset, bytes, ring_bytes;
    uint32_t first_row, stride;
} xpd_section_t;

/* One local rank's chunks for one node, in order. A relayed parcel's header goes ahead of them. */
typedef struct {
    const xpd_member_t *source;
    uint32_t node;
    uint32_t lanes;      /* That its chunks are cut for. */
    xpd_link_t *link;    /* NULL until the node is ready. */
    uint64_t resets;     /* The link's, as last acted on. */
    uint64_t mark;       /* The link's `sent` after its last piece. */
    bool reported;       /* As silent. */
    char *manifests;     /* By xpd_open_chunk(). */
    uint64_t put;        /* The last value for the grant's flag, or 0 without a grant. */
    uint64_t fresh_from; /* The first epoch of which nothing has been sent before. */
    xpd_wire_grant_t grant;

    _Atomic uint64_t shipped; /* A position, with step 0 between epochs. Executors read it too. */
    uint32_t step;            /* What that becomes with this chunk. */
    uint32_t piece, pieces;   /* `pieces` is 0 until the chunk has been packed. */
    uint32_t piece_bytes;     /* Of its rows, at most. */
    uint32_t section;
    uint64_t offset; /* In the section. */
    xpd_section_t *sections;

    uint64_t seen;                  /* The newest epoch whose flag the shipper has seen. */
    int64_t seen_at[XPD_MAX_DEPTH]; /* By slot. */
    int64_t begun_at;               /* When this parcel's first piece went. */
} xpd_stream_t;

typedef struct {
    enum { XPD_PIECE_AWAITED, XPD_PIECE_BEGUN, XPD_PIECE_LANDED } state;
    uint32_t section;
    uint64_t end; /* In that. */
} xpd_landing_piece_t;

/* A chunk as it lands. One rail owns it. */
typedef struct {
    uint32_t pieces, landed;
    uint32_t in_order;       /* So many have landed, from the first on. */
    bool opened, whole;      /* Its manifest has been read, and has XPD_PARCEL_WHOLE. */
    uint64_t after, reaches; /* Its source's positions, before and with it. */
    uint64_t manifest_bytes;
    xpd_shipment_t shipment;
    int64_t left_at; /* When its last piece was sent, by our clock. */
    xpd_landing_piece_t *by_piece;
    char *manifest;
} xpd_landing_t;

/* A remote source's leave to put. The rail that serves its mirror owns it. */
typedef struct {
    xpd_link_t *link;  /* NULL unless it has been given. */
    uint64_t base;     /* That puts under the newest count from. */
    uint64_t answered; /* The position after which that one's chunk came. */
    uint64_t revoked;  /* The link's `sent` after it was taken back, or 0. */
    xpd_wire_grant_t grant;
} xpd_granted_t;

/* Whether it has had work since its rail's last sweep, or has been set aside. */
enum { XPD_CHANNEL_STIRRED, XPD_CHANNEL_QUIET, XPD_CHANNEL_DOZING };

/* One rail's work for one group. */
struct xpd_channel {
    xpd_channel_t *next;
    xpd_shipping_t *shipping;
    xpd_rail_t *rail;
    atomic_int state;
    uint32_t stream_count, transfers;
    uint32_t landings;                 /* Chunks of which some pieces have come. */
    bool last_was_small;               /* The last parcel to land was one message. */
    xpd_stream_t *streams;             /* In order of node. */
    xpd_bytes_t *outboxes, *mirrors;   /* By local vrank; registered if this rail serves it. */
    xpd_bytes_t flags;                 /* The shipping's, registered if this rail takes puts. */
    xpd_packet_t *awaited;             /* Puts whose headers have overtaken them. */
    uint64_t collected[XPD_MAX_DEPTH]; /* By slot: a position of all local ranks. */
};

/* What this node owes another. Any rail may send it. */
typedef struct {
    _Atomic uint64_t told[XPD_MAX_DEPTH];
    _Atomic uint64_t newest[2]; /* The newest epoch landed from there, by whether it was whole. */
    atomic_bool must_repeat;
} xpd_acks_t;

struct xpd_shipping {
    xpd_group_state_t *group;
    const xpd_view_t *view;  /* Of the first local rank. */
    xpd_landing_t *landings; /* By remote vrank, then xpd_open_chunk(). */
    uint64_t *parcel_bytes;  /* [remote vrank][slot]: those of its chunks that have landed. */
    xpd_granted_t *granted;  /* By remote vrank; likewise the next. */
    uint64_t *flags;         /* Pages of their own, since peers can write them. */
    uint64_t most_pieces;
    bool spins;
    _Atomic int64_t filling_until; /* A long publish has begun, so rails only nap. Only a hint. */
    xpd_acks_t *acks;              /* By node. */
    char *memory;
    size_t memory_bytes;
    atomic_bool closing, broken; /* Broken: what lands can no longer be trusted. */
    sem_t left;                  /* Posted by each rail as it lets go. */
    xpd_channel_t channels[];
};

static inline xpd_level_t xpd_channel_level(const xpd_channel_t *channel)
{
    return xpd_level(&channel->shipping->view->shape);
}

/* How many of a source's messages can be on their way in one slot. */
static inline uint32_t xpd_open_per_slot(const xpd_shape_t *shape)
{
    return xpd_collects_in_order(shape) ? XPD_RING_CHUNKS + 1 : 1;
}

/* Which of them follows that position. */
static inline uint64_t xpd_open_chunk(const xpd_shape_t *shape, uint64_t after)
{
    uint32_t step = xpd_step_at(after), open = xpd_open_per_slot(shape);
    return xpd_epoch_at(after) % shape->depth * open + (step ? (step + 4) / 3 % open : 0);
}

/* The chunk that a source sends after that step. */
static inline uint32_t xpd_next_chunk(uint32_t after)
{
    return after < xpd_relay_step(0) ? 0 : xpd_step_chunk(after) + 1;
}

static inline void xpd_raise(_Atomic uint64_t *word, uint64_t value)
{
    for (uint64_t seen = *word; seen < value && !atomic_compare_exchange_weak(word, &seen, value);)
        continue;
}

/* outgoing.c */
/* Sends a piece for each stream that may, and acknowledgements. Returns whether it did anything. */
bool xpd_channel_ship(xpd_channel_t *channel);
/* Whether the rail can let go of a group that is closing. */
bool xpd_channel_is_done(xpd_channel_t *channel);
/* Whether a pass would do nothing until a rank publishes or collects, or a message comes. */
bool xpd_channel_is_idle(xpd_channel_t *channel);

/* dozing.c */
/* Any thread. Call it after the store that gives the channel work. */
void xpd_channel_wake(xpd_channel_t *channel);
/* The same, for the rail's own thread. */
void xpd_channel_stir(xpd_channel_t *channel);
void xpd_rail_take_channels(xpd_rail_t *rail);
/* Before a pass, and after one. */
void xpd_rail_rouse(xpd_rail_t *rail);
void xpd_rail_sweep(xpd_rail_t *rail);

/* acknowledgements.c */
void xpd_channel_read_collects(xpd_channel_t *channel);
/* Whether a node's next publish needs one that no parcel is about to carry. */
bool xpd_acknowledgement_is_due(const xpd_shipping_t *shipping, uint32_t node, uint64_t position);
void xpd_acknowledgements_write(xpd_channel_t *channel, uint32_t node, xpd_wire_header_t *header);
/* Frees a slot as far as every node that still reads it has acknowledged. */
void xpd_release_slot(xpd_group_state_t *group, uint32_t slot);
void xpd_acknowledgements_read(xpd_shipping_t *shipping, uint32_t node,
                               const xpd_wire_header_t *header);

/* grants.c */
/* Whether the rail's peers may put into the group's mirrors. */
bool xpd_channel_takes_puts(const xpd_channel_t *channel);
/* For a piece of rows that has had to be pulled. It answers each chunk once. */
void xpd_grant_give(xpd_channel_t *channel, xpd_link_t *link, const xpd_wire_header_t *piece);
xpd_drop_t xpd_grant_take(xpd_channel_t *channel, const xpd_link_t *link,
                          const xpd_wire_header_t *header, const xpd_arrival_t *arrival);
/* For a group that is closing. Returns true once no further put is on its way. */
bool xpd_grants_revoke(xpd_channel_t *channel);
/* As xpd_link_pull(), for a header whose data is put. */
void xpd_put_await(xpd_packet_t *packet);
/* Ends the waits of those that have landed, or never will. Returns whether some are left. */
bool xpd_puts_look(xpd_channel_t *channel);

/* recovery.c: before the rails have the shipping. */
void xpd_shipping_recover(xpd_shipping_t *shipping);

/* manifest.c */
uint64_t xpd_manifest_capacity(const xpd_view_t *view, uint32_t readers);
/* Of the rows that a stream's source has labelled for its node. */
uint64_t xpd_chunk_bytes(const xpd_stream_t *stream, uint32_t slot, uint32_t chunk);
/* Writes the manifest of a stream's next message, and gives its sections. */
void xpd_manifest_write(const xpd_stream_t *stream, char *manifest);
/* Fills the local ranks' inboxes from a remote vrank's manifest. Returns false if it is unsound. */
bool xpd_manifest_read(const xpd_group_state_t *group, uint32_t vrank, xpd_landing_t *landing);

/* landing.c */
xpd_landing_t *xpd_landing_of(const xpd_shipping_t *shipping, const xpd_wire_header_t *header);
/* The position that the next chunk to count in a slot follows. */
uint64_t xpd_next_after(const xpd_member_t *source, uint32_t slot);
/* The local rank with whom a remote rank's mirror is. */
xpd_member_t *xpd_holder_of(const xpd_group_state_t *group, uint32_t source);
/* For a checked piece whose data is in its place. Returns false if a chunk proves unsound. */
bool xpd_piece_landed(xpd_channel_t *channel, const xpd_link_t *link,
                      const xpd_wire_header_t *header, int64_t left_at);

#endif
