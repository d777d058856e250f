/* Command-line flags, their EXPERTD_* variables, and the values that people type into them. */
#ifndef XPD_BASE_OPTIONS_H
#define XPD_BASE_OPTIONS_H

#include "base/error.h"

#include <stdbool.h>
#include <stdio.h>

#define XPD_LIST_MAX 32

typedef struct {
    int32_t values[XPD_LIST_MAX];
    int count;
} xpd_list_t;

typedef enum {
    XPD_OPTION_SWITCH, /* bool */
    XPD_OPTION_TEXT,   /* const char * */
    XPD_OPTION_NUMBER, /* int32_t, from low to high */
    XPD_OPTION_LIST,   /* xpd_list_t of such numbers; a second flag adds to it */
    XPD_OPTION_CHOICE, /* int32_t: an index into choices */
    XPD_OPTION_BYTES,  /* int64_t, from low to high KiB; 1K, 1KB and 1KiB are all 1,024 */
    XPD_OPTION_TIME    /* int64_t nanoseconds, from low to high ms; a bare number is seconds */
} xpd_option_kind_t;

/* A table has at most 64 of these, and then an entry whose name is NULL. */
typedef struct {
    const char *name;
    xpd_option_kind_t kind;
    void *value;
    const char *placeholder;
    const char *help;
    int64_t low, high;
    const char *const *choices; /* Ends with NULL. */
    bool variable;              /* EXPERTD_<NAME> sets it, unless the flag is given. */
    char separator;             /* If not 0, the text is a list, to which a second flag adds. */
} xpd_option_t;

/*
 * Reads `--name value` and `--name=value` from argv[1...], then the variables of flags not given.
 * Text values point into argv or the environment, with surrounding spaces cut off in place.
 */
xpd_status_t xpd_options_parse(const xpd_option_t *options, int argc, char **argv);
/* Reads one value. Errors call it `what`. */
xpd_status_t xpd_option_set(const xpd_option_t *option, const char *what, char *text);
void xpd_options_print(const xpd_option_t *options, FILE *to);

typedef struct {
    char host[256]; /* Without brackets. */
    int32_t port;
} xpd_address_t;

/* Takes HOST:PORT or [IPV6]:PORT. With no host (":7410", "7410") it is loopback. */
xpd_status_t xpd_address_parse(const char *what, const char *text, xpd_address_t *address);

#define XPD_ADDRESS_TEXT 272
const char *xpd_address_text(const xpd_address_t *address, char text[XPD_ADDRESS_TEXT]);

#endif
