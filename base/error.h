/* Errors: a status is returned, and its message is kept for the thread. */
#ifndef XPD_BASE_ERROR_H
#define XPD_BASE_ERROR_H

#include "expertd.h"

#define XPD_MESSAGE_BYTES 512

/* Records the message, which may quote xpd_last_error(). `%m` works. */
void xpd_set_error(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Records the message and yields `status`. A macro, so that analysers see the value. */
#define xpd_fail(status, ...) (xpd_set_error(__VA_ARGS__), (xpd_status_t)(status))

/* Returns early on an error. Only for code with nothing to unwind. */
#define XPD_TRY(call)                                                                              \
    do {                                                                                           \
        xpd_status_t tried_ = (call);                                                              \
        if (tried_ != XPD_OK)                                                                      \
            return tried_;                                                                         \
    } while (0)

xpd_status_t xpd_check_range(const char *name, int64_t value, int64_t low, int64_t high);

#endif
