/* expertctl events */
#include "base/text.h"
#include "base/wait.h"
#include "client/ctl/commands.h"
#include "client/ctl/rpc.h"

#include <cJSON.h>
#include <expertd.pb-c.h>
#include <grpc/health/v1/health.pb-c.h>
#include <inttypes.h>
#include <string.h>
#include <time.h>

static const char about[] = "Prints what happens to one daemon's groups and peers, until it stops.";

static struct {
    const char *addr, *group, *job;
    int64_t timeout_ns;
    bool past, once, json, help;
} flags = {XPD_DEFAULT_ADDRESS, "", .timeout_ns = 5 * XPD_SECOND};

static const xpd_option_t options[] = {
    XPD_TARGET_OPTIONS(&flags.addr),
    {"timeout", XPD_OPTION_TIME, &flags.timeout_ns, "SECONDS",
     .help = "How long to wait for the daemon at first. Default: 5", .low = 1, .high = 3600000},
    {"group", XPD_OPTION_TEXT, &flags.group, "NAME", .help = "Only this group's"},
    {"job", XPD_OPTION_TEXT, &flags.job, "TEXT", .help = "Only this job's"},
    {"past", XPD_OPTION_SWITCH, &flags.past, .help = "Begin with those that the daemon has kept"},
    {"once", XPD_OPTION_SWITCH, &flags.once, .help = "Print only those, and exit"},
    {"json", XPD_OPTION_SWITCH, &flags.json, .help = "Print each as a line of JSON"},
    {"help", XPD_OPTION_SWITCH, &flags.help, .help = "Print this and exit"},
    {.name = NULL},
};

static void print_text(const Expertd__V1__Event *event)
{
    char stamp[32], line[2 * XPD_MESSAGE_BYTES];
    struct tm utc;
    strftime(stamp, sizeof stamp, "%FT%T", gmtime_r(&(time_t){event->unix_ns / XPD_SECOND}, &utc));
    snprintf(line, sizeof line, "%s.%03lldZ %-15s %s%s%s%s", stamp,
             event->unix_ns % XPD_SECOND / XPD_MS, event->kind, event->text,
             *event->job ? " (job " : "", event->job, *event->job ? ")" : "");
    xpd_make_printable(line);
    puts(line);
}

static xpd_status_t print_json(const Expertd__V1__Event *event)
{
    char time[24]; /* cJSON's own numbers would round it. */
    snprintf(time, sizeof time, "%" PRId64, event->unix_ns);
    cJSON *json = cJSON_CreateObject();
    cJSON_AddNumberToObject(json, "sequence", (double)event->sequence);
    cJSON_AddRawToObject(json, "unix_ns", time);
    cJSON_AddStringToObject(json, "node", event->node);
    cJSON_AddStringToObject(json, "kind", event->kind);
    cJSON_AddStringToObject(json, "group", event->group);
    cJSON_AddStringToObject(json, "text", event->text);
    cJSON_AddNumberToObject(json, "lost", (double)event->lost);
    cJSON_AddStringToObject(json, "job", event->job);
    char *line = cJSON_PrintUnformatted(json);
    cJSON_Delete(json);
    if (!line)
        return xpd_fail(XPD_ERR_NO_MEMORY, "cannot write an event as JSON");
    puts(line);
    cJSON_free(line);
    return XPD_OK;
}

static xpd_status_t print(const ProtobufCMessage *message)
{
    const Expertd__V1__Event *event = (const Expertd__V1__Event *)message;
    if (flags.job && !event->lost && strcmp(event->job, flags.job) != 0)
        return XPD_OK;
    if (flags.json)
        XPD_TRY(print_json(event));
    else
        print_text(event);
    return fflush(stdout) == 0 ? XPD_OK : xpd_fail(XPD_ERR_SYSTEM, "cannot print them: %m");
}

/* The stream has no deadline, so a call that has one goes first. */
static xpd_status_t find_daemon(const xpd_address_t *address)
{
    Grpc__Health__V1__HealthCheckRequest request = GRPC__HEALTH__V1__HEALTH_CHECK_REQUEST__INIT;
    request.service = XPD_CONTROL_SERVICE;
    const xpd_rpc_t rpc = {XPD_HEALTH_CHECK_PATH, &request.base,
                           &grpc__health__v1__health_check_response__descriptor};
    ProtobufCMessage *reply;
    XPD_TRY(xpd_ctl_call(address, (double)flags.timeout_ns / XPD_SECOND, &rpc, &reply));
    protobuf_c_message_free_unpacked(reply, NULL);
    return XPD_OK;
}

static xpd_status_t watch(const xpd_address_t *address)
{
    XPD_TRY(find_daemon(address));
    Expertd__V1__EventsRequest request = EXPERTD__V1__EVENTS_REQUEST__INIT;
    request.group = (char *)flags.group;
    request.past = flags.past;
    request.once = flags.once;
    char text[XPD_ADDRESS_TEXT];
    const xpd_rpc_t rpc = {XPD_EVENTS_PATH, &request.base, &expertd__v1__event__descriptor};
    xpd_status_t status = xpd_ctl_stream(address, &rpc, print);
    if (status != XPD_OK)
        xpd_set_error("the events of %s have ended: %s", xpd_address_text(address, text),
                      xpd_last_error());
    return status;
}

static xpd_status_t configure(int argc, char **argv, xpd_address_t *address)
{
    XPD_TRY(xpd_options_parse(options, argc, argv));
    XPD_TRY(xpd_ctl_check_target(flags.addr, address));
    return *flags.group ? xpd_check_name("--group", flags.group) : XPD_OK;
}

int xpd_ctl_events(int argc, char **argv)
{
    xpd_address_t address;
    xpd_status_t status = configure(argc, argv, &address);
    if (flags.help)
        return xpd_ctl_help(argv[0], about, options);
    if (status != XPD_OK)
        return xpd_ctl_complain(XPD_EXIT_USAGE);
    return watch(&address) == XPD_OK ? XPD_EXIT_OK : xpd_ctl_complain(XPD_EXIT_FAILURE);
}
