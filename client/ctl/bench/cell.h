/* One cell of a benchmark's table: a shape and the way to time it. */
#ifndef XPD_CLIENT_CTL_BENCH_CELL_H
#define XPD_CLIENT_CTL_BENCH_CELL_H

#include "base/error.h"
#include "base/options.h"
#include "proto/formats.h"

#include <stdbool.h>

/* cell.c */
#define XPD_CELL_MAX_RANKS 256
#define XPD_CELL_MAX_PAIRS 1024
#define XPD_CELL_MAX_REPLAYS 1024
#define XPD_CELL_MAX_SETS 64
#define XPD_DECODE_TOKENS 128 /* Larger batches are taken to be prefill. */

enum {
    XPD_ROUTING_UNIFORM,
    XPD_ROUTING_ZIPF,    /* The nth most popular expert is drawn in proportion to 1 / n. */
    XPD_ROUTING_ONE_RANK /* Uniform among rank 0's experts. */
};

extern const char *const xpd_routing_names[];

/* Enums are int32_t, so that flags can set them. */
typedef struct {
    int32_t nodes, ranks, tokens, max_tokens;
    int32_t hidden, experts, top_k;
    int32_t dtype, format, layout, unfolded;
    int32_t device, executor, sms, on_failure;
    int64_t memory_budget;
    int32_t sets;    /* Inputs that the calls rotate over. */
    int32_t pairs;   /* Calls of each kind in one replay. */
    int32_t replays; /* Timed ones, after the warm-up. */
    int32_t seed;
    int32_t routing;
    bool node_folding, fp8_combine, in_place, dispatch_in_place;
    bool eager; /* No CUDA graph. */
} xpd_cell_t;

/* DeepSeek-V3's decode step. */
xpd_cell_t xpd_cell_default(void);

/* Chooses max_tokens, sets, pairs and replays where they are 0, and checks the whole. */
xpd_status_t xpd_cell_complete(xpd_cell_t *cell);

/* Untimed replays that come first. */
int xpd_cell_warm_ups(const xpd_cell_t *cell);

/* Takes the slowest rank's time for each replay, sorts them, and gives the median per call. */
double xpd_cell_median_us(const xpd_cell_t *cell, int64_t *replay_ns);

/* flags.c: the flags that bench and demo share, and their answer to bad usage. */
typedef struct {
    int32_t device, nodes;
    const char *socket, *addr;
    bool json, help;
} xpd_bench_flags_t;

/*
 * Parses the shared flags and the command's `own`. Returns whether to go on. If not, it has
 * printed the help or the error, and set `exit_status`.
 */
bool xpd_bench_parse(xpd_bench_flags_t *flags, const xpd_option_t *own, const char *about, int argc,
                     char **argv, int *exit_status);

/* Prints xpd_last_error() as bad usage, and returns the exit status. */
int xpd_bench_refuse(const char *command);

#endif
