#include "client/ctl/bench/cell.h"

#include "client/ctl/bench/measure.h"
#include "proto/shape.h"

#include <cjson/cJSON.h>
#include <math.h>
#include <stdio.h>

const char *const xpd_report_combine_names[] = {"folded", "unfolded", NULL};

static bool add_us(cJSON *object, const char *name, double us)
{
    return cJSON_AddNumberToObject(object, name, round(us * 1000) / 1000);
}

static bool add_result(cJSON *list, const xpd_result_t *result)
{
    const xpd_cell_t *cell = &result->cell;
    cJSON *to = cJSON_CreateObject();
    return cJSON_AddItemToArray(list, to) && cJSON_AddNumberToObject(to, "nodes", cell->nodes) &&
           cJSON_AddNumberToObject(to, "ranks", cell->ranks) &&
           cJSON_AddNumberToObject(to, "tokens", cell->tokens) &&
           add_us(to, "dispatch_us", result->us[XPD_STEP_DISPATCH]) &&
           add_us(to, "combine_us", result->us[XPD_STEP_COMBINE]) &&
           add_us(to, "pair_us", result->us[XPD_STEP_PAIR]) &&
           add_us(to, "floor_us", result->us[XPD_STEP_FLOOR]) &&
           cJSON_AddBoolToObject(to, "checked", result->checked) &&
           cJSON_AddNumberToObject(to, "hidden", cell->hidden) &&
           cJSON_AddNumberToObject(to, "experts", cell->experts) &&
           cJSON_AddNumberToObject(to, "top_k", cell->top_k) &&
           cJSON_AddNumberToObject(to, "max_tokens", cell->max_tokens) &&
           cJSON_AddNumberToObject(to, "capacity", result->capacity) &&
           cJSON_AddStringToObject(to, "dtype", xpd_dtype_names[cell->dtype]) &&
           cJSON_AddStringToObject(to, "format", xpd_format_names[cell->format]) &&
           cJSON_AddStringToObject(to, "layout", xpd_layout_names[cell->layout]) &&
           cJSON_AddStringToObject(to, "combine", xpd_report_combine_names[cell->unfolded]) &&
           cJSON_AddBoolToObject(to, "in_place", cell->in_place) &&
           cJSON_AddBoolToObject(to, "dispatch_in_place", cell->dispatch_in_place) &&
           cJSON_AddBoolToObject(to, "node_folding", cell->node_folding) &&
           cJSON_AddBoolToObject(to, "fp8_combine", cell->fp8_combine) &&
           cJSON_AddStringToObject(to, "routing", xpd_routing_names[cell->routing]) &&
           cJSON_AddStringToObject(to, "executor", xpd_executor_names[result->setup.executor]) &&
           cJSON_AddNumberToObject(to, "sms", result->setup.sms) &&
           cJSON_AddStringToObject(to, "on_failure", xpd_policy_names[cell->on_failure]) &&
           cJSON_AddNumberToObject(to, "memory_budget", (double)cell->memory_budget) &&
           cJSON_AddBoolToObject(to, "mps", result->setup.mps) &&
           cJSON_AddBoolToObject(to, "processes", !result->threads) &&
           cJSON_AddBoolToObject(to, "eager", cell->eager) &&
           cJSON_AddNumberToObject(to, "pairs", cell->pairs) &&
           cJSON_AddNumberToObject(to, "replays", cell->replays) &&
           cJSON_AddNumberToObject(to, "sets", cell->sets) &&
           cJSON_AddNumberToObject(to, "seed", cell->seed);
}

xpd_status_t xpd_report_json(const xpd_result_t *results, int count)
{
    cJSON *root = cJSON_CreateObject();
    bool made = cJSON_AddStringToObject(root, "device", xpd_device_names[results->cell.device]) &&
                cJSON_AddStringToObject(root, "device_name", results->setup.device_name);
    cJSON *list = cJSON_AddArrayToObject(root, "results");
    for (int i = 0; i < count; i++)
        made = made && list && add_result(list, &results[i]);
    char *text = made ? cJSON_Print(root) : NULL;
    cJSON_Delete(root);
    if (!text)
        return xpd_fail(XPD_ERR_NO_MEMORY, "no memory for the JSON text");
    puts(text);
    cJSON_free(text);
    return xpd_report_flush();
}

xpd_status_t xpd_report_flush(void)
{
    if (fflush(stdout) != 0 || ferror(stdout))
        return xpd_fail(XPD_ERR_SYSTEM, "cannot write the results: %m");
    return XPD_OK;
}
