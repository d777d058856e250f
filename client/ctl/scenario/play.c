#include "client/ctl/scenario/scenario.h"

#include "base/wait.h"
#include "client/ctl/bench/site.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

static xpd_status_t make_call(xpd_player_t *player)
{
    const xpd_act_t *act = player->act;
    if (act->mark)
        XPD_TRY(xpd_mark(player->group, NULL, act->mark));
    XPD_TRY(act->call(player));
    return act->mark ? xpd_mark(player->group, NULL, NULL) : XPD_OK;
}

/* The newest epoch; or for an act with marks, the spans that the acts before `next` have made. */
static xpd_status_t find_place(const xpd_player_t *player, const xpd_act_t *next, uint64_t *place)
{
    const char *mark = player->act->mark;
    xpd_timing_t timing = {.size = sizeof timing};
    if (!mark)
        XPD_TRY(xpd_last_timing(player->group, &timing));
    *place = timing.epoch;
    for (const xpd_act_t *act = player->stage->scenario->acts; mark && act < next; act++)
        if (act->mark && strcmp(act->mark, mark) == 0)
            *place += (uint64_t)act->rounds;
    return XPD_OK;
}

static xpd_status_t play_act(xpd_player_t *player, xpd_notes_t *notes)
{
    const xpd_act_t *act = player->act;
    for (int round = 0; notes && round < act->warm_ups; round++)
        XPD_TRY(make_call(player));
    if (notes)
        XPD_TRY(find_place(player, act, &notes->after));
    XPD_TRY(xpd_team_barrier(player->team));
    for (int round = 0; round < act->rounds; round++) {
        if (act->prepare)
            XPD_TRY(act->prepare(player, round));
        if (!notes)
            continue;
        int64_t start = xpd_now_ns();
        XPD_TRY(make_call(player));
        notes->ns[round] = (double)(xpd_now_ns() - start);
    }
    return notes ? find_place(player, act + 1, &notes->last) : XPD_OK;
}

static xpd_status_t play_acts(xpd_player_t *player)
{
    xpd_stage_t *stage = player->stage;
    for (int act = 0; stage->scenario->acts[act].name; act++) {
        player->act = &stage->scenario->acts[act];
        XPD_TRY(play_act(player, player->group ? &stage->notes[act][player->rank] : NULL));
    }
    return xpd_team_barrier(player->team);
}

static xpd_status_t join(xpd_player_t *player)
{
    const xpd_scenario_t *scenario = player->stage->scenario;
    char label[32];
    snprintf(label, sizeof label, "demo-%d", player->rank);
    const xpd_config_t config = {.size = sizeof config,
                                 .name = scenario->name,
                                 .job = XPD_OWN_JOB,
                                 .socket = player->stage->sockets[player->rank],
                                 .rank = player->rank,
                                 .ranks = scenario->ranks,
                                 .experts = scenario->ranks,
                                 .top_k = 1,
                                 .hidden = scenario->hidden,
                                 .max_tokens = scenario->max_tokens,
                                 .interrupted = xpd_team_stopping,
                                 .context = player->team,
                                 .label = label};
    XPD_TRY(xpd_join(&config, &player->group));
    size_t tokens = (size_t)scenario->max_tokens, bytes = tokens * scenario->hidden * 2;
    XPD_TRY(xpd_alloc(player->group, bytes, &player->in));
    XPD_TRY(xpd_alloc(player->group, bytes, &player->out));
    XPD_TRY(xpd_alloc(player->group, tokens * sizeof *player->ids, (void **)&player->ids));
    for (size_t token = 0; token < tokens; token++)
        player->ids[token] = (player->rank + 1) % scenario->ranks;
    return XPD_OK;
}

/* Only this child starts gRPC, which would not survive a fork. */
static xpd_status_t observe(xpd_player_t *player)
{
    XPD_TRY(play_acts(player));
    Expertd__V1__Report *report;
    XPD_TRY(xpd_report_get(&player->stage->source, XPD_SCENARIO_RECORDS, &report));
    xpd_status_t status =
        xpd_scenario_answer(player->stage, report, player->caught ? player->caught : report);
    expertd__v1__report__free_unpacked(report, NULL);
    return status;
}

static xpd_status_t play(xpd_team_t *team, int rank, void *stage)
{
    xpd_player_t player = {.stage = stage, .team = team, .rank = rank};
    bool observer = rank == player.stage->scenario->ranks;
    xpd_status_t status = observer ? observe(&player) : join(&player);
    if (status == XPD_OK && !observer)
        status = play_acts(&player);
    if (status == XPD_OK) /* The group must run until it has been looked at. */
        status = xpd_team_barrier(team);
    xpd_team_fail(team, status); /* Before the others learn of it as a lost rank. */
    protobuf_c_message_free_unpacked((ProtobufCMessage *)player.caught, NULL);
    xpd_free(player.in);
    xpd_free(player.out);
    xpd_free(player.ids);
    xpd_leave(player.group);
    return status;
}

static xpd_status_t run_team(const xpd_scenario_t *scenario, const xpd_site_t *site, bool json)
{
    xpd_stage_t *stage;
    XPD_TRY(xpd_team_share(sizeof *stage, (void **)&stage));
    stage->scenario = scenario;
    stage->source = (xpd_report_flags_t){site->daemons[0].address, scenario->name,
                                         .timeout_ns = 30 * XPD_SECOND, .json = json};
    for (int rank = 0; rank < scenario->ranks; rank++)
        stage->sockets[rank] =
            site->nodes.sockets[xpd_nodes_of_rank(&site->nodes, rank, scenario->ranks)];
    xpd_status_t status = xpd_team_run(0, scenario->ranks + 1, false, play, stage);
    munmap(stage, sizeof *stage);
    return status;
}

int xpd_scenario_play(const xpd_scenario_t *scenario, bool json)
{
    xpd_site_t site = {.opened = 0};
    xpd_status_t status = scenario->set_up ? scenario->set_up() : XPD_OK;
    if (status == XPD_OK)
        status = xpd_site_open(&site, scenario->nodes, NULL, 0, false);
    if (status == XPD_OK && !json)
        printf("%s\n\n", scenario->story);
    if (status == XPD_OK)
        status = run_team(scenario, &site, json);
    return xpd_site_close(&site, "demo", status);
}
