/* Where the commands that show a report get it: from a daemon, or from a file that one wrote. */
#ifndef XPD_CLIENT_CTL_REPORT_SOURCE_H
#define XPD_CLIENT_CTL_REPORT_SOURCE_H

#include "base/options.h"

#include <report.pb-c.h>

typedef struct {
    const char *addr, *group, *file, *job;
    int64_t timeout_ns;
    bool json, help;
} xpd_report_flags_t;

/*
 * Reads the flags above, TLS's flags and the command's `own`, which may be NULL. Returns -1 to go
 * on, or else the exit status, having printed the help or the error.
 */
int xpd_report_flags_read(xpd_report_flags_t *flags, const xpd_option_t *own, const char *about,
                          int argc, char **argv);

/*
 * With no `records`, only statistics. Its text is printable UTF-8, whatever the source held. Free
 * it with protobuf_c_message_free_unpacked().
 */
xpd_status_t xpd_report_get(const xpd_report_flags_t *flags, uint32_t records,
                            Expertd__V1__Report **report);

/* Prints xpd_last_error(), made printable, and returns the exit status of a failure. */
int xpd_report_complain(void);

/* One group, put together from its nodes' parts. It points into the report. */
typedef struct {
    const Expertd__V1__GroupReport *first; /* The first node's part. */
    /* The same, or one that has failed: a node whose ranks had all exited may never hear of that.
     */
    const Expertd__V1__GroupReport *ending;
    /* By rank. Both are NULL for the ranks of a node that did not reply. */
    const Expertd__V1__RankReport *members[XPD_MAX_RANKS];
    const Expertd__V1__NodeReport *nodes[XPD_MAX_RANKS];
    const char *node_names[XPD_MAX_RANKS]; /* Known for those too. */
    bool masked[XPD_MAX_RANKS];            /* These have no member. */
} xpd_whole_group_t;

/* Calls `visit` on each group that the first node has a part of. */
void xpd_report_visit(const Expertd__V1__Report *report,
                      void (*visit)(const xpd_whole_group_t *, void *), void *context);

#endif
