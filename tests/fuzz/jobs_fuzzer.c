/* Job descriptors, from the ring through the executor's checks into the CPU kernels. */
#include "tests/fuzz/calls.h"

/* Arrays that are missing, too short, shared or not there at all. */
static void spoil_reference(player_t *player, xpd_job_t *job)
{
    uint64_t *at = &job->at[take_below(XPD_ARG_COUNT)];
    uint32_t how = take_below(4);
    if (how == 0)
        *at = 0;
    else if (how == 1)
        *at = job->at[take_below(XPD_ARG_COUNT)];
    else if (how == 2)
        scribble(at, sizeof *at);
    else
        xpd_buffers_retire(&player->buffers, (uint32_t)(*at >> XPD_REFERENCE_SHIFT));
}

static void post_spoiled(player_t *player, xpd_job_t job)
{
    /* Before it gets its arrays, so that they fit whatever it has become. */
    for (uint32_t left = take_below(3); left; left--)
        scribble(&job, offsetof(xpd_job_t, at));
    furnish(player, &job);
    for (uint32_t how; (how = take_below(8)) >= 6;) {
        if (how == 6)
            spoil_reference(player, &job);
        else
            scribble(&job, sizeof job);
    }
    post(player, &job);
}

void fuzz(void)
{
    open_stage(take_below(4) == 3);
    begin_calls();
    for (int calls = 0; calls < MOST_CALLS && input_left(); calls++) {
        if (take_bool()) {
            call(settle);
            continue;
        }
        xpd_job_t job = take_job();
        for (uint32_t i = 0; i < stage.locals; i++)
            post_spoiled(&stage.players[i], job);
        settle();
    }
    close_stage();
}
