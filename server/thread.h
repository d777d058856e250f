/* Starting the daemon's threads. */
#ifndef XPD_SERVER_THREAD_H
#define XPD_SERVER_THREAD_H

#include "base/error.h"

#include <pthread.h>

/* The thread is joinable. Its name, of at most 15 bytes, shows in top and in debuggers. */
xpd_status_t xpd_thread_start(pthread_t *thread, const char *name, void *(*run)(void *),
                              void *argument);

#endif
