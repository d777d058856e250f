/*
 * Times a high-priority decode beside a normal group's prefill, on private daemons with priorities
 * on and off, and each group alone. The cases take turns, so that all meet the same noise.
 */
#include "base/options.h"
#include "base/wait.h"
#include "client/ctl/bench/site.h"
#include "client/ctl/scenario/throttle.h"
#include "proto/priority.h"
#include "tests/baselines/load.h"

#include <signal.h>
#include <stdlib.h>

#define NAME "compare_priorities"
#define DECODE_TOKENS 4
#define DECODE_PAUSE_NS XPD_MS

enum { ALL, ONE_DAEMON, LOOPBACK, LIMITED };
static const char *const setups[] = {"all", "one", "loopback", "limited", NULL};

static struct {
    int32_t setup, ranks, tokens, rate, rounds;
    int64_t turn_ns;
    bool help;
} flags = {.tokens = 1024, .rate = 500, .rounds = 4, .turn_ns = 600 * XPD_MS};

static const xpd_option_t options[] = {
    {"setup", XPD_OPTION_CHOICE, &flags.setup, NULL,
     "One daemon, two on loopback, or two on a link whose rate is limited", .choices = setups},
    {"ranks", XPD_OPTION_NUMBER, &flags.ranks, "N",
     "Of the prefill, rounded down to even. Default: one for each core, up to 16", .low = 2,
     .high = LOAD_MAX_RANKS},
    {"tokens", XPD_OPTION_NUMBER, &flags.tokens, "N",
     "Of each of its ranks; on the limited link, of each node. Default: 1024",
     .low = LOAD_MAX_RANKS, .high = XPD_MAX_TOKENS},
    {"rate", XPD_OPTION_NUMBER, &flags.rate, "MB/S",
     "Of the limited link, for both directions together. Default: 500", .low = 1, .high = 4000},
    {"rounds", XPD_OPTION_NUMBER, &flags.rounds, "N", "Turns of each case. Default: 4", .low = 1,
     .high = 1000},
    {"turn", XPD_OPTION_TIME, &flags.turn_ns, "TIME",
     "The length of one; of a group alone, half of it. Default: 600ms", .low = 1, .high = 60000},
    {"help", XPD_OPTION_SWITCH, &flags.help, .help = "Print this and exit"},
    {.name = NULL},
};

/* Daemons with priorities on, or off. */
typedef struct {
    xpd_site_t site;
    load_t decode, prefill;
} side_t;

typedef struct {
    samples_t decodes;
    int64_t prefill_tokens, prefill_ns;
} tally_t;

static xpd_status_t open_side(side_t *side, int setup, const char *priorities)
{
    setenv("EXPERTD_PRIORITIES", priorities, 1);
    XPD_TRY(xpd_site_open(&side->site, setup == ONE_DAEMON ? 1 : 2, NULL, 0, false));
    side->decode = (load_t){.name = "decode",
                            .nodes = &side->site.nodes,
                            .ranks = 2,
                            .tokens = DECODE_TOKENS,
                            .priority = XPD_PRIORITY_HIGH,
                            .pause_ns = DECODE_PAUSE_NS};
    side->prefill = (load_t){.name = "prefill",
                             .nodes = &side->site.nodes,
                             .ranks = flags.ranks,
                             .tokens = flags.tokens / (setup == LIMITED ? flags.ranks / 2 : 1)};
    return XPD_OK;
}

/* Either group may be NULL. The decode goes on for as long as the prefill does. */
static xpd_status_t take_turn(load_t *decode, load_t *prefill, tally_t *tally)
{
    if (xpd_stop_signal())
        return xpd_fail(XPD_ERR_INTERRUPTED, "interrupted");
    int64_t until = xpd_now_ns() + flags.turn_ns / (decode && prefill ? 1 : 2);
    xpd_status_t status = XPD_OK;
    if (decode)
        load_start(decode, prefill ? INT64_MAX : until, &tally->decodes);
    if (prefill) {
        load_start(prefill, until, NULL);
        status = load_finish(prefill);
        tally->prefill_tokens += prefill->last_pair * prefill->ranks * prefill->tokens;
        tally->prefill_ns += prefill->ended_at - prefill->began_at;
    }
    if (decode) {
        decode->until = until;
        XPD_TRY(load_finish(decode));
        XPD_TRY(load_check(decode));
    }
    return prefill && status == XPD_OK ? load_check(prefill) : status;
}

