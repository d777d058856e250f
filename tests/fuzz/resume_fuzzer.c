/* What a daemon's successor makes of control pages and boards that ranks hand back, in mid-call. */
#include "server/groups/groups.h"
#include "server/shippers/shipping.h"
#include "tests/fuzz/calls.h"

static bool refused;

static void scribble_on_start(const xpd_mapping_t *buffer)
{
    scribble(buffer->base, xpd_smaller(buffer->stride, sizeof(uint64_t)));
}

static void scribble_on_one(void)
{
    const player_t *player = take_player();
    xpd_control_t *control = xpd_member_control(player->member);
    uint32_t what = take_below(9), cell = (player->sequence - take_below(2)) % XPD_RING_CELLS;
    xpd_role_t role = take_below(XPD_MEMBER_REGIONS);
    if (what == 0)
        scribble(control, offsetof(xpd_control_t, failure));
    else if (what == 1)
        scribble(&control->cells[cell], sizeof *control->cells);
    else if (what == 2)
        scribble(&control->recovery.epochs[cell], sizeof *control->recovery.epochs);
    else if (what == 3)
        scribble(control->progress, sizeof control->progress);
    else if (what == 4)
        scribble(control->recovery.stubs, sizeof control->recovery.stubs);
    else if (what == 5)
        scribble(&control->recovery, sizeof control->recovery);
    else if (what == 6)
        scribble_on_start(take_buffer(player));
    else if (xpd_role_is_kept(stage.group, role))
        scribble_on(stage.group, role);
}

static void restart(void)
{
    if (refused)
        return;
    for (uint32_t left = take_below(4); left; left--)
        take_turn(&take_player()->thread);
    for (uint32_t left = take_below(3); left; left--)
        scribble_on_one();
    stage.group->resumed = true;
    if (stage.group->network.shipping)
        xpd_shipping_recover(stage.group->network.shipping);
    for (player_t *player = stage.players; player < stage.players + stage.locals; player++) {
        xpd_executor_stop(player->executor);
        refused |= start_executor(player) != XPD_OK;
    }
    if (!refused)
        settle();
}

void fuzz(void)
{
    open_stage(take_bool());
    begin_calls();
    refused = false;
    for (int calls = 0; calls < MOST_CALLS && input_left() && !refused; calls++)
        call(restart);
    report();
    close_stage();
}
