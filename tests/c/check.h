/* cmocka, and assertions on statuses that print the library's message. */
#ifndef XPD_TESTS_C_CHECK_H
#define XPD_TESTS_C_CHECK_H

#include "expertd.h"

#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define UNUSED __attribute__((unused))
#define SKIPPED 77 /* The exit status of a program that cannot run here. */

#define assert_ok(call) check_status(call, XPD_OK, "", __FILE__, __LINE__)
/* The call returns `status`, with a message that holds `text`. */
#define assert_fails(call, status, text) check_status(call, status, text, __FILE__, __LINE__)

static inline void check_status(xpd_status_t got, xpd_status_t status, const char *text,
                                const char *file, int line)
{
    if (got == status && strstr(xpd_last_error(), text))
        return;
    print_error("expected %s \"%s\", but got %s \"%s\"\n", xpd_status_name(status), text,
                xpd_status_name(got), got == XPD_OK ? "" : xpd_last_error());
    _fail(file, line);
}

/* The next number of a seeded sequence (SplitMix64). */
static inline uint32_t next_random(uint64_t *state)
{
    uint64_t z = *state += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return (uint32_t)((z ^ z >> 31) >> 32);
}

#endif
