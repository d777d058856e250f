/* Copies that bypass the cache. */
#include "kernels/cpu/streaming.h"
#include "tests/c/check.h"

#include <stdalign.h>

static void copies_just_its_bytes_at_any_alignment(UNUSED void **state)
{
    alignas(64) uint8_t from[320], got[320], wanted[320];
    for (size_t i = 0; i < sizeof from; i++)
        from[i] = (uint8_t)(1 + i % 251);
    for (size_t offset = 0; offset <= 64; offset++) {
        for (size_t bytes = 0; bytes <= 200; bytes++) {
            memset(got, 0, sizeof got);
            memset(wanted, 0, sizeof wanted);
            xpd_stream(got + offset, from + bytes % 17, bytes);
            xpd_stream_end();
            memcpy(wanted + offset, from + bytes % 17, bytes);
            assert_memory_equal(got, wanted, sizeof got);
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(copies_just_its_bytes_at_any_alignment)};
    return cmocka_run_group_tests(tests, NULL, NULL) != 0;
}
