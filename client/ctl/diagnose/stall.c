/* stall and out_of_step: follows who waits for whom, from the stalled ranks to the roots. */
#include "client/ctl/diagnose/calls.h"
#include "client/ctl/diagnose/inquiry.h"
#include "client/ctl/report_text.h"

#include <inttypes.h>
#include <string.h>

typedef enum {
    FREE,
    FOR_RANK, /* To publish, or to collect. */
    FOR_LINK, /* The other has done its part, on another node. */
    FOR_NODE, /* Nothing is known of the other. */
    FOR_MARK, /* To begin a marked call. */
} hold_t;

typedef struct {
    xpd_inquiry_t *inquiry;
    const xpd_rank_report_t *const *members;
    uint32_t ranks;
    uint8_t *holds;              /* [waiter][awaited], of hold_t. */
    bool reached[XPD_MAX_RANKS]; /* Stalled, or awaited by one that is reached. */
    bool held[XPD_MAX_RANKS];    /* It waits for somebody. */
} chain_t;

static hold_t hold(const chain_t *chain, uint32_t waiter, uint32_t awaited)
{
    return chain->holds[waiter * chain->ranks + awaited];
}

static bool is_stalled(const xpd_rank_report_t *member)
{
    if (member && member->waiting) /* A long span in which operations go on is no stall. */
        return member->waiting->stalled;
    return member && member->open_span && member->open_span->stalled;
}

static uint64_t collected(const xpd_rank_report_t *member)
{
    return member->n_records ? member->records[member->n_records - 1]->epoch : 0;
}

/* By all the ranks of that one's node. */
static uint64_t collected_on_node(const xpd_whole_group_t *group, uint32_t rank)
{
    uint64_t least = UINT64_MAX;
    for (uint32_t other = 0; other < group->first->ranks; other++)
        if (group->nodes[other] == group->nodes[rank] && collected(group->members[other]) < least)
            least = collected(group->members[other]);
    return least;
}

static hold_t hold_in_operation(const xpd_whole_group_t *group, uint32_t waiter, uint32_t awaited)
{
    const xpd_rank_report_t *member = group->members[waiter], *other = group->members[awaited];
    if (!other)
        return FOR_NODE;
    if (group->nodes[waiter] == group->nodes[awaited])
        return FOR_RANK;
    uint64_t epoch = member->waiting->epoch;
    if (member->epoch < epoch) {
        /* It needs a slot. A node acknowledges as one, so the list has all its ranks. */
        uint64_t least = collected_on_node(group, awaited);
        if (least < epoch - 1)
            return collected(other) == least ? FOR_RANK : FREE;
    } else if (other->epoch < epoch) {
        return FOR_RANK;
    }
    /* Nodes reply at different moments, so a short wait for a parcel may be over by now. */
    return member->waiting->stalled ? FOR_LINK : FREE;
}

static hold_t hold_in_mark(const Expertd__V1__OpenSpan *span, const xpd_rank_report_t *other)
{
    if (!other)
        return span->stalled ? FOR_NODE : FREE;
    const Expertd__V1__OperationStats *stats = xpd_stats_of(other, "mark", span->label);
    uint64_t begun = stats ? stats->begun : 0;
    bool takes_part = begun || span->number == 1;
    return takes_part && begun < span->number ? FOR_MARK : FREE;
}

static void note_holds(chain_t *chain, uint32_t waiter)
{
    const xpd_rank_report_t *member = chain->members[waiter];
    uint8_t *row = chain->holds + waiter * chain->ranks;
    /* A mark may be around one of our own operations, which then says more. */
    if (member && member->waiting && member->waiting->n_ranks) {
        for (size_t i = 0; i < member->waiting->n_ranks; i++) {
            uint32_t rank = member->waiting->ranks[i];
            if (rank < chain->ranks && rank != waiter)
                row[rank] = hold_in_operation(chain->inquiry->group, waiter, rank);
        }
    } else if (member && member->open_span) {
        for (uint32_t rank = 0; rank < chain->ranks; rank++)
            if (rank != waiter && !chain->inquiry->group->masked[rank])
                row[rank] = hold_in_mark(member->open_span, chain->members[rank]);
    }
    for (uint32_t rank = 0; rank < chain->ranks; rank++)
        chain->held[waiter] |= row[rank] != FREE;
}

