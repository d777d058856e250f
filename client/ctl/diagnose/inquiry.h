/* What a family of findings is given, and how it writes a finding. */
#ifndef XPD_CLIENT_CTL_DIAGNOSE_INQUIRY_H
#define XPD_CLIENT_CTL_DIAGNOSE_INQUIRY_H

#include "client/ctl/commands.h"
#include "client/ctl/report_source.h"

#include <cJSON.h>

/* inquiry.c */
typedef Expertd__V1__NodeReport xpd_node_report_t;
typedef Expertd__V1__RankReport xpd_rank_report_t;

typedef struct {
    const Expertd__V1__Report *report;
    const xpd_whole_group_t *group; /* NULL while nodes are examined. */
    uint32_t ranks;
    bool on_gpu, ended;
    double threshold_ns; /* The user's, or 0. */

    cJSON *findings, *finding; /* The second is the newest. */
    void *scratch;
    bool out_of_memory;
} xpd_inquiry_t;

/* The user's threshold, or else the default for the group's device. */
double xpd_inquiry_floor(const xpd_inquiry_t *inquiry, double cpu_ns, double gpu_ns);

/* Zeroed memory that lasts until the next release. NULL is noted, so the caller only returns. */
void *xpd_inquiry_alloc(xpd_inquiry_t *inquiry, size_t count, size_t size);
void xpd_inquiry_release(xpd_inquiry_t *inquiry);

/* Adds `item` to an object, or with no `name` to an array, and returns it. Failure is noted. */
cJSON *xpd_inquiry_add(xpd_inquiry_t *inquiry, cJSON *to, const char *name, cJSON *item);
/* A JSON string that is safe to print, whatever the text holds. */
cJSON *xpd_printable_json(const char *text);

#define XPD_PRINTF(at) __attribute__((format(printf, at, (at) + 1)))

/* Begins a finding with its summary. The rest add to the newest. */
void xpd_find(xpd_inquiry_t *inquiry, const char *kind, const char *format, ...) XPD_PRINTF(3);
void xpd_evidence(xpd_inquiry_t *inquiry, const char *format, ...) XPD_PRINTF(2);
void xpd_next_step(xpd_inquiry_t *inquiry, const char *format, ...) XPD_PRINTF(2);
void xpd_field_text(xpd_inquiry_t *inquiry, const char *name, const char *text);
/* Rounded to a whole number. */
void xpd_field_number(xpd_inquiry_t *inquiry, const char *name, double number);
/* Adds rank, node, label, gpu and nic. */
void xpd_field_culprit(xpd_inquiry_t *inquiry, uint32_t rank);
/* `chosen` is by rank. */
void xpd_field_ranks(xpd_inquiry_t *inquiry, const char *name, const bool *chosen);

/* pools.c: also lists their names. */
void xpd_examine_pools(xpd_inquiry_t *inquiry, cJSON *examined);

/* words.c: phrases for findings. Each is returned by value, to be used within one expression. */
typedef struct {
    char text[640];
} xpd_words_t;

xpd_words_t xpd_say(const char *format, ...) XPD_PRINTF(1);
/* rank 2 (node a, process b, GPU c) */
xpd_words_t xpd_say_rank(const xpd_inquiry_t *inquiry, uint32_t rank);
/* ranks 0, 3-7. `chosen` is by rank. */
xpd_words_t xpd_say_ranks(const xpd_inquiry_t *inquiry, const bool *chosen);

#endif
