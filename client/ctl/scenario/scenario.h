/* A situation that `expertctl demo --scenario` acts out, in one group on private daemons. */
#ifndef XPD_CLIENT_CTL_SCENARIO_SCENARIO_H
#define XPD_CLIENT_CTL_SCENARIO_SCENARIO_H

#include "base/error.h"
#include "client/ctl/bench/site.h"
#include "client/ctl/report_source.h"

#include <stdatomic.h>

#define XPD_MOST_ACTS 3
#define XPD_MOST_PLAYERS 4
#define XPD_MOST_ROUNDS 128
#define XPD_SCENARIO_RECORDS 1024

typedef struct xpd_player xpd_player_t;

/* Rounds of one call. */
typedef struct {
    const char *name;
    int warm_ups, rounds; /* An act with marks has no warm-ups. */
    int tokens;           /* If it dispatches. */
    const char *mark;     /* Marks with this label go around the call. */
    /* Before each timed round, on the ranks and the observer. May be NULL. */
    xpd_status_t (*prepare)(xpd_player_t *player, int round);
    xpd_status_t (*call)(xpd_player_t *player);
} xpd_act_t;

/* The means of one act, on one rank or over all. Only `stopwatch_*` are not from the records. */
typedef struct {
    double stopwatch_mean_ns, stopwatch_median_ns, stopwatch_best_ns;
    double operations, total_ns, peer_ns, network_ns, moving_ns; /* For each call. */
} xpd_outcome_t;

typedef struct {
    xpd_outcome_t ranks[XPD_MOST_PLAYERS], all;
} xpd_outcomes_t;

typedef struct {
    const char *name, *story;
    int nodes, ranks, hidden, max_tokens;
    xpd_status_t (*set_up)(void);      /* Before any daemon starts. May be NULL. */
    xpd_act_t acts[XPD_MOST_ACTS + 1]; /* Ends with one that has no name. */
    void (*conclude)(const xpd_outcomes_t *acts);
} xpd_scenario_t;

/* What one rank notes of one act. */
typedef struct {
    double ns[XPD_MOST_ROUNDS];
    uint64_t after, last; /* Its epochs or its spans' numbers are above the one, up to the other. */
} xpd_notes_t;

/* Shared by all the processes. */
typedef struct {
    const xpd_scenario_t *scenario;
    const char *sockets[XPD_MOST_PLAYERS];
    xpd_report_flags_t source;
    xpd_notes_t notes[XPD_MOST_ACTS][XPD_MOST_PLAYERS];
    uint32_t arrivals; /* At the foreign collective, ever. */
    atomic_bool hang_seen;
} xpd_stage_t;

/* A rank, or the observer: one more process, which is outside the group as expertctl is. */
struct xpd_player {
    xpd_stage_t *stage;
    xpd_team_t *team;
    const xpd_act_t *act;
    int rank;
    xpd_group_t *group; /* NULL for the observer. */
    void *in, *out;     /* Each for max_tokens rows. */
    int32_t *ids;       /* They send every token to the next rank. */
    uint32_t foreign_calls;
    Expertd__V1__Report *caught; /* The observer diagnoses this, if it is set, and not the end. */
};

/* By its name or its letter. Fails with the list of names. */
xpd_status_t xpd_scenario_find(const char *name, const xpd_scenario_t **scenario);

/* answer.c: what a scenario prints: the stopwatch's view, then the records' and the diagnosis. */
xpd_status_t xpd_scenario_answer(xpd_stage_t *stage, const Expertd__V1__Report *records,
                                 const Expertd__V1__Report *to_diagnose);

/* play.c: runs a scenario, and prints what it shows. */
/* Returns the exit status. */
int xpd_scenario_play(const xpd_scenario_t *scenario, bool json);

#endif
