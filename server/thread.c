#include "server/thread.h"

#include <string.h>

xpd_status_t xpd_thread_start(pthread_t *thread, const char *name, void *(*run)(void *),
                              void *argument)
{
    int error = pthread_create(thread, NULL, run, argument);
    if (error)
        return xpd_fail(XPD_ERR_SYSTEM, "the daemon cannot start the thread %s: %s", name,
                        strerror(error));
    pthread_setname_np(*thread, name);
    return XPD_OK;
}
