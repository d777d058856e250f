/* The stream transport's hellos and frames, damaged and cut anywhere, into a real worker. */
#include "server/transports/stream/stream.h"
#include "tests/fuzz/fuzz.h"

#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define MOST_FRAMES 12

/* With just the room that was asked for, so that ASan sees a byte too many. */
typedef struct {
    xpd_completion_t transfer;
    uint32_t number;
    size_t bytes;
    char data[];
} place_t;

static struct {
    xpd_worker_t *worker;
    int sender;
    bool sound; /* Nothing has been damaged or dropped, so all must arrive as it was sent. */
    uint32_t sent, arrived, landed, pulls;
    xpd_frame_t frames[MOST_FRAMES];
} run;

static void check(uint32_t number, const void *data, size_t bytes, uint32_t salt)
{
    static char expected[XPD_FRAME_DATA_BYTES];
    fill(expected, bytes, 2 * number + salt);
    REQUIRE(memcmp(data, expected, bytes) == 0 || !run.sound);
}

static void on_pulled(xpd_completion_t *transfer, bool ok)
{
    place_t *place = (place_t *)transfer;
    if (ok)
        check(place->number, place->data, place->bytes, 1);
    run.landed += ok;
    run.pulls--;
    free(place);
}

static void receive(void *context, xpd_arrival_t *arrival)
{
    (void)context;
    uint32_t number = run.arrived++;
    REQUIRE(arrival->header_bytes <= XPD_MOST_HEADER_BYTES);
    REQUIRE(arrival->bytes <= XPD_FRAME_DATA_BYTES);
    REQUIRE(!run.sound || (arrival->bytes == run.frames[number].bytes &&
                           arrival->header_bytes == run.frames[number].header_bytes));
    check(number, arrival->header, arrival->header_bytes, 0);
    if (!arrival->rendezvous)
        check(number, arrival->data, arrival->bytes, 1);
    if (!arrival->rendezvous || take_below(4) == 3) {
        run.landed++;
        return;
    }
    place_t *place = malloc(sizeof *place + arrival->bytes);
    REQUIRE(place);
    *place = (place_t){{on_pulled}, number, arrival->bytes};
    run.pulls++;
    run.worker->transport->pull(
        run.worker, arrival, &(xpd_bytes_t){place->data, .bytes = place->bytes}, &place->transfer);
}

static void settle(void)
{
    while (run.worker->transport->progress(run.worker))
        continue;
}

static void write_in_pieces(const char *from, size_t left)
{
    while (left) {
        size_t piece = take_bool() ? 1 + take_below(600) : left;
        ssize_t sent = send(run.sender, from, piece < left ? piece : left, MSG_NOSIGNAL);
        if (sent < 0 || take_bool())
            settle();
        if (sent < 0 && !run.sound)
            return;
        from += sent > 0 ? sent : 0;
        left -= sent > 0 ? (size_t)sent : 0;
    }
}

static void send_frame(void)
{
    static char bytes[sizeof(xpd_frame_t) + XPD_MOST_HEADER_BYTES + (128 << 10)];
    uint32_t number = run.sent++;
    xpd_frame_t *frame = &run.frames[number];
    *frame = (xpd_frame_t){.number = number, .bytes = take_below(take_bool() ? 128 << 10 : 200)};
    frame->header_bytes = (uint16_t)take_below(XPD_MOST_HEADER_BYTES + 1);
    char *header = mempcpy(bytes, frame, sizeof *frame);
    fill(header, frame->header_bytes, 2 * number);
    fill(header + frame->header_bytes, frame->bytes, 2 * number + 1);
    if (take_below(8) == 7) {
        run.sound = false;
        scribble(bytes, sizeof *frame);
    }
    write_in_pieces(bytes, sizeof *frame + frame->header_bytes + frame->bytes);
}

/* Its lanes never come, so what names one waits until the end. */
static void connect_anew(uint64_t serial)
{
    int ends[2];
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
    xpd_hello_t hello = {XPD_HELLO_MAGIC, 7, xpd_stream_address(run.worker)->id, serial,
                         .lanes = take_below(3)};
    if (take_below(8) == 7) {
        run.sound = false;
        scribble(&hello, sizeof hello);
    }
    if (xpd_stream_adopt(run.worker, ends[0], NULL, &hello) != XPD_OK)
        close(ends[0]);
    run.sender = ends[1];
}

void fuzz(void)
{
    run = (__typeof__(run)){.sound = true};
    REQUIRE(xpd_worker_open(&xpd_stream_transport, &(xpd_worker_options_t){.receiver = receive},
                            &run.worker) == XPD_OK);
    connect_anew(2);
    while (run.sent < MOST_FRAMES && input_left()) {
        send_frame();
        if (take_below(16) == 15) {
            run.sound = false;
            close(run.sender);
            connect_anew(take_below(4));
        }
    }
    settle();
    REQUIRE(!run.sound || run.landed == run.sent);
    run.worker->transport->close(run.worker);
    close(run.sender);
    REQUIRE(!run.pulls);
}
