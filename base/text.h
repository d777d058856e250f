/* Checks on users' text, and lists in messages. */
#ifndef XPD_BASE_TEXT_H
#define XPD_BASE_TEXT_H

#include "base/error.h"

#include <stdbool.h>

#define XPD_RANKS_TEXT 128

/* A name is 1 to XPD_MAX_NAME bytes of UTF-8 with no control character, so it prints safely. */
xpd_status_t xpd_check_name(const char *what, const char *name);

/* Replaces control characters and bytes that are not UTF-8 with '?'. */
void xpd_make_printable(char *text);

/* Writes "rank 2" or "ranks 0, 3-7" for ascending ranks, ending in "..." if they do not fit. */
const char *xpd_ranks_text(const uint32_t *ranks, size_t count, char text[XPD_RANKS_TEXT]);

#endif
