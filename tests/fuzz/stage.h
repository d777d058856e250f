/*
 * One CPU group in a daemon that has no threads, sockets or network, but is otherwise the real one.
 * Its other node, if it has one, is an echo: that has as many ranks, and sends what this one sends.
 */
#ifndef XPD_TESTS_FUZZ_STAGE_H
#define XPD_TESTS_FUZZ_STAGE_H

#include "server/executors/executor.h"
#include "server/groups/groups.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/mock_worker.h"
#include "tests/fuzz/turns.h"

#define MOST_LOCALS 3

typedef struct {
    xpd_member_t *member;
    xpd_rank_executor_t *executor;
    thread_t thread;
    uint32_t sequence;
    xpd_buffers_t buffers;
} player_t;

typedef struct {
    xpd_group_state_t *group;
    uint32_t locals;
    uint64_t echo; /* Its daemon's id. Each input gets a new one, with 3 more after it to spare. */
    player_t players[MOST_LOCALS];
} stage_t;

extern stage_t stage;

/* A daemon with no group and no peer. */
void begin_daemon(void);
void end_daemon(void);
/* What a rank's connection does: at its join, as it waits to run, and as it closes. */
xpd_status_t arrive(xpd_applicant_t *applicant, xpd_member_t **member);
void attend(xpd_member_t *member);
void depart(xpd_member_t *member, xpd_status_t status);

/* The daemon, with a running group of a small shape that the input gives. */
void open_stage(bool spans);
void close_stage(void);
xpd_status_t start_executor(player_t *player);

player_t *take_player(void);
/* Without the gap after it. */
size_t region_bytes(const xpd_mapping_t *mapping, uint32_t local);
/* Memory of the group that some rank could write. */
void scribble_on(const xpd_group_state_t *group, xpd_role_t role);

void turn_executors(void);
void turn_rail(void);
/* The echo answers with this daemon's own state, in which only the ids and the ranks differ. */
void hear_echo(void);
/* The next message from the echo, or NULL. The caller frees it. */
sent_t *next_echo(uint32_t skip);
/* Hands the rail exactly these bytes. */
void deliver(const sent_t *message, size_t header_bytes, size_t bytes, bool rendezvous);
/* Sound, damaged, repeated or not at all, as the input says. */
void deliver_somehow(sent_t *echo);
/* Lets every thread take turns until all is done that can be. */
void settle(void);

/* Makes the replies to Status and Records, and checks their text. */
void report(void);

#endif
