#include "client/ctl/diagnose/diagnose.h"

#include "client/ctl/diagnose/calls.h"
#include "client/ctl/diagnose/inquiry.h"

#include <string.h>

typedef struct {
    xpd_inquiry_t inquiry;
    cJSON *groups;
} survey_t;

static bool has_ended(const Expertd__V1__GroupReport *group)
{
    return strcmp(group->state, "ended") == 0;
}

static bool runs_again(const xpd_node_report_t *node, const Expertd__V1__GroupReport *ended)
{
    for (size_t i = 0; i < node->n_groups; i++)
        if (!has_ended(node->groups[i]) && strcmp(node->groups[i]->name, ended->name) == 0 &&
            strcmp(node->groups[i]->job, ended->job) == 0)
            return true;
    return false;
}

static void examine(const xpd_whole_group_t *group, void *context)
{
    survey_t *survey = context;
    xpd_inquiry_t *inquiry = &survey->inquiry;
    const Expertd__V1__GroupReport *first = group->first;
    inquiry->group = group;
    inquiry->ranks = first->ranks;
    inquiry->on_gpu = strcmp(first->device, "cuda") == 0;
    inquiry->ended = has_ended(first);

    xpd_find_masks(inquiry);
    if (inquiry->ended)
        xpd_find_failure(inquiry);
    else
        xpd_find_stalls(inquiry);
    /* How fast its predecessor was says nothing about a group that was started again. */
    if (inquiry->ended && runs_again(inquiry->report->nodes[0], first))
        return;
    xpd_calls_t calls = xpd_calls_line_up(inquiry);
    xpd_find_late_ranks(inquiry, &calls);
    xpd_find_slow_links(inquiry);
    xpd_find_slow_paths(inquiry);
    xpd_find_hot_experts(inquiry);
    xpd_find_cold_starts(inquiry, &calls);
    xpd_inquiry_release(inquiry);

    cJSON *entry = xpd_inquiry_add(inquiry, survey->groups, NULL, cJSON_CreateObject());
    xpd_inquiry_add(inquiry, entry, "name", xpd_printable_json(first->name));
    xpd_inquiry_add(inquiry, entry, "job", xpd_printable_json(first->job));
    xpd_inquiry_add(inquiry, entry, "state", xpd_printable_json(first->state));
    xpd_inquiry_add(inquiry, entry, "operations", cJSON_CreateNumber((double)calls.operations));
    xpd_inquiry_add(inquiry, entry, "marked_calls", cJSON_CreateNumber((double)calls.marked_calls));
}

static void check_overlap(const xpd_whole_group_t *group, void *needs_more)
{
    uint64_t least = UINT64_MAX, most = 0;
    for (uint32_t rank = 0; rank < group->first->ranks; rank++) {
        const xpd_rank_report_t *member = group->members[rank];
        if (!member || !member->n_records)
            continue;
        uint64_t newest = member->records[member->n_records - 1]->epoch;
        least = newest < least ? newest : least;
        most = newest > most ? newest : most;
    }
    *(bool *)needs_more |= most > least && most - least > XPD_DIAGNOSE_RECORDS / 2;
}

bool xpd_diagnose_needs_more(const Expertd__V1__Report *report)
{
    bool needs_more = false;
    xpd_report_visit(report, check_overlap, &needs_more);
    return needs_more;
}

static void list_missing(xpd_inquiry_t *inquiry, cJSON *list)
{
    for (size_t i = 0; i < inquiry->report->n_missing; i++) {
        const Expertd__V1__MissingNode *missing = inquiry->report->missing[i];
        cJSON *entry = xpd_inquiry_add(inquiry, list, NULL, cJSON_CreateObject());
        xpd_inquiry_add(inquiry, entry, "node", xpd_printable_json(missing->node));
        xpd_inquiry_add(inquiry, entry, "address", xpd_printable_json(missing->address));
        xpd_inquiry_add(inquiry, entry, "reason", xpd_printable_json(missing->reason));
    }
}

xpd_status_t xpd_diagnose(const Expertd__V1__Report *report, const xpd_diagnose_options_t *options,
                          cJSON *object)
{
    survey_t survey = {.inquiry.report = report};
    xpd_inquiry_t *inquiry = &survey.inquiry;
    inquiry->threshold_ns = options ? (double)options->threshold_ns : 0;
    inquiry->findings = xpd_inquiry_add(inquiry, object, "findings", cJSON_CreateArray());
    survey.groups = xpd_inquiry_add(inquiry, object, "groups", cJSON_CreateArray());
    list_missing(inquiry, xpd_inquiry_add(inquiry, object, "missing", cJSON_CreateArray()));
    xpd_report_visit(report, examine, &survey);
    inquiry->group = NULL;
    inquiry->ended = false;
    xpd_examine_pools(inquiry, xpd_inquiry_add(inquiry, object, "pools", cJSON_CreateArray()));
    xpd_find_nic_faults(inquiry);
    if (inquiry->out_of_memory)
        return xpd_fail(XPD_ERR_NO_MEMORY, "there is not enough memory for the diagnosis");
    return XPD_OK;
}
