/*
 * Manifests, in buffers of exactly their size: the shippers keep theirs side by side, where ASan
 * would miss an overrun. Whatever a rank has left in its inboxes must fit the capacity.
 */
#include "server/shippers/shipping.h"
#include "tests/fuzz/calls.h"

#include <stdlib.h>
#include <string.h>

static uint64_t after;

static bool read_copy(const void *manifest, size_t bytes)
{
    char *copy = malloc(bytes);
    REQUIRE(copy);
    memcpy(copy, manifest, bytes);
    bool sound = xpd_manifest_read(
        stage.group, stage.locals,
        &(xpd_landing_t){.after = after, .manifest_bytes = bytes, .manifest = copy});
    free(copy);
    return sound;
}

static void write_and_read(void)
{
    uint64_t capacity = xpd_manifest_capacity(&stage.players->member->view, stage.locals);
    xpd_section_t sections[1 + MOST_LOCALS];
    after = take_bool() ? xpd_relay_step(take_below(3)) : 0;
    const xpd_stream_t stream = {stage.players->member, 1, .shipped = after,
                                 .step = xpd_relay_step(xpd_next_chunk((uint32_t)after)),
                                 .sections = sections};
    char *manifest = calloc(1, capacity);
    REQUIRE(manifest);
    uint32_t scribbles = take_below(8);
    for (uint32_t i = 0; i < scribbles; i++) {
        const xpd_view_t *view = &stage.players->member->view;
        xpd_inbox_t *inbox = xpd_inbox_to(view, 0, stage.locals + take_below(stage.locals));
        if (take_bool())
            scribble(inbox, sizeof *inbox);
        else
            fill(xpd_counts(inbox), view->inbox_bytes - sizeof *inbox, take_below(256));
    }
    xpd_manifest_write(&stream, manifest);
    REQUIRE(sections->bytes <= capacity);
    REQUIRE(read_copy(manifest, sections->bytes) || scribbles);
    for (uint32_t left = take_below(4); left; left--) {
        scribble(manifest, sections->bytes);
        read_copy(manifest,
                  sections->bytes - take_below(2) * take_below((uint32_t)sections->bytes));
    }
    free(manifest);
}

void fuzz(void)
{
    open_stage(true);
    begin_calls();
    for (uint32_t calls = take_below(4); calls; calls--)
        call(settle);
    write_and_read();
    size_t bytes = input_left();
    const uint8_t *rest = take_span(&bytes);
    read_copy(rest, bytes);
    close_stage();
}
