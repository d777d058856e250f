/* expertctl top */
#include "client/ctl/top/top.h"
#include "base/wait.h"
#include "client/ctl/commands.h"
#include "client/ctl/heat_map.h"
#include "client/ctl/rpc.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define PLAIN_WIDTH 80

static const char about[] =
    "Shows each group's rates, stalls and wait matrix over the last interval, until q or Ctrl-C.\n"
    "If the output is no terminal, or with --count or --file, frames are printed one after "
    "another.\n"
    "--json prints each interval's report instead. $NO_COLOR turns colours off.";

typedef struct {
    const xpd_report_flags_t *flags;
    Expertd__V1__Report *report;
    char error[XPD_MESSAGE_BYTES];
    atomic_bool done;
} fetch_t;

static void fetch_report(fetch_t *fetch)
{
    if (xpd_report_get(fetch->flags, 0, &fetch->report) == XPD_OK)
        return;
    fetch->report = NULL;
    snprintf(fetch->error, sizeof fetch->error, "%s", xpd_last_error());
}

static void advance(xpd_frame_t *frame, const fetch_t *fetch)
{
    protobuf_c_message_free_unpacked((ProtobufCMessage *)frame->before, NULL);
    frame->before = frame->now;
    frame->now = fetch->report;
    memcpy(frame->error, fetch->error, sizeof frame->error);
}

static int print_frames(xpd_frame_t *frame, int64_t interval_ns, int32_t count)
{
    for (int64_t printed = 1;; printed++) {
        int64_t due = xpd_now_ns() + interval_ns;
        fetch_t fetch = {.flags = frame->flags};
        fetch_report(&fetch);
        advance(frame, &fetch);
        if (!frame->now)
            xpd_report_complain();
        else if (!frame->flags->json)
            xpd_frame_write(stdout, frame);
        else if (xpd_ctl_print_message(&frame->now->base) != XPD_OK)
            return xpd_report_complain();
        if (fflush(stdout) != 0 || printed == count)
            return frame->now ? XPD_EXIT_OK : XPD_EXIT_FAILURE;
        int64_t left = due - xpd_now_ns();
        if (left > 0)
            xpd_sleep_ns(left);
    }
}

static void *fetch_aside(void *argument)
{
    fetch_t *fetch = argument;
    fetch_report(fetch);
    fetch->done = true;
    xpd_terminal_wake();
    return NULL;
}

static void draw(xpd_frame_t *frame)
{
    char *text = NULL;
    size_t bytes;
    FILE *to = open_memstream(&text, &bytes);
    if (!to)
        return;
    xpd_terminal_size(&frame->width, &frame->height);
    xpd_frame_write(to, frame);
    if (fclose(to) == 0)
        xpd_terminal_show(text);
    free(text);
}

/* Another thread asks, so that keys and resizes are heeded while a daemon does not answer. */
static int watch(xpd_frame_t *frame, int64_t interval_ns)
{
    if (xpd_terminal_open() != XPD_OK)
        return xpd_report_complain();
    fetch_t fetch = {.flags = frame->flags};
    pthread_t thread;
    bool asking = false;
    xpd_terminal_event_t event = XPD_TERMINAL_WOKEN;
    for (int64_t due = 0; event != XPD_TERMINAL_QUIT;) {
        if (asking && atomic_exchange(&fetch.done, false)) {
            pthread_join(thread, NULL);
            advance(frame, &fetch);
            asking = false;
        }
        frame->page += event == XPD_TERMINAL_NEXT;
        draw(frame);
        int64_t now = xpd_now_ns();
        if (!asking && now >= due) {
            due = now + interval_ns;
            asking = pthread_create(&thread, NULL, fetch_aside, &fetch) == 0;
        }
        event = xpd_terminal_await(asking ? -1 : due - now);
    }
    xpd_terminal_close();
    if (asking)
        _exit(XPD_EXIT_OK); /* Exit handlers would pull gRPC from under that thread. */
    return XPD_EXIT_OK;
}

int xpd_ctl_top(int argc, char **argv)
{
    int64_t interval_ns = XPD_SECOND;
    int32_t count = 0;
    const xpd_option_t own[] = {{"interval", XPD_OPTION_TIME, &interval_ns, "TIME",
                                 "Between frames. Default: 1s", .low = 50, .high = 3600000},
                                {"count", XPD_OPTION_NUMBER, &count, "N",
                                 "Print this many frames and exit", .low = 1, .high = INT32_MAX},
                                {.name = NULL}};
    xpd_report_flags_t flags;
    int exit_status = xpd_report_flags_read(&flags, own, about, argc, argv);
    if (exit_status >= 0)
        return exit_status;

    xpd_frame_t frame = {.flags = &flags,
                         .error = "Asking...",
                         .width = PLAIN_WIDTH,
                         .colour = xpd_output_takes_colour()};
    if (flags.file && !count)
        count = 1;
    bool live = xpd_output_is_terminal() && !count && !flags.json;
    exit_status = live ? watch(&frame, interval_ns) : print_frames(&frame, interval_ns, count);
    protobuf_c_message_free_unpacked((ProtobufCMessage *)frame.before, NULL);
    protobuf_c_message_free_unpacked((ProtobufCMessage *)frame.now, NULL);
    return exit_status;
}
