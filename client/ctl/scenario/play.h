/* Runs a scenario, and prints what it shows. */
#ifndef XPD_CLIENT_CTL_SCENARIO_PLAY_H
#define XPD_CLIENT_CTL_SCENARIO_PLAY_H

#include "client/ctl/scenario/scenario.h"

/* Returns the exit status. */
int xpd_scenario_play(const xpd_scenario_t *scenario, bool json);

#endif
