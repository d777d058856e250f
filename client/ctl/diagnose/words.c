#include "client/ctl/diagnose/inquiry.h"

#include "base/text.h"
#include "client/ctl/diagnose/calls.h"

#include <stdarg.h>

xpd_words_t xpd_say(const char *format, ...)
{
    xpd_words_t words;
    va_list values;
    va_start(values, format);
    vsnprintf(words.text, sizeof words.text, format, values);
    va_end(values);
    return words;
}

xpd_words_t xpd_say_rank(const xpd_inquiry_t *inquiry, uint32_t rank)
{
    const xpd_rank_report_t *member = inquiry->group->members[rank];
    const char *label = member ? member->label : "", *gpu = member ? member->gpu : "";
    return xpd_say("rank %u (node %.255s%s%.127s%s%.127s)", rank, inquiry->group->node_names[rank],
                   *label ? ", process " : "", label, *gpu ? ", GPU " : "", gpu);
}

xpd_words_t xpd_say_ranks(const xpd_inquiry_t *inquiry, const bool *chosen)
{
    uint32_t ranks[XPD_MAX_RANKS], count = 0;
    for (uint32_t rank = 0; rank < inquiry->ranks; rank++)
        if (chosen[rank])
            ranks[count++] = rank;
    xpd_words_t words;
    xpd_ranks_text(ranks, count, words.text);
    return words;
}

xpd_words_t xpd_say_call(const xpd_series_t *series)
{
    return xpd_say(series->marked ? "marked call \"%s\"" : "%s", series->name);
}
