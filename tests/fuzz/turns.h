/*
 * The daemon's threads take turns on the fuzzer's, by a clock of its own, so that an input always
 * does the same. The linker wraps the functions by which they start and sleep.
 */
#ifndef XPD_TESTS_FUZZ_TURNS_H
#define XPD_TESTS_FUZZ_TURNS_H

#include <stdint.h>

typedef struct {
    void *(*loop)(void *);
    void *argument;
} thread_t;

/* The next thread that is started is only noted there. */
void catch_next_thread(thread_t *thread);
/* Enters the thread's loop, and leaves it when it would sleep. */
void take_turn(const thread_t *thread);

void pass_time(int64_t ns);

#endif
