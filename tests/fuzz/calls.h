/* Plays the library on the stage: makes sound jobs, in buffers of exactly their arrays' sizes. */
#ifndef XPD_TESTS_FUZZ_CALLS_H
#define XPD_TESTS_FUZZ_CALLS_H

#include "tests/fuzz/stage.h"

#define MOST_CALLS 12

/* As its first buffers. */
void give_handle(player_t *player);
/* Gives each rank a new handle. */
void begin_calls(void);

/* Any operation that the input asks for, whole. Its arrays are not there yet. */
xpd_job_t take_job(void);
/* Gives the job the arrays that it needs, as references. One that is unsound gets none. */
void furnish(player_t *player, xpd_job_t *job);
void post(player_t *player, const xpd_job_t *job);

/* Every rank makes one call, whole or in halves. `pause` runs after each half is posted. */
void call(void (*pause)(void));

/* One of the rank's buffers, or NULL. Its handle is the likeliest. */
const xpd_mapping_t *take_buffer(const player_t *player);

#endif
