/* What a scenario prints: the stopwatch's view, then the records' and the diagnosis. */
#ifndef XPD_CLIENT_CTL_SCENARIO_ANSWER_H
#define XPD_CLIENT_CTL_SCENARIO_ANSWER_H

#include "client/ctl/scenario/scenario.h"

xpd_status_t xpd_scenario_answer(xpd_stage_t *stage, const Expertd__V1__Report *records,
                                 const Expertd__V1__Report *to_diagnose);

#endif
