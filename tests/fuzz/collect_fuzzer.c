/* Sound jobs, while ranks are masked and parcels, boards, handles and tables are scribbled on. */
#include "tests/fuzz/calls.h"

static void scribble_on_one(void)
{
    static const xpd_role_t roles[] = {XPD_ROLE_WINDOW, XPD_ROLE_MIRRORS, XPD_ROLE_OUTBOX,
                                       XPD_ROLE_BOARD, XPD_ROLE_HOST_BOARD};
    const player_t *player = take_player();
    const xpd_view_t *view = &player->member->view;
    uint32_t what = take_below(14);
    xpd_control_t *control = xpd_member_control(player->member);
    if (what == 12) {
        scribble(take_bool() ? control->progress : control->masks.from,
                 view->shape.ranks * sizeof(uint64_t));
    } else if (what == 13) {
        xpd_member_ask_mask(player->member, take_below(view->shape.ranks));
    } else if (what < 5) {
        scribble_on(stage.group, roles[what]);
    } else if (what < 9) {
        const xpd_mapping_t *buffer = take_buffer(player);
        if (what == 5)
            fill(buffer->base, xpd_min((uint32_t)buffer->stride, 4096), take_below(256));
        else
            scribble(buffer->base, buffer->stride);
    } else { /* Most of a board is padding, so these aim at what is read. */
        uint32_t slot = take_below(view->shape.depth);
        xpd_inbox_t *inbox = xpd_inbox_to(view, slot, take_below(view->shape.ranks));
        if (what == 9)
            scribble(inbox, sizeof *inbox);
        else if (what == 10)
            scribble(xpd_counts(inbox), view->shape.experts * sizeof(uint32_t));
        else
            scribble(xpd_route(view, inbox, 0, 1, 0), view->routes_bytes);
    }
}

static void scribble_on_some(void)
{
    for (uint32_t left = take_below(4); left; left--)
        scribble_on_one();
}

/* Also between one rank's publish and the next's, and so within a whole call. */
static void meddle(void)
{
    for (uint32_t i = 0; i < stage.locals; i++) {
        scribble_on_some();
        take_turn(&stage.players[i].thread);
    }
    scribble_on_some();
    settle();
}

void fuzz(void)
{
    open_stage(take_bool());
    begin_calls();
    for (int calls = 0; calls < MOST_CALLS && input_left(); calls++)
        call(meddle);
    close_stage();
}
