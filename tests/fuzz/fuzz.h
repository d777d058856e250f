/* What every fuzzer shares: its input, read from the front, and its checks. */
#ifndef XPD_TESTS_FUZZ_FUZZ_H
#define XPD_TESTS_FUZZ_FUZZ_H

#include "base/error.h"

#include <stdbool.h>

/* Each fuzzer defines this, and it runs once for each input. */
void fuzz(void);

size_t input_left(void);
/* Takes up to `*bytes`, and says how many there were. */
const uint8_t *take_span(size_t *bytes);
/* These go on with zeros after the input's end. */
void take_bytes(void *to, size_t bytes);
uint32_t take_below(uint32_t limit);
bool take_bool(void);

/* Changes up to 8 bytes of the memory: to any value, to one near a limit, or by a little. */
void scribble(void *memory, size_t bytes);

/* The same for a seed, and costs no input. */
void fill(void *memory, size_t bytes, uint32_t seed);

_Noreturn void violated(const char *what, const char *file, int line);
#define REQUIRE(condition) ((condition) ? (void)0 : violated(#condition, __FILE__, __LINE__))

/* For before a call whose failure must leave a message: an earlier one would pass for it. */
void forget_error(void);

/* The text must be UTF-8 without control characters. */
void require_printable(const char *text);

#endif
