#include "client/ctl/doctor/doctor.h"

#include "client/ctl/commands.h"
#include "client/ctl/table.h"

#include <stdarg.h>
#include <stdio.h>

static const char *const verdicts[] = {"ok", "warning", "failure", "skipped"};

void xpd_checks_open(xpd_checks_t *checks, bool json)
{
    cJSON *list = json ? cJSON_CreateArray() : NULL;
    *checks = (xpd_checks_t){.list = list, .incomplete = json && !list};
}

static bool add_text(cJSON *object, const char *key, const char *text)
{
    char printable[2 * XPD_MESSAGE_BYTES];
    snprintf(printable, sizeof printable, "%s", text);
    xpd_make_printable(printable);
    return cJSON_AddStringToObject(object, key, printable) != NULL;
}

void xpd_judge(xpd_checks_t *checks, const char *name, const char *subject, xpd_verdict_t verdict,
               const char *remedy, const char *evidence, ...)
{
    char text[2 * XPD_MESSAGE_BYTES];
    va_list values;
    va_start(values, evidence);
    vsnprintf(text, sizeof text, evidence, values);
    va_end(values);
    checks->counts[verdict]++;
    if (checks->list) {
        cJSON *item = cJSON_CreateObject();
        checks->incomplete |=
            !cJSON_AddItemToArray(checks->list, item) || !add_text(item, "name", name) ||
            !add_text(item, "subject", subject) || !add_text(item, "verdict", verdicts[verdict]) ||
            !add_text(item, "evidence", text) || !add_text(item, "remedy", remedy ? remedy : "");
        return;
    }
    xpd_print_line("%-8s %-12s %s%s%s", verdicts[verdict], name, subject, *subject ? ": " : "",
                   text);
    if (remedy)
        xpd_print_line("%-21s Remedy: %s", "", remedy);
    fflush(stdout);
}

void xpd_checks_add_rates(xpd_checks_t *checks, double measured, double expected)
{
    cJSON *item = cJSON_GetArrayItem(checks->list, cJSON_GetArraySize(checks->list) - 1);
    checks->incomplete |=
        item && (!cJSON_AddNumberToObject(item, "gb_s", measured / 1e9) ||
                 (expected && !cJSON_AddNumberToObject(item, "expected_gb_s", expected / 1e9)));
}

static bool print_json(cJSON *list)
{
    cJSON *root = cJSON_CreateObject();
    char *text = cJSON_AddItemReferenceToObject(root, "checks", list) ? cJSON_Print(root) : NULL;
    bool printed = text && puts(text) >= 0;
    cJSON_free(text);
    cJSON_Delete(root);
    return printed;
}

int xpd_checks_close(xpd_checks_t *checks)
{
    const int *counts = checks->counts;
    if (checks->list)
        checks->incomplete = checks->incomplete || !print_json(checks->list);
    else
        printf("\nok: %d, warnings: %d, failures: %d, skipped: %d\n", counts[XPD_PASS],
               counts[XPD_WARN], counts[XPD_FAIL], counts[XPD_SKIP]);
    cJSON_Delete(checks->list);
    if (checks->incomplete)
        fputs("expertctl: cannot write the checks as JSON\n", stderr);
    return checks->incomplete || counts[XPD_FAIL] ? XPD_EXIT_FAILURE : XPD_EXIT_OK;
}