static void follow(chain_t *chain)
{
    uint32_t queue[XPD_MAX_RANKS], count = 0;
    for (uint32_t rank = 0; rank < chain->ranks; rank++)
        if ((chain->reached[rank] = is_stalled(chain->members[rank])))
            queue[count++] = rank;
    for (uint32_t next = 0; next < count; next++) {
        note_holds(chain, queue[next]);
        for (uint32_t rank = 0; rank < chain->ranks; rank++) {
            hold_t how = hold(chain, queue[next], rank);
            if ((how == FOR_RANK || how == FOR_MARK) && !chain->reached[rank]) {
                chain->reached[rank] = true;
                queue[count++] = rank;
            }
        }
    }
}

/* Where a rank that is held is. */
typedef struct {
    const Expertd__V1__Waiting *operation;
    const Expertd__V1__OpenSpan *span;
    double for_ns;
    xpd_words_t name;
} place_t;

static place_t place_in_span(const Expertd__V1__OpenSpan *span)
{
    return (place_t){NULL, span, (double)span->for_ns,
                     xpd_say("marked call \"%s\" number %" PRIu64, span->label, span->number)};
}

static place_t place_of(const xpd_rank_report_t *member)
{
    const Expertd__V1__Waiting *waiting = member->waiting;
    if (!waiting || !waiting->n_ranks)
        return place_in_span(member->open_span);
    const char *kind = *waiting->kind ? waiting->kind : "operation";
    return (place_t){waiting, NULL, (double)waiting->for_ns,
                     xpd_say("the %s of epoch %" PRIu64, kind, waiting->epoch)};
}

static bool same_place(const place_t *a, const place_t *b)
{
    return strcmp(a->name.text, b->name.text) == 0;
}

/* The ranks that wait for some others in one way. */
typedef struct {
    bool ranks[XPD_MAX_RANKS], awaited[XPD_MAX_RANKS];
    uint32_t longest, its_awaited;
    place_t place; /* Of the one that has waited longest. */
    bool any;
} waiters_t;

static void add_waiters(const chain_t *chain, uint32_t awaited, hold_t how, waiters_t *waiters)
{
    for (uint32_t rank = 0; rank < chain->ranks; rank++) {
        if (hold(chain, rank, awaited) != how)
            continue;
        waiters->awaited[awaited] = true;
        if (waiters->ranks[rank])
            continue;
        waiters->ranks[rank] = true;
        place_t place = place_of(chain->members[rank]);
        if (waiters->any && place.for_ns <= waiters->place.for_ns)
            continue;
        waiters->any = true;
        waiters->place = place;
        waiters->longest = rank;
        waiters->its_awaited = awaited;
    }
}

static void add_wait(xpd_inquiry_t *inquiry, const char *cause, const place_t *place,
                     const bool *waiting)
{
    xpd_evidence(inquiry, "Waiting for up to %s: %s.", XPD_TIME(place->for_ns),
                 xpd_say_ranks(inquiry, waiting).text);
    xpd_field_text(inquiry, "cause", cause);
    if (place->operation) {
        xpd_field_text(inquiry, "operation", place->operation->kind);
        xpd_field_number(inquiry, "epoch", (double)place->operation->epoch);
    } else {
        xpd_field_text(inquiry, "mark", place->span->label);
        xpd_field_number(inquiry, "number", (double)place->span->number);
    }
    xpd_field_number(inquiry, "for_ns", place->for_ns);
    xpd_field_ranks(inquiry, "waiting", waiting);
}

static void find_absent(const chain_t *chain, uint32_t rank)
{
    xpd_inquiry_t *inquiry = chain->inquiry;
    const xpd_rank_report_t *member = chain->members[rank];
    waiters_t waiters = {.any = false};
    add_waiters(chain, rank, FOR_RANK, &waiters);
    add_waiters(chain, rank, FOR_MARK, &waiters);
    if (!waiters.any)
        return;
    const Expertd__V1__Waiting *operation = waiters.place.operation;
    bool uncollected = operation && (member->epoch >= operation->epoch ||
                                     chain->members[waiters.longest]->epoch < operation->epoch);
    xpd_find(inquiry, "stall", "%s has not %s %s.", xpd_say_rank(inquiry, rank).text,
             uncollected ? "collected what it was sent, which holds up" : "arrived at",
             waiters.place.name.text);
    xpd_field_culprit(inquiry, rank);
    add_wait(inquiry, uncollected ? "not_collected" : "not_arrived", &waiters.place, waiters.ranks);
    xpd_evidence(inquiry, "It last published epoch %" PRIu64 ", and waits for no other rank.",
                 member->epoch);
    if (member->open_span) {
        place_t own = place_in_span(member->open_span);
        xpd_evidence(inquiry, "It has been in %s for %s.", own.name.text, XPD_TIME(own.for_ns));
    }
    xpd_next_step(inquiry,
                  "See what that process (pid %u) is doing, with py-spy dump or gdb -p, and "
                  "whether it is stopped%s.",
                  member->pid, inquiry->on_gpu ? " or its GPU stream is stuck" : "");
}

