#include "client/ctl/scenario/scenario.h"

#include "client/ctl/bench/cell.h"
#include "client/ctl/bench/measure.h"
#include "client/ctl/commands.h"
#include "client/ctl/diagnose/diagnose.h"
#include "client/ctl/table.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    xpd_stage_t *stage;
    xpd_outcomes_t acts[XPD_MOST_ACTS];
    int act_count, complete; /* The latter counts acts of ranks whose records are all there. */
} answer_t;

/* Adds this rank's `weight` to the means. Returns whether every record was found. */
static bool add_rank(xpd_outcome_t *to, double weight, const xpd_act_t *act, xpd_notes_t *notes,
                     const Expertd__V1__RankReport *member)
{
    qsort(notes->ns, (size_t)act->rounds, sizeof *notes->ns, xpd_doubles_ascending);
    to->stopwatch_best_ns += weight * notes->ns[0];
    to->stopwatch_median_ns += weight * notes->ns[act->rounds / 2];
    weight /= act->rounds;
    for (int round = 0; round < act->rounds; round++)
        to->stopwatch_mean_ns += weight * notes->ns[round];
    uint64_t found = 0;
    for (size_t i = 0; !act->mark && i < member->n_records; i++) {
        const Expertd__V1__Record *record = member->records[i];
        if (record->epoch <= notes->after || record->epoch > notes->last)
            continue;
        found++;
        to->peer_ns += weight * (double)record->peer_ns;
        to->network_ns += weight * (double)record->network_ns;
        to->moving_ns += weight * (double)record->moving_ns;
        to->total_ns = to->peer_ns + to->network_ns + to->moving_ns;
    }
    to->operations += weight * (double)found;
    for (size_t i = 0; act->mark && i < member->n_spans; i++) {
        const Expertd__V1__Span *span = member->spans[i];
        if (strcmp(span->label, act->mark) != 0 || span->number <= notes->after ||
            span->number > notes->last)
            continue;
        found++;
        to->total_ns += weight * (double)(span->ended_ns - span->began_ns);
    }
    return found == notes->last - notes->after;
}

static void add_group(const xpd_whole_group_t *group, void *context)
{
    answer_t *answer = context;
    const xpd_scenario_t *scenario = answer->stage->scenario;
    for (int act = 0; act < answer->act_count; act++) {
        for (int rank = 0; rank < scenario->ranks && group->members[rank]; rank++) {
            xpd_notes_t *notes = &answer->stage->notes[act][rank];
            add_rank(&answer->acts[act].all, 1.0 / scenario->ranks, &scenario->acts[act], notes,
                     group->members[rank]);
            answer->complete += add_rank(&answer->acts[act].ranks[rank], 1, &scenario->acts[act],
                                         notes, group->members[rank]);
        }
    }
}

static const xpd_outcome_t *begin_row(const answer_t *answer, size_t index, xpd_row_t *row)
{
    const xpd_scenario_t *scenario = answer->stage->scenario;
    int act = (int)index / scenario->ranks, rank = (int)index % scenario->ranks;
    xpd_row_add(row, "%s", rank ? " " : scenario->acts[act].name);
    xpd_row_add(row, "%d", rank);
    return &answer->acts[act].ranks[rank];
}

static void describe_stopwatch(const void *answer, size_t index, xpd_row_t *row)
{
    const xpd_outcome_t *outcome = begin_row(answer, index, row);
    xpd_row_add(row, "%s", XPD_TIME(outcome->stopwatch_mean_ns));
    xpd_row_add(row, "%s", XPD_TIME(outcome->stopwatch_median_ns));
    xpd_row_add(row, "%s", XPD_TIME(outcome->stopwatch_best_ns));
}

static void describe_split(const void *answer, size_t index, xpd_row_t *row)
{
    const xpd_outcome_t *outcome = begin_row(answer, index, row);
    xpd_row_add(row, "%s", XPD_TIME(outcome->total_ns));
    if (outcome->operations == 0)
        return;
    xpd_row_add(row, "%s", XPD_TIME(outcome->peer_ns));
    xpd_row_add(row, "%s", XPD_TIME(outcome->network_ns));
    xpd_row_add(row, "%s", XPD_TIME(outcome->moving_ns));
}

