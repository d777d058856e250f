/* expertctl diagnose */
#include "client/ctl/diagnose/diagnose.h"
#include "client/ctl/commands.h"
#include "client/ctl/report_source.h"

#define KEPT_RECORDS 1024

static const char about[] =
    "Says why a group is slow or stuck, with the evidence and a next step: late ranks, stalls,\n"
    "ranks out of step, lost ranks, slow links, idle NICs, fall-backs to TCP, hot experts and\n"
    "cold starts. In a pool: slow and stuck servers, and shards that are hot or have no server.\n"
    "The exit status is 0 whether or not it finds any.";

static xpd_status_t diagnose(const xpd_report_flags_t *flags, const xpd_diagnose_options_t *options,
                             cJSON *diagnosis)
{
    Expertd__V1__Report *report;
    XPD_TRY(xpd_report_get(flags, XPD_DIAGNOSE_RECORDS, &report));
    if (!flags->file && xpd_diagnose_needs_more(report)) {
        protobuf_c_message_free_unpacked(&report->base, NULL);
        XPD_TRY(xpd_report_get(flags, KEPT_RECORDS, &report));
    }
    xpd_status_t status = xpd_diagnose(report, options, diagnosis);
    protobuf_c_message_free_unpacked(&report->base, NULL);
    if (status == XPD_OK && *flags->group &&
        !cJSON_GetArraySize(cJSON_GetObjectItem(diagnosis, "groups")) &&
        !cJSON_GetArraySize(cJSON_GetObjectItem(diagnosis, "pools")))
        return xpd_fail(XPD_ERR_INVALID, "%s has no group \"%s\"",
                        flags->file ? flags->file : flags->addr, flags->group);
    return status;
}

static xpd_status_t print_json(const cJSON *diagnosis)
{
    char *text = cJSON_Print(diagnosis);
    if (!text)
        return xpd_fail(XPD_ERR_NO_MEMORY, "cannot write the diagnosis as JSON");
    puts(text);
    cJSON_free(text);
    return XPD_OK;
}

int xpd_ctl_diagnose(int argc, char **argv)
{
    xpd_diagnose_options_t options = {.threshold_ns = 0};
    const xpd_option_t own[] = {
        {"threshold", XPD_OPTION_TIME, &options.threshold_ns, "TIME",
         .help = "Ignore shorter delays. Default: 1ms for CPU groups, 50us for GPU groups",
         .high = 3600000},
        {.name = NULL}};
    xpd_report_flags_t flags;
    int exit_status = xpd_report_flags_read(&flags, own, about, argc, argv);
    if (exit_status >= 0)
        return exit_status;

    cJSON *diagnosis = cJSON_CreateObject();
    xpd_status_t status = diagnose(&flags, &options, diagnosis);
    if (status == XPD_OK && flags.json)
        status = print_json(diagnosis);
    else if (status == XPD_OK)
        xpd_diagnosis_print(diagnosis);
    cJSON_Delete(diagnosis);
    return status == XPD_OK ? XPD_EXIT_OK : xpd_report_complain();
}