static waiters_t waiters_for_node(const chain_t *chain, const char *node, hold_t how)
{
    waiters_t waiters = {.any = false};
    for (uint32_t rank = 0; rank < chain->ranks; rank++)
        if (strcmp(chain->inquiry->group->node_names[rank], node) == 0)
            add_waiters(chain, rank, how, &waiters);
    return waiters;
}

static void find_silent_node(const chain_t *chain, const char *node)
{
    xpd_inquiry_t *inquiry = chain->inquiry;
    waiters_t waiters = waiters_for_node(chain, node, FOR_NODE);
    if (!waiters.any)
        return;
    xpd_find(inquiry, "stall", "Node %s does not reply, and %s waits for its %s.", node,
             waiters.place.name.text, xpd_say_ranks(inquiry, waiters.awaited).text);
    xpd_field_text(inquiry, "node", node);
    add_wait(inquiry, "no_reply", &waiters.place, waiters.ranks);
    xpd_evidence(inquiry, "Without its reply, its ranks, its daemon and the network cannot be "
                          "told apart.");
    xpd_next_step(inquiry, "Check that the node and its daemon are up, and run expertctl diagnose "
                           "there.");
}

/* Marks the pair of nodes in `named`, because a cut link holds up both ways. */
static void find_cut_link(const chain_t *chain, const char *node, bool *named)
{
    xpd_inquiry_t *inquiry = chain->inquiry;
    const xpd_whole_group_t *group = inquiry->group;
    waiters_t waiters = waiters_for_node(chain, node, FOR_LINK);
    bool known = true;
    for (uint32_t rank = 0; rank < chain->ranks; rank++)
        known &= !waiters.ranks[rank] || named[rank];
    if (known)
        return;
    for (uint32_t rank = 0; rank < chain->ranks; rank++)
        named[rank] |= group->nodes[rank] == group->nodes[waiters.its_awaited];
    const char *peer = group->node_names[waiters.longest];
    const char *nic = chain->members[waiters.its_awaited]->nic;
    xpd_find(inquiry, "stall", "What node %s (%s) ships does not land on node %s, and %s waits.",
             node, nic, peer, waiters.place.name.text);
    xpd_field_text(inquiry, "node", node);
    xpd_field_text(inquiry, "nic", nic);
    xpd_field_text(inquiry, "peer_node", peer);
    add_wait(inquiry, "not_landed", &waiters.place, waiters.ranks);
    xpd_evidence(inquiry, "The link or a daemon is at fault, and not %s, whose part is done.",
                 xpd_say_ranks(inquiry, waiters.awaited).text);
    xpd_next_step(inquiry, "Run expertctl probe and expertctl doctor on both nodes, and read both "
                           "daemons' logs.");
}

static void ranks_at(const chain_t *chain, const place_t *place, bool *there)
{
    for (uint32_t rank = 0; rank < chain->ranks; rank++) {
        const xpd_rank_report_t *member = chain->members[rank];
        there[rank] = false;
        if (chain->reached[rank] && (chain->held[rank] || member->open_span)) {
            place_t own = place_of(member);
            there[rank] = same_place(&own, place);
        }
    }
}

static bool are_out_of_step(const chain_t *chain, uint32_t a, uint32_t b)
{
    hold_t back = hold(chain, b, a);
    if (hold(chain, a, b) == FOR_MARK && (back == FOR_RANK || back == FOR_MARK))
        return true;
    const Expertd__V1__Waiting *one = chain->members[a]->waiting;
    const Expertd__V1__Waiting *other = chain->members[b]->waiting;
    return one && other && one->epoch == other->epoch && *one->kind && *other->kind &&
           strcmp(one->kind, other->kind) != 0;
}

