/* Phrases for findings. Each is returned by value, to be used within one expression. */
#ifndef XPD_CLIENT_CTL_DIAGNOSE_WORDS_H
#define XPD_CLIENT_CTL_DIAGNOSE_WORDS_H

#include "client/ctl/diagnose/calls.h"
#include "client/ctl/units.h"

typedef struct {
    char text[640];
} xpd_words_t;

xpd_words_t xpd_say(const char *format, ...) XPD_PRINTF(1);
/* rank 2 (node a, process b, GPU c) */
xpd_words_t xpd_say_rank(const xpd_inquiry_t *inquiry, uint32_t rank);
/* ranks 0, 3-7. `chosen` is by rank. */
xpd_words_t xpd_say_ranks(const xpd_inquiry_t *inquiry, const bool *chosen);
/* combine, or marked call "attention" */
xpd_words_t xpd_say_call(const xpd_series_t *series);

#endif
