#include "server/metrics/metrics.h"

#include "base/quote.h"
#include "expertd.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LABEL_BYTES XPD_QUOTED_BYTES(XPD_MAX_NAME)

typedef struct xpd_sample {
    struct xpd_sample *next;
    const xpd_family_t *family;
    const char *labels; /* As they are printed. */
    double value;
    const uint64_t *buckets;
    size_t bucket_count;
} sample_t;

void xpd_page_add(xpd_page_t *page, const xpd_family_t *family, const char *const *labels,
                  double value)
{
    char text[XPD_FAMILY_LABELS * (LABEL_BYTES + 32)] = "", quoted[LABEL_BYTES];
    char *end = text;
    for (const char *name = family->labels; *name; name += strspn(name, " ")) {
        int length = (int)strcspn(name, " ");
        end += sprintf(end, "%s%.*s=%s", *text ? "," : "", length, name,
                       xpd_quote(*labels++, quoted, sizeof quoted));
        name += length;
    }
    sample_t *sample = xpd_arena_take(&page->arena, sizeof *sample);
    *sample = (sample_t){page->samples, family, xpd_arena_text(&page->arena, text), .value = value};
    page->samples = sample;
    page->count++;
}

void xpd_page_add_histogram(xpd_page_t *page, const xpd_family_t *family, const char *const *labels,
                            double sum, const uint64_t *buckets, size_t count)
{
    xpd_page_add(page, family, labels, sum);
    page->samples->buckets = buckets;
    page->samples->bucket_count = count;
}

static int by_series(const void *a, const void *b)
{
    const sample_t *first = a, *second = b;
    int order = strcmp(first->family->name, second->family->name);
    return order ? order : strverscmp(first->labels, second->labels);
}

static void print_histogram(FILE *to, const sample_t *first, const sample_t *end, double sum)
{
    const char *name = first->family->name, *labels = first->labels;
    uint64_t count = 0;
    for (size_t i = 0; i < first->bucket_count; i++) {
        for (const sample_t *sample = first; sample < end; sample++)
            count += sample->buckets[i];
        char bound[32] = "+Inf";
        if (i + 1 < first->bucket_count)
            snprintf(bound, sizeof bound, "%.10g", (double)(1ULL << 2 * i) / 1e6);
        fprintf(to, "expertd_%s_bucket{%s,le=\"%s\"} %" PRIu64 "\n", name, labels, bound, count);
    }
    fprintf(to, "expertd_%s_sum{%s} %.15g\n", name, labels, sum);
    fprintf(to, "expertd_%s_count{%s} %" PRIu64 "\n", name, labels, count);
}

static void print_series(FILE *to, const sample_t *first, const sample_t *end)
{
    const xpd_family_t *family = first->family;
    double value = 0;
    for (const sample_t *sample = first; sample < end; sample++)
        if (family->type != XPD_PEAK)
            value += sample->value;
        else if (sample->value > value)
            value = sample->value;
    if (family->type == XPD_HISTOGRAM)
        print_histogram(to, first, end, value);
    else if (*first->labels)
        fprintf(to, "expertd_%s{%s} %.15g\n", family->name, first->labels, value);
    else
        fprintf(to, "expertd_%s %.15g\n", family->name, value);
}

static void print_page(FILE *to, xpd_page_t *page)
{
    static const char *const types[] = {"counter", "gauge", "gauge", "histogram"};
    sample_t *sorted = xpd_arena_take(&page->arena, page->count * sizeof *sorted), *last = sorted;
    for (const sample_t *sample = page->samples; sample; sample = sample->next)
        *last++ = *sample;
    qsort(sorted, page->count, sizeof *sorted, by_series);
    for (const sample_t *first = sorted, *end = sorted; first < last; first = end) {
        const xpd_family_t *family = first->family;
        if (first == sorted || first[-1].family != family)
            fprintf(to, "# HELP expertd_%s %s\n# TYPE expertd_%s %s\n", family->name, family->help,
                    family->name, types[family->type]);
        while (end < last && by_series(first, end) == 0)
            end++;
        print_series(to, first, end);
    }
}

char *xpd_page_finish(xpd_page_t *page, size_t *bytes)
{
    char *text = NULL;
    FILE *to = open_memstream(&text, bytes);
    if (to) {
        print_page(to, page);
        bool failed = ferror(to);
        if (fclose(to) != 0 || failed) {
            free(text);
            text = NULL;
        }
    }
    xpd_arena_free(&page->arena);
    return text;
}