static void report_out_of_step(const chain_t *chain, uint32_t a, uint32_t b)
{
    xpd_inquiry_t *inquiry = chain->inquiry;
    const uint32_t first[2] = {a, b};
    place_t places[2];
    bool sides[2][XPD_MAX_RANKS];
    int sizes[2] = {0, 0};
    for (int side = 0; side < 2; side++) {
        places[side] = place_of(chain->members[first[side]]);
        ranks_at(chain, &places[side], sides[side]);
        for (uint32_t rank = 0; rank < chain->ranks; rank++)
            sizes[side] += sides[side][rank];
    }
    int few = sizes[1] < sizes[0];
    xpd_find(inquiry, "out_of_step", "The ranks wait in different calls: %s in %s, and %s in %s.",
             xpd_say_ranks(inquiry, sides[few]).text, places[few].name.text,
             xpd_say_ranks(inquiry, sides[!few]).text, places[!few].name.text);
    if (sizes[few] < sizes[!few])
        xpd_field_culprit(inquiry, first[few]);
    xpd_field_ranks(inquiry, "ranks", sides[few]);
    xpd_field_ranks(inquiry, "other_ranks", sides[!few]);
    for (int side = 0; side < 2; side++)
        xpd_evidence(inquiry, "%s has been in %s for %s.", xpd_say_rank(inquiry, first[side]).text,
                     places[side].name.text, XPD_TIME(places[side].for_ns));
    xpd_next_step(inquiry, "Every rank must make the same calls in the same order. Look for a "
                           "branch that only one side took.");
}

static void find_out_of_step(const chain_t *chain)
{
    for (uint32_t a = 0; a < chain->ranks; a++) {
        for (uint32_t b = 0; chain->held[a] && b < chain->ranks; b++) {
            if (chain->held[b] && are_out_of_step(chain, a, b)) {
                report_out_of_step(chain, a, b);
                return;
            }
        }
    }
}

/* Nobody is absent, yet something has stalled. */
static void find_hang(const chain_t *chain, uint32_t rank)
{
    xpd_inquiry_t *inquiry = chain->inquiry;
    place_t place = place_of(chain->members[rank]);
    bool inside[XPD_MAX_RANKS];
    ranks_at(chain, &place, inside);
    if (place.span) {
        xpd_find(inquiry, "stall", "Every rank has begun %s, but it does not end.",
                 place.name.text);
        xpd_next_step(inquiry, "Look in the library that makes the call, and at its network. If "
                               "the call has returned, a mark to end the span is missing.");
    } else {
        xpd_find(inquiry, "stall", "The ranks wait for each other in %s.", place.name.text);
        xpd_next_step(inquiry, "Check that every rank collects what it publishes.");
    }
    add_wait(inquiry, "hang", &place, inside);
}

static bool is_first_of_its_node(const xpd_whole_group_t *group, uint32_t rank)
{
    for (uint32_t other = 0; other < rank; other++)
        if (strcmp(group->node_names[other], group->node_names[rank]) == 0)
            return false;
    return true;
}

void xpd_find_stalls(xpd_inquiry_t *inquiry)
{
    const xpd_whole_group_t *group = inquiry->group;
    chain_t chain = {.inquiry = inquiry, .members = group->members, .ranks = inquiry->ranks};
    chain.holds = xpd_inquiry_alloc(inquiry, chain.ranks, chain.ranks);
    if (!chain.holds)
        return;
    follow(&chain);

    int before = cJSON_GetArraySize(inquiry->findings);
    bool named[XPD_MAX_RANKS] = {false};
    find_out_of_step(&chain);
    for (uint32_t rank = 0; rank < chain.ranks; rank++) {
        if (chain.reached[rank] && !chain.held[rank])
            find_absent(&chain, rank);
        if (is_first_of_its_node(group, rank)) {
            find_silent_node(&chain, group->node_names[rank]);
            find_cut_link(&chain, group->node_names[rank], named);
        }
    }
    for (uint32_t rank = 0; rank < chain.ranks; rank++) {
        const xpd_rank_report_t *member = chain.members[rank];
        if (is_stalled(member) && (chain.held[rank] || member->open_span) &&
            cJSON_GetArraySize(inquiry->findings) == before)
            find_hang(&chain, rank);
    }
}
