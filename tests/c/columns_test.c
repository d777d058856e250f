/* Scales that wait in batches all reach their places. */
#include "kernels/cpu/rows.h"
#include "tests/c/check.h"

enum { EXPERTS = 700, CAPACITY = 37, ROWS = EXPERTS * CAPACITY, WORDS = 3 };

static void rows_may_come_in_any_order(UNUSED void **state)
{
    static xpd_columns_t columns = {.words = WORDS, .step = CAPACITY};
    static uint32_t given[ROWS][WORDS], got[EXPERTS][WORDS][CAPACITY];
    const uint32_t steps[] = {1, 3, 7919}; /* None shares a factor with ROWS. */
    for (const uint32_t *step = steps; step < steps + COUNT(steps); step++) {
        for (uint32_t i = 0; i < ROWS; i++) {
            uint32_t row = i * *step % ROWS;
            for (uint32_t w = 0; w < WORDS; w++)
                given[row][w] = *step + row * WORDS + w;
            xpd_columns_put(&columns, row, &got[row / CAPACITY][0][row % CAPACITY], given[row]);
        }
        for (int i = 0; i < 2 * XPD_BATCH_ROWS; i++) /* As a client that cheats might. */
            xpd_columns_put(&columns, 5, &got[0][0][5], given[5]);
        xpd_columns_end(&columns);
        for (uint32_t row = 0; row < ROWS; row++)
            for (uint32_t w = 0; w < WORDS; w++)
                assert_int_equal(got[row / CAPACITY][w][row % CAPACITY], given[row][w]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(rows_may_come_in_any_order)};
    return cmocka_run_group_tests(tests, NULL, NULL) != 0;
}
