/* A rank's recent records and spans, as the messages of report.proto. */
#ifndef XPD_SERVER_TIMING_MESSAGES_H
#define XPD_SERVER_TIMING_MESSAGES_H

#include "server/timing/history.h"

/* Empty for 0. */
extern const char *const xpd_kind_names[XPD_KINDS];

void xpd_describe_wait(const xpd_wait_t *wait, Expertd__V1__Wait *message);
/* Adds the newest `most` of each. Needs the rank's lock. */
void xpd_add_records(xpd_arena_t *arena, const xpd_rank_history_t *rank, uint32_t most,
                     Expertd__V1__RankReport *report);

#endif
