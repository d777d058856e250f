/* Users' text as a string of JSON, or as a label's value for Prometheus. */
#ifndef XPD_BASE_QUOTE_H
#define XPD_BASE_QUOTE_H

#include <stddef.h>

/* Room for any text of `bytes`. */
#define XPD_QUOTED_BYTES(bytes) (2 * (bytes) + 3)

/* Writes as much of it as fits, printable and in quotes, and returns `quoted`. */
const char *xpd_quote(const char *text, char *quoted, size_t bytes);

#endif
