/* Flags, their variables and addresses. */
#include "base/options.h"
#include "tests/c/check.h"

#include <stdlib.h>

static struct {
    bool json;
    const char *node;
    int32_t tokens, windows;
    xpd_list_t ranks;
    int64_t bytes, ns;
} set;

static const char *const choices[] = {"auto", "pinned_host", NULL};
static const xpd_option_t options[] = {
    {.name = "json", .kind = XPD_OPTION_SWITCH, .value = &set.json, .help = "Print JSON."},
    {"node", XPD_OPTION_TEXT, &set.node, "NAME", "This node.", .variable = true},
    {"max-tokens", XPD_OPTION_NUMBER, &set.tokens, "N", "Tokens.", -1, 65536, .variable = true},
    {"ranks", XPD_OPTION_LIST, &set.ranks, "N,...", "Ranks.", .low = 1, .high = 4096},
    {"windows", XPD_OPTION_CHOICE, &set.windows, .help = "Where.", .choices = choices},
    {"cap", XPD_OPTION_BYTES, &set.bytes, "SIZE", "Cap.", .low = 256, .high = 1 << 20},
    {"grace", XPD_OPTION_TIME, &set.ns, "TIME", "Grace.", .low = 100, .high = 3600000},
    {.name = NULL},
};

/* Arguments are parted by '|'. */
static xpd_status_t parse(const char *line)
{
    static char text[512];
    char *argv[16] = {"program"};
    int argc = 1;
    memset(&set, 0, sizeof set);
    snprintf(text, sizeof text, "%s", line);
    for (char *rest = *line ? text : NULL; rest;)
        argv[argc++] = strsep(&rest, "|");
    return xpd_options_parse(options, argc, argv);
}

static int clear_variables(UNUSED void **state)
{
    return unsetenv("EXPERTD_NODE") | unsetenv("EXPERTD_MAX_TOKENS") | unsetenv("EXPERTD_RANKS");
}

static void reads_every_kind(UNUSED void **state)
{
    assert_ok(parse("--json|--node|a b|--max-tokens=-1|--ranks|1,2,4|--windows|pinned_host"));
    assert_true(set.json);
    assert_string_equal(set.node, "a b");
    assert_int_equal(set.tokens, -1);
    assert_int_equal(set.ranks.count, 3);
    assert_memory_equal(set.ranks.values, ((int32_t[]){1, 2, 4}), 3 * sizeof(int32_t));
    assert_int_equal(set.windows, 1);
}

static void forgives_case_spaces_and_underscores(UNUSED void **state)
{
    assert_ok(parse("--Max_Tokens| 4K |--node= a\n|--ranks|1, 2 3,|--windows=Pinned-Host"));
    assert_int_equal(set.tokens, 4096);
    assert_string_equal(set.node, "a");
    assert_int_equal(set.ranks.count, 3);
    assert_int_equal(set.windows, 1);
}

static void a_second_flag_replaces_a_value_and_adds_to_a_list(UNUSED void **state)
{
    assert_ok(parse("--json|--ranks=1,2|--json=off|--ranks=7"));
    assert_false(set.json);
    assert_int_equal(set.ranks.count, 3);
    assert_memory_equal(set.ranks.values, ((int32_t[]){1, 2, 7}), 3 * sizeof(int32_t));
}

static void names_what_is_wrong(UNUSED void **state)
{
    const char *const cases[][2] = {
        {"stray", "unexpected argument \"stray\""},
        {"--nodes=a", "unknown flag --nodes"},
        {"--nod=a", "unknown flag --nod"},
        {"--node", "--node needs a value"},
        {"--node|--json", "--node needs a value"},
        {"--node= ", "--node is empty"},
        {"--json=maybe", "true or false, not \"maybe\""},
        {"--max-tokens=", "whole number"},
        {"--max-tokens=1.5", "not \"1.5\""},
        {"--max-tokens=65537", "is 65537, but must be from -1 to 65536"},
        {"--max-tokens=4294967297", "is 4294967297"},
        {"--max-tokens=99999999999999999999", "whole number"},
        {"--max-tokens=9223372036854775807k", "whole number"},
        {"--ranks=,", "at least one"},
        {"--ranks=1,0", "is 0"},
        {"--ranks=4,096", "write 4096"},
        {"--ranks=1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1", "at most 32"},
        {"--windows=gpu", "auto|pinned_host, not \"gpu\""},
    };
    for (size_t i = 0; i < COUNT(cases); i++)
        assert_fails(parse(cases[i][0]), XPD_ERR_INVALID, cases[i][1]);
}

