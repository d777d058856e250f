/* ASan's own calls. The linter does not have the header that declares them. */
#ifndef XPD_TESTS_FUZZ_POISON_H
#define XPD_TESTS_FUZZ_POISON_H

#include <stddef.h>

// NOLINTBEGIN(bugprone-reserved-identifier)
void __asan_poison_memory_region(const volatile void *at, size_t bytes);
void __asan_unpoison_memory_region(const volatile void *at, size_t bytes);
void *__asan_region_is_poisoned(void *at, size_t bytes);
// NOLINTEND(bugprone-reserved-identifier)

#endif
