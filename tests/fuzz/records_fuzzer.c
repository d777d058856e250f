/* A rank's control page and ring of records, as the timing, the shippers and reports read them. */
#include "base/wait.h"
#include "proto/record.h"
#include "server/timing/timing.h"
#include "tests/fuzz/calls.h"

static uint32_t marks[MOST_LOCALS];

static void mark(const player_t *player, xpd_control_t *control)
{
    uint32_t label = take_below(4), *count = &marks[player - stage.players];
    if (label && take_bool())
        fill(control->labels[label - 1], 1 + take_below(sizeof *control->labels), take_below(256));
    *count += take_below(16) == 15 ? take_below(4 * XPD_MARKS) : 1;
    xpd_mark_t *place = &control->marks[*count % XPD_MARKS];
    *place = (xpd_mark_t){(uint64_t)xpd_now_ns(), xpd_mark_tag(label, *count), *count};
    if (take_bool())
        scribble(place, sizeof *place);
}

/* Every rank's at once, since the shippers go by the least. */
static void raise_flags(void)
{
    uint64_t position = 0;
    scribble(&position, sizeof position);
    for (uint32_t i = 0; i < stage.locals; i++) {
        xpd_control_t *control = xpd_member_control(stage.players[i].member);
        for (uint32_t slot = 0; slot < XPD_MAX_DEPTH; slot++)
            control->progress[slot] = position;
    }
}

static void act(void)
{
    const player_t *player = take_player();
    const xpd_view_t *view = &player->member->view;
    xpd_control_t *control = xpd_member_control(player->member);
    xpd_record_t *record = xpd_record(view, xpd_published(control) - take_below(3));
    xpd_timing_t timing;
    xpd_look_t look;
    switch (take_below(12)) {
    case 0:
        xpd_timing_look(player->member, take_below(256), &look);
        REQUIRE(look.next_ms > 0);
        break;
    case 1:
        xpd_timing_last(player->member, &timing);
        REQUIRE(timing.last_rank >= -1 && timing.last_rank < (int32_t)view->shape.ranks);
        break;
    case 2:
        pass_time(take_below(7) * XPD_SECOND);
        break;
    case 3:
        scribble(control, offsetof(xpd_control_t, failure));
        break;
    case 4:
        scribble_on(stage.group, take_bool() ? XPD_ROLE_CONTROL : XPD_ROLE_RECORDS);
        break;
    case 5:
        if (take_below(4) == 3)
            raise_flags();
        else
            report();
        break;
    case 6:
    case 7:
        scribble(record, sizeof *record + view->shape.ranks * sizeof(uint64_t));
        break;
    default:
        mark(player, control);
    }
}

static void meddle(void)
{
    take_turn(&take_player()->thread); /* So that it waits for the others. */
    for (uint32_t left = take_below(4); left; left--)
        act();
    settle();
    for (uint32_t left = take_below(8); left; left--)
        act();
}

void fuzz(void)
{
    open_stage(take_bool());
    begin_calls();
    for (uint32_t i = 0; i < MOST_LOCALS; i++)
        marks[i] = 0;
    for (int calls = 0; calls < MOST_CALLS && input_left(); calls++)
        call(meddle);
    report();
    close_stage();
}