static void print_text(const answer_t *answer, const cJSON *diagnosis)
{
    static const xpd_table_t stopwatch = {{"CALL", "RANK", "MEAN", "MEDIAN", "BEST"},
                                          .describe = describe_stopwatch};
    static const xpd_table_t split = {{"CALL", "RANK", "MEAN =", "PEER +", "NETWORK +", "MOVING"},
                                      .describe = describe_split};
    static const xpd_table_t spans = {{"CALL", "RANK", "MEAN SPAN"}, .describe = describe_split};
    const xpd_scenario_t *scenario = answer->stage->scenario;
    size_t rows = (size_t)answer->act_count * scenario->ranks;
    puts("What a stopwatch around the call sees:\n");
    xpd_table_print(&stopwatch, answer, rows);
    puts("\nWhat the records say:\n");
    xpd_table_print(scenario->acts->mark ? &spans : &split, answer, rows);
    putchar('\n');
    scenario->conclude(answer->acts);
    puts("\nWhat expertctl diagnose finds:\n");
    xpd_diagnosis_print(diagnosis);
}

static bool add_result(cJSON *list, const xpd_act_t *act, int rank, const xpd_outcome_t *outcome)
{
    const struct {
        const char *name;
        double value;
    } fields[] = {{"rank", rank},
                  {"rounds", act->rounds},
                  {"operations_per_call", outcome->operations},
                  {"stopwatch_mean_ns", outcome->stopwatch_mean_ns},
                  {"stopwatch_median_ns", outcome->stopwatch_median_ns},
                  {"stopwatch_best_ns", outcome->stopwatch_best_ns},
                  {"total_ns", outcome->total_ns},
                  {"peer_ns", outcome->peer_ns},
                  {"network_ns", outcome->network_ns},
                  {"moving_ns", outcome->moving_ns}};
    cJSON *to = cJSON_CreateObject();
    bool made = cJSON_AddItemToArray(list, to) && cJSON_AddStringToObject(to, "call", act->name);
    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++)
        made = made && cJSON_AddNumberToObject(to, fields[i].name, round(fields[i].value));
    return made;
}

static xpd_status_t print_json(const answer_t *answer, cJSON *root)
{
    const xpd_scenario_t *scenario = answer->stage->scenario;
    cJSON *list = cJSON_AddArrayToObject(root, "results");
    bool made = list && cJSON_AddStringToObject(root, "scenario", scenario->name);
    for (int act = 0; act < answer->act_count; act++)
        for (int rank = 0; made && rank < scenario->ranks; rank++)
            made = add_result(list, &scenario->acts[act], rank, &answer->acts[act].ranks[rank]);
    char *text = made ? cJSON_Print(root) : NULL;
    if (!text)
        return xpd_fail(XPD_ERR_NO_MEMORY, "no memory for the JSON text");
    puts(text);
    cJSON_free(text);
    return XPD_OK;
}

xpd_status_t xpd_scenario_answer(xpd_stage_t *stage, const Expertd__V1__Report *records,
                                 const Expertd__V1__Report *to_diagnose)
{
    answer_t answer = {.stage = stage};
    while (stage->scenario->acts[answer.act_count].name)
        answer.act_count++;
    xpd_report_visit(records, add_group, &answer);
    if (answer.complete != answer.act_count * stage->scenario->ranks)
        return xpd_fail(XPD_ERR_SYSTEM, "the daemons' report lacks some of the calls' records");
    cJSON *root = cJSON_CreateObject();
    xpd_status_t status = xpd_diagnose(to_diagnose, NULL, root);
    if (status == XPD_OK && stage->source.json)
        status = print_json(&answer, root);
    else if (status == XPD_OK)
        print_text(&answer, root);
    cJSON_Delete(root);
    return status == XPD_OK ? xpd_report_flush() : status;
}
