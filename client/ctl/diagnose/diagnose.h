/* Turns a report into findings. docs/findings.md gives the rules. */
#ifndef XPD_CLIENT_CTL_DIAGNOSE_DIAGNOSE_H
#define XPD_CLIENT_CTL_DIAGNOSE_DIAGNOSE_H

#include "base/error.h"

#include <cJSON.h>
#include <report.pb-c.h>
#include <stdbool.h>

#define XPD_DIAGNOSE_RECORDS 256 /* How many of each rank's to ask for. */

typedef struct {
    int64_t threshold_ns; /* Shorter delays are noise. 0 for the default of the group's device. */
} xpd_diagnose_options_t;

/*
 * Adds the arrays "findings", "groups" (those examined) and "missing" (nodes that did not reply) to
 * `object`. They do not point into the report. `options` may be NULL.
 */
xpd_status_t xpd_diagnose(const Expertd__V1__Report *report, const xpd_diagnose_options_t *options,
                          cJSON *object);

/* Whether a group is so fast that its nodes' records hardly overlap, and more would help. */
bool xpd_diagnose_needs_more(const Expertd__V1__Report *report);

/* Prints those arrays as text. */
void xpd_diagnosis_print(const cJSON *object);

#endif
