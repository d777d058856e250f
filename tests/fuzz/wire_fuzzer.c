/* A peer's messages, damaged, lost, repeated and made up, from the rail's receiver to a collect. */
#include "base/wait.h"
#include "server/shippers/probe.h"
#include "tests/fuzz/calls.h"

#include <stdlib.h>

static void make_one_up(void)
{
    uint32_t bytes = 8 * take_below(64);
    sent_t *made = calloc(1, sizeof *made + bytes);
    REQUIRE(made);
    made->bytes = bytes;
    made->header = (xpd_wire_header_t){XPD_PROTOCOL_VERSION, .daemon = stage.echo, .bytes = bytes,
                                       .key = stage.group->key, .pieces = 1};
    made->header.kind = (uint16_t)take_below(XPD_WIRE_POOL + 1);
    made->header.epoch = take_below(8);
    made->header.after = take_bool() ? take_below(9) : 0;
    made->header.step = take_bool() ? take_below(12) : XPD_STEP_DONE;
    made->header.source = take_below(stage.group->shape.ranks);
    made->header.section = made->header.kind == XPD_WIRE_PROBE ? 8 : take_below(stage.locals + 1);
    if (made->header.kind == XPD_WIRE_PROBE)
        xpd_probe_fill(&made->header, made->data);
    else if (take_bool())
        take_bytes(made->data, bytes);
    deliver_somehow(made);
    free(made);
}

static void meddle(void)
{
    for (uint32_t turns = take_below(4); turns; turns--) {
        turn_executors();
        turn_rail();
        for (sent_t *echo; (echo = next_echo(take_below(8) == 7)); free(echo))
            deliver_somehow(echo);
    }
    uint32_t extra = take_below(8);
    if (extra == 5)
        pass_time(take_below(4) * XPD_SECOND);
    else if (extra == 6)
        stage.group->nodes[1].peer->its_resets++; /* It asks for everything again. */
    else if (extra == 7)
        make_one_up();
    settle();
}

void fuzz(void)
{
    open_stage(true);
    begin_calls();
    for (int calls = 0; calls < MOST_CALLS && input_left(); calls++)
        call(meddle);
    report();
    close_stage();
}
