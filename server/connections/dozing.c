#include "server/connections/client.h"

#include "base/wait.h"
#include "server/timing/timing.h"

#include <pthread.h>
#include <sys/eventfd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, xpd_dozer) dozers;

uint64_t xpd_signs_of_life(const xpd_control_t *control)
{
    return xpd_published(control) + xpd_acquire(&control->held_epoch) +
           ((uint64_t)xpd_acquire(&control->waited) << 32) +
           ((uint64_t)xpd_acquire(&control->skipped.status) << 24);
}

void xpd_doze_begin(xpd_dozer_t *dozer)
{
    XPD_HOLD(&lock);
    LIST_INSERT_HEAD(&dozers, dozer, link);
}

void xpd_doze_end(xpd_dozer_t *dozer)
{
    XPD_HOLD(&lock);
    LIST_REMOVE(dozer, link);
}

static bool has_stirred(const xpd_dozer_t *dozer)
{
    uint32_t mark = xpd_acquire(&dozer->control->marks[dozer->next_mark % XPD_MARKS].sequence);
    return xpd_signs_of_life(dozer->control) != dozer->signs ||
           (int32_t)(mark - dozer->next_mark) >= 0;
}

int xpd_dozers_look(void)
{
    int next_ms = XPD_SLOW_LOOK_MS;
    XPD_HOLD(&lock);
    for (const xpd_dozer_t *dozer = LIST_FIRST(&dozers); dozer; dozer = LIST_NEXT(dozer, link)) {
        if (has_stirred(dozer))
            eventfd_write(dozer->wake_fd, 1);
        next_ms = dozer->look_ms < next_ms ? dozer->look_ms : next_ms;
    }
    return next_ms;
}