/* By nearest rank. */
static double percentile_us(samples_t *samples, size_t percent)
{
    xpd_sort_times((uint64_t *)samples->ns, samples->count);
    size_t rank = (samples->count * percent + 99) / 100;
    return (double)samples->ns[rank - 1] / XPD_US;
}

static double print_case(int setup, const char *name, tally_t *tally)
{
    double p99 = percentile_us(&tally->decodes, 99);
    printf("%-9s %-6s %7zu %9.0f %9.0f %17.0f\n", setups[setup], name, tally->decodes.count,
           percentile_us(&tally->decodes, 50), p99,
           (double)tally->prefill_tokens * XPD_SECOND / (double)tally->prefill_ns);
    return p99;
}

static xpd_status_t measure(int setup, side_t *on, side_t *off, tally_t tallies[3])
{
    tally_t *alone = &tallies[0], *with = &tallies[1], *without = &tallies[2];
    XPD_TRY(load_open(&on->prefill));
    XPD_TRY(load_open(&on->decode));
    XPD_TRY(load_open(&off->prefill));
    XPD_TRY(load_open(&off->decode));
    for (int round = 0; round < flags.rounds; round++) {
        XPD_TRY(take_turn(&on->decode, NULL, alone));
        XPD_TRY(take_turn(&on->decode, &on->prefill, with));
        XPD_TRY(take_turn(&off->decode, &off->prefill, without));
        int64_t still_active_ns = on->decode.ended_at + XPD_ACTIVE_NS - xpd_now_ns();
        xpd_sleep_ns(still_active_ns > 0 ? still_active_ns : 0);
        XPD_TRY(take_turn(NULL, &on->prefill, alone));
    }
    double p99_alone = print_case(setup, "alone", alone), p99_on = print_case(setup, "on", with);
    double p99_off = print_case(setup, "off", without);
    printf("%-9s p99: off / on = %.1f, on / alone = %.1f\n", setups[setup], p99_off / p99_on,
           p99_on / p99_alone);
    return XPD_OK;
}

/* Returns an exit status. */
static int compare(int setup)
{
    side_t sides[2] = {0};
    tally_t tallies[3] = {0};
    xpd_status_t status = open_side(&sides[0], setup, "on");
    if (status == XPD_OK)
        status = open_side(&sides[1], setup, "off");
    if (status == XPD_OK)
        status = measure(setup, &sides[0], &sides[1], tallies);
    for (int i = 0; i < 3; i++)
        free(tallies[i].decodes.ns);
    if (status != XPD_OK)
        fprintf(stderr, NAME ": %s\n", xpd_last_error());
    int failed = status != XPD_OK;
    /* Closing a site obeys Ctrl-C, which must wait until the other has gone too. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before);
    for (side_t *side = sides; side < sides + 2; side++) {
        load_close(&side->decode);
        load_close(&side->prefill);
        failed |= xpd_site_close(&side->site, NAME, XPD_OK);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return failed;
}

int main(int argc, char **argv)
{
    int cores = xpd_core_count();
    flags.ranks = cores < LOAD_MAX_RANKS ? cores : LOAD_MAX_RANKS;
    if (xpd_options_parse(options, argc, argv) != XPD_OK) {
        fprintf(stderr, NAME ": %s\n", xpd_last_error());
        return 2;
    }
    if (flags.help) {
        xpd_options_print(options, stdout);
        return 0;
    }
    flags.ranks = flags.ranks > 2 ? flags.ranks / 2 * 2 : 2;
    setvbuf(stdout, NULL, _IOLBF, 0);
    printf("%d cores. Decode: 2 ranks, %d tokens. Prefill: %d ranks, %d tokens. Limit: %d MB/s.\n",
           cores, DECODE_TOKENS, flags.ranks, flags.tokens, flags.rate);
    puts("setup     case   decodes    p50_us    p99_us  prefill_tokens/s");
    int failed = 0;
    for (int setup = ONE_DAEMON; setup <= LIMITED && !failed; setup++) {
        if (flags.setup != ALL && flags.setup != setup)
            continue;
        /* Last, because there is no way back to the first network. */
        if (setup == LIMITED && (xpd_throttle_enter() != XPD_OK ||
                                 xpd_throttle_set((uint32_t)flags.rate * 1000000) != XPD_OK)) {
            printf("limited   skipped: %s\n", xpd_last_error());
            return flags.setup == LIMITED;
        }
        failed = compare(setup);
    }
    return failed;
}
