/* The doctor's checks, and what they came to. */
#ifndef XPD_CTL_DOCTOR_CHECKS_H
#define XPD_CTL_DOCTOR_CHECKS_H

#include "base/error.h"

#include <cJSON.h>
#include <stdbool.h>

typedef enum { XPD_PASS, XPD_WARN, XPD_FAIL, XPD_SKIP, XPD_VERDICTS } xpd_verdict_t;

typedef struct {
    cJSON *list; /* With --json. Otherwise each check is printed as it comes. */
    int counts[XPD_VERDICTS];
    bool incomplete; /* For want of memory. */
} xpd_checks_t;

/* `subject` may be empty. Warnings and failures have a `remedy`; the others, NULL. */
void xpd_judge(xpd_checks_t *checks, const char *name, const char *subject, xpd_verdict_t verdict,
               const char *remedy, const char *evidence, ...) __attribute__((format(printf, 6, 7)));

/* Adds figures to the last check's JSON, in bytes a second. `expected` is 0 if unknown. */
void xpd_checks_add_rates(xpd_checks_t *checks, double measured, double expected);

void xpd_checks_open(xpd_checks_t *checks, bool json);
/* Prints the JSON or the totals, and returns the exit status. */
int xpd_checks_close(xpd_checks_t *checks);

#endif
