#include "tests/fuzz/turns.h"

#include "base/wait.h"

#include <pthread.h>
#include <setjmp.h>

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names.

static thread_t *catching;
static jmp_buf asleep;
static int64_t now = XPD_SECOND;

void catch_next_thread(thread_t *thread)
{
    catching = thread;
}

int __real_pthread_create(pthread_t *id, const pthread_attr_t *attributes, void *(*loop)(void *),
                          void *argument);

int __wrap_pthread_create(pthread_t *id, const pthread_attr_t *attributes, void *(*loop)(void *),
                          void *argument)
{
    if (!catching) /* libFuzzer's own. */
        return __real_pthread_create(id, attributes, loop, argument);
    *catching = (thread_t){loop, argument};
    catching = NULL;
    *id = pthread_self();
    return 0;
}

int __wrap_pthread_setname_np(pthread_t id, const char *name)
{
    (void)id, (void)name;
    return 0;
}

int __wrap_pthread_timedjoin_np(pthread_t id, void **result, const struct timespec *deadline)
{
    (void)id, (void)result, (void)deadline;
    return 0;
}

void take_turn(const thread_t *thread)
{
    if (setjmp(asleep) == 0)
        thread->loop(thread->argument);
}

void __wrap_xpd_sleep_while(const uint32_t *word, uint32_t value, int64_t ns)
{
    (void)word, (void)value, (void)ns;
    longjmp(asleep, 1);
}

bool __wrap_xpd_spin_while(const uint32_t *word, uint32_t value, int64_t ns)
{
    (void)word, (void)value, (void)ns;
    return false;
}

void __wrap_xpd_wake(const uint32_t *word)
{
    (void)word;
}

int __wrap_xpd_core_count(void)
{
    return 64;
}

void pass_time(int64_t ns)
{
    now += ns;
}

int64_t __wrap_xpd_now_ns(void)
{
    return now += 10 * XPD_US;
}

/* Between the smallest and the largest ids that an input is likely to have. */
uint64_t __wrap_xpd_random_id(void)
{
    static uint64_t last = 1000;
    return ++last;
}

// NOLINTEND(bugprone-reserved-identifier)
