#ifndef XPD_CLIENT_CTL_POOL_TEXT_H
#define XPD_CLIENT_CTL_POOL_TEXT_H

#include <report.pb-c.h>
#include <stdio.h>

/* Zeros if the report has none. */
const Expertd__V1__Work *xpd_recent_work(const Expertd__V1__Server *server);

/* Each lists so many servers of a pool at most, and returns how many lines it took. */
int xpd_write_pool(FILE *to, const Expertd__V1__Pool *pool, size_t most_lines);
int xpd_write_reported_pools(FILE *to, const Expertd__V1__Report *report, size_t most_lines);

#endif