static void variables_yield_to_flags(UNUSED void **state)
{
    setenv("EXPERTD_NODE", "from-variable", 1);
    setenv("EXPERTD_MAX_TOKENS", "many", 1);
    setenv("EXPERTD_RANKS", "5", 1);
    assert_fails(parse(""), XPD_ERR_INVALID, "EXPERTD_MAX_TOKENS takes");
    assert_ok(parse("--max-tokens=3"));
    assert_int_equal(set.tokens, 3);
    assert_string_equal(set.node, "from-variable");
    assert_int_equal(set.ranks.count, 0);

    setenv("EXPERTD_MAX_TOKENS", "", 1);
    assert_ok(parse(""));
    assert_int_equal(set.tokens, 0);
}

static void help_lists_choices_and_variables(UNUSED void **state)
{
    char help[1024] = "";
    FILE *to = fmemopen(help, sizeof help, "w");
    assert_non_null(to);
    xpd_options_print(options, to);
    fclose(to);
    assert_non_null(strstr(help, "--max-tokens N  ($EXPERTD_MAX_TOKENS)\n"));
    assert_non_null(strstr(help, "--windows auto|pinned_host\n"));
    assert_non_null(strstr(help, "Print JSON."));
}

static void reads_addresses(UNUSED void **state)
{
    const char *const cases[][2] = {
        {"node-1:7410", "node-1:7410"},
        {"7410", "127.0.0.1:7410"},
        {":0", "127.0.0.1:0"},
        {"[::1]:65535", "[::1]:65535"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        xpd_address_t address;
        char text[XPD_ADDRESS_TEXT];
        assert_ok(xpd_address_parse("--listen", cases[i][0], &address));
        assert_string_equal(xpd_address_text(&address, text), cases[i][1]);
    }
}

static void refuses_bad_addresses(UNUSED void **state)
{
    char long_host[300];
    snprintf(long_host, sizeof long_host, "%0256d:1", 0);
    const char *const cases[] = {"",           "node", "node:", "node:-1", "node:1k",
                                 "node:65536", "::1",  "[::1]", long_host};
    for (size_t i = 0; i < COUNT(cases); i++) {
        xpd_address_t address;
        assert_fails(xpd_address_parse("--listen", cases[i], &address), XPD_ERR_INVALID,
                     "--listen");
    }
}

static xpd_status_t parse_flag(const char *flag, const char *value)
{
    char line[128];
    snprintf(line, sizeof line, "%s=%s", flag, value);
    return parse(line);
}

static void reads_sizes(UNUSED void **state)
{
    const struct {
        const char *text;
        int64_t kib;
    } good[] = {{"512K", 512}, {"512 kb", 512}, {"4MiB", 4096}, {"4Mi", 4096},
                {"0.5m", 512}, {"262144", 256}, {"1G", 1 << 20}};
    for (size_t i = 0; i < COUNT(good); i++) {
        assert_ok(parse_flag("--cap", good[i].text));
        assert_int_equal(set.bytes, good[i].kib * 1024);
    }
    const char *const bad[] = {"",       "4",     "2G",  "-4M",      "M",
                               "4,096K", "4 M B", "nan", "0x100000", "4Mb/s"};
    for (size_t i = 0; i < COUNT(bad); i++)
        assert_fails(parse_flag("--cap", bad[i]), XPD_ERR_INVALID, "--cap takes a size");
}

static void reads_times(UNUSED void **state)
{
    const struct {
        const char *text;
        int64_t ms;
    } good[] = {{"2", 2000},         {".5s", 500},          {"200ms", 200},
                {"300000us", 300},   {"10 Seconds", 10000}, {"2m", 120000},
                {"1 minute", 60000}, {"1m30s", 90000},      {"1h0m0s", 3600000}};
    for (size_t i = 0; i < COUNT(good); i++) {
        assert_ok(parse_flag("--grace", good[i].text));
        assert_int_equal(set.ns, good[i].ms * 1000000);
    }
    const char *const bad[] = {"",     "0",    "99ms", "2h",  "-1",  "s",     "1,5s",
                               "1 5s", "1m30", "1:30", "inf", "1e3", "1.2.3s"};
    for (size_t i = 0; i < COUNT(bad); i++)
        assert_fails(parse_flag("--grace", bad[i]), XPD_ERR_INVALID, "--grace takes a time");

    const xpd_option_t from_zero = {"floor", XPD_OPTION_TIME, &set.ns, .high = 1000};
    char blank[] = " ";
    assert_fails(xpd_option_set(&from_zero, "--floor", blank), XPD_ERR_INVALID, "takes a time");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reads_every_kind),
        cmocka_unit_test(forgives_case_spaces_and_underscores),
        cmocka_unit_test(a_second_flag_replaces_a_value_and_adds_to_a_list),
        cmocka_unit_test(names_what_is_wrong),
        cmocka_unit_test_teardown(variables_yield_to_flags, clear_variables),
        cmocka_unit_test(help_lists_choices_and_variables),
        cmocka_unit_test(reads_sizes),
        cmocka_unit_test(reads_times),
        cmocka_unit_test(reads_addresses),
        cmocka_unit_test(refuses_bad_addresses),
    };
    return cmocka_run_group_tests(tests, clear_variables, NULL) != 0;
}
