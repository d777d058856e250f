/* Copies that bypass the cache. */
#include "kernels/cpu/rows.h"
#include "tests/c/check.h"

#include <stdalign.h>

static void copies_just_its_bytes_at_any_alignment(UNUSED void **state)
{
    alignas(64) char from[320], got[3][320], wanted[3][320];
    for (size_t i = 0; i < sizeof from; i++)
        from[i] = (char)(1 + i % 127);
    for (size_t offset = 0; offset <= 64; offset++) {
        for (size_t bytes = 0; bytes <= 200; bytes++) {
            memset(got, 0, sizeof got);
            memset(wanted, 0, sizeof wanted);
            char *to[3] = {NULL};
            uint32_t count = (offset + bytes) % 4;
            for (uint32_t i = 0; i < count; i++) {
                size_t at = offset * (i + 1) % 65;
                to[i] = got[i] + at;
                memcpy(wanted[i] + at, from + bytes % 17, bytes);
            }
            xpd_stream(to, count, from + bytes % 17, bytes);
            xpd_stream_end();
            assert_memory_equal(got, wanted, sizeof got);
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(copies_just_its_bytes_at_any_alignment)};
    return cmocka_run_group_tests(tests, NULL, NULL) != 0;
}
