/* What several commands look up in a report, or say of it. */
#ifndef XPD_CLIENT_CTL_REPORT_TEXT_H
#define XPD_CLIENT_CTL_REPORT_TEXT_H

#include "client/ctl/report_source.h"
#include "client/ctl/table.h"

/* A line for each node that did not reply, and one if the flags match no group. */
void xpd_write_absences(FILE *to, const Expertd__V1__Report *report,
                        const xpd_report_flags_t *flags);

#define XPD_TITLE_TEXT (2 * XPD_MAX_NAME + 16)
/* Its name, and its job if it has one. */
const char *xpd_group_title(const Expertd__V1__GroupReport *group, char text[XPD_TITLE_TEXT]);
#define XPD_TITLE(group) xpd_group_title(group, (char[XPD_TITLE_TEXT]){0})

void xpd_write_group_heading(FILE *to, const Expertd__V1__GroupReport *group);

/* Such as "waiting 6.1 s for rank 2 at epoch 7 (combine)". Empty unless waiting or in a span. */
const char *xpd_activity_text(const Expertd__V1__RankReport *rank, char text[XPD_MESSAGE_BYTES]);
bool xpd_is_stalled(const Expertd__V1__RankReport *rank);

/* NULL if the rank has run none, or is NULL itself. `label` is empty unless `kind` is mark. */
const Expertd__V1__OperationStats *xpd_stats_of(const Expertd__V1__RankReport *rank,
                                                const char *kind, const char *label);

/* One of each kind and label that any rank has, up to XPD_MOST_OPERATIONS. Marks come last. */
#define XPD_MOST_OPERATIONS 256
size_t xpd_list_operations(const xpd_whole_group_t *group,
                           const Expertd__V1__OperationStats *list[XPD_MOST_OPERATIONS]);

bool xpd_is_mark(const Expertd__V1__OperationStats *operation);
void xpd_row_add_operation(xpd_row_t *row, const Expertd__V1__OperationStats *operation);

/* Whether it counts anything but bytes, and the sum of a device's counters that do. */
bool xpd_counts_trouble(const Expertd__V1__PortCounter *counter);
double xpd_trouble_per_second(const Expertd__V1__DeviceStats *device);

/* A distribution that was left out is empty. */
const Expertd__V1__Distribution *xpd_or_empty(const Expertd__V1__Distribution *distribution);

#endif
