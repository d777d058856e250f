/* Names, printable text, lists of ranks and error messages. */
#include "base/text.h"
#include "tests/c/check.h"

static void takes_names_in_any_script(UNUSED void **state)
{
    const char *const names[] = {"moe", "layer 3/\"a\"", "\u00e9", "\u4e13\u5bb6", "\U0010ffff"};
    for (size_t i = 0; i < COUNT(names); i++)
        assert_ok(xpd_check_name("name", names[i]));
}

static void limits_a_name_s_bytes(UNUSED void **state)
{
    char name[XPD_MAX_NAME + 2] = "";
    assert_fails(xpd_check_name("name", NULL), XPD_ERR_INVALID, "has 0 bytes");
    assert_fails(xpd_check_name("name", name), XPD_ERR_INVALID, "has 0 bytes");
    memset(name, 'a', XPD_MAX_NAME);
    assert_ok(xpd_check_name("name", name));
    name[XPD_MAX_NAME] = 'a';
    assert_fails(xpd_check_name("name", name), XPD_ERR_INVALID, "has 128 bytes");
}

static void refuses_controls_and_broken_utf8(UNUSED void **state)
{
    const char *const names[] = {
        "a\n",
        "a\x7f",
        "a\xc2\x9b",         /* A C1 control. */
        "a\x80",             /* No lead byte. */
        "a\xe4\xb8",         /* Cut short. */
        "a\xc0\xaf",         /* Overlong. */
        "a\xed\xa0\x80",     /* A surrogate. */
        "a\xf4\x90\x80\x80", /* Past U+10FFFF. */
        "a\xff",
    };
    for (size_t i = 0; i < COUNT(names); i++)
        assert_fails(xpd_check_name("name", names[i]), XPD_ERR_INVALID, "byte 1 is");
}

static void replaces_only_what_cannot_be_printed(UNUSED void **state)
{
    char text[] = "\x1b[0m \u00e9\n\xff \xe4\xb8";
    xpd_make_printable(text);
    assert_string_equal(text, "?[0m \u00e9?? ??");
}

static void lists_ranks_in_runs(UNUSED void **state)
{
    char text[XPD_RANKS_TEXT];
    assert_string_equal(xpd_ranks_text((uint32_t[]){2}, 1, text), "rank 2");
    assert_string_equal(xpd_ranks_text((uint32_t[]){2, 3}, 2, text), "ranks 2, 3");
    assert_string_equal(xpd_ranks_text((uint32_t[]){0, 3, 4, 5, 9}, 5, text), "ranks 0, 3-5, 9");
}

static void cuts_a_long_list_short(UNUSED void **state)
{
    char text[XPD_RANKS_TEXT];
    uint32_t ranks[XPD_MAX_RANKS / 2];
    for (uint32_t i = 0; i < COUNT(ranks); i++)
        ranks[i] = 2 * i;
    xpd_ranks_text(ranks, COUNT(ranks), text);
    assert_memory_equal(text, "ranks 0, 2, 4", 13);
    assert_string_equal(text + strlen(text) - 5, ", ...");
}

static void a_message_can_quote_the_last(UNUSED void **state)
{
    xpd_set_error("inner");
    xpd_set_error("outer: %s", xpd_last_error());
    assert_string_equal(xpd_last_error(), "outer: inner");
    xpd_set_error("%1000d", 1);
    assert_int_equal(strlen(xpd_last_error()), XPD_MESSAGE_BYTES - 1);
}

static void every_status_has_a_name(UNUSED void **state)
{
    for (int status = XPD_OK; status <= XPD_ERR_UNANSWERED; status++)
        assert_string_not_equal(xpd_status_name(status), "unknown");
    assert_string_equal(xpd_status_name(XPD_ERR_RANK_LOST), "rank_lost");
    /* This fails once a status is added, so that the loop is extended to it. */
    assert_string_equal(xpd_status_name(XPD_ERR_UNANSWERED + 1), "unknown");
    assert_string_equal(xpd_status_name(1000), "unknown");
    assert_string_equal(xpd_status_name(-1), "unknown");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(takes_names_in_any_script),
        cmocka_unit_test(limits_a_name_s_bytes),
        cmocka_unit_test(refuses_controls_and_broken_utf8),
        cmocka_unit_test(replaces_only_what_cannot_be_printed),
        cmocka_unit_test(lists_ranks_in_runs),
        cmocka_unit_test(cuts_a_long_list_short),
        cmocka_unit_test(a_message_can_quote_the_last),
        cmocka_unit_test(every_status_has_a_name),
    };
    return cmocka_run_group_tests(tests, NULL, NULL) != 0;
}
