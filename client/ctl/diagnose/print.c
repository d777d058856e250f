/* A diagnosis as text. Its strings are printable already. */
#include "client/ctl/diagnose/diagnose.h"

#include <stdio.h>
#include <string.h>

#define WIDTH 100

static const char *text_of(const cJSON *object, const char *name)
{
    const char *text = cJSON_GetStringValue(cJSON_GetObjectItem(object, name));
    return text ? text : "";
}

static double number_of(const cJSON *object, const char *name)
{
    return cJSON_GetNumberValue(cJSON_GetObjectItem(object, name));
}

static void print_wrapped(const char *lead, const char *text)
{
    int indent = printf("%s", lead), column = indent;
    while (*text) {
        int length = (int)strcspn(text + 1, " ") + 1; /* A word, with the space before it. */
        if (*text == ' ' && column + length > WIDTH) {
            column = printf("\n%*s", indent, "") - 1;
            text++;
            length--;
        }
        column += printf("%.*s", length, text);
        text += length;
    }
    putchar('\n');
}

static void print_finding(const cJSON *finding)
{
    const char *group = text_of(finding, "group"), *job = text_of(finding, "job");
    printf("%s%s%s%s%s%s\n", text_of(finding, "kind"), *group ? " in group " : "", group,
           *job ? " of job " : "", job,
           cJSON_IsTrue(cJSON_GetObjectItem(finding, "ended")) ? " (ended)" : "");
    print_wrapped("  ", text_of(finding, "summary"));
    const cJSON *line;
    cJSON_ArrayForEach(line, cJSON_GetObjectItem(finding, "evidence"))
        print_wrapped("  - ", line->valuestring);
    print_wrapped("  Next: ", text_of(finding, "next_step"));
    putchar('\n');
}

void xpd_diagnosis_print(const cJSON *object)
{
    const cJSON *findings = cJSON_GetObjectItem(object, "findings"), *item;
    const cJSON *groups = cJSON_GetObjectItem(object, "groups");
    const cJSON *pools = cJSON_GetObjectItem(object, "pools");
    cJSON_ArrayForEach(item, findings) print_finding(item);
    if (!cJSON_GetArraySize(findings))
        puts(cJSON_GetArraySize(groups) || cJSON_GetArraySize(pools)
                 ? "No findings."
                 : "No findings, and no groups.");
    cJSON_ArrayForEach(item, groups) printf(
        "Examined group %s%s%s (%s): %.0f operations and %.0f marked calls.\n",
        text_of(item, "name"), *text_of(item, "job") ? " of job " : "", text_of(item, "job"),
        text_of(item, "state"), number_of(item, "operations"), number_of(item, "marked_calls"));
    cJSON_ArrayForEach(item, pools) printf("Examined pool %s.\n", item->valuestring);
    cJSON_ArrayForEach(item, cJSON_GetObjectItem(object, "missing"))
        printf("Node %s (%s) did not reply, so its ranks were not examined: %s\n",
               text_of(item, "node"), text_of(item, "address"), text_of(item, "reason"));
}
