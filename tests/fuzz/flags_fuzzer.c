/* Flags and their values, one argument to a line: one flag of each kind, and the daemon's own. */
#include "base/quote.h"
#include "base/text.h"
#include "server/peers/peer.h"
#include "server/settings.h"
#include "server/tenants/tenant.h"
#include "tests/fuzz/fuzz.h"

#include <netdb.h>
#include <stdlib.h>
#include <string.h>

#define MOST_ARGUMENTS 16

// NOLINTBEGIN(bugprone-reserved-identifier): the tools' names.
void __lsan_ignore_object(const void *pointer); /* clang-tidy comes without its header. */
int __real_getaddrinfo(const char *host, const char *service, const struct addrinfo *hints,
                       struct addrinfo **found);

/* The settings look up the host of --listen, and made-up names must not reach a name server. */
int __wrap_getaddrinfo(const char *host, const char *service, const struct addrinfo *hints,
                       struct addrinfo **found)
{
    struct addrinfo numeric = hints ? *hints : (struct addrinfo){0};
    numeric.ai_flags |= AI_NUMERICHOST;
    return __real_getaddrinfo(host, service, &numeric, found);
}
// NOLINTEND(bugprone-reserved-identifier)

static void check_text(const char *text)
{
    xpd_address_t address, again;
    char shown[XPD_ADDRESS_TEXT], quoted[XPD_QUOTED_BYTES(16)];
    if (xpd_address_parse("it", text, &address) == XPD_OK) {
        REQUIRE(xpd_address_parse("it", xpd_address_text(&address, shown), &again) == XPD_OK);
        REQUIRE(again.port == address.port);
    }
    xpd_contacts_parse(text);
    char *tenants = strdup(text);
    REQUIRE(xpd_tenants_parse(tenants, "/s") != XPD_OK || xpd_tenant_count <= XPD_MAX_TENANTS);
    free(tenants);
    if (xpd_check_name("it", text) == XPD_OK)
        require_printable(text);
    require_printable(xpd_quote(text, quoted, sizeof quoted));
}

static void parse_each_kind(int count, char **arguments)
{
    static const char *const choices[] = {"one", "or-other", NULL};
    bool flag = false;
    const char *text = NULL;
    int32_t number = 0, choice = 0;
    int64_t size = 1 << 10, time = 1000000;
    xpd_list_t list = {.count = 0};
    const xpd_option_t options[] = {{"switch", XPD_OPTION_SWITCH, &flag, .help = ""},
                                    {"text", XPD_OPTION_TEXT, (void *)&text, .help = ""},
                                    {"number", XPD_OPTION_NUMBER, &number, .low = -5, .high = 9999},
                                    {"list", XPD_OPTION_LIST, &list, .low = 1, .high = 9999},
                                    {"choice", XPD_OPTION_CHOICE, &choice, .choices = choices},
                                    {"size", XPD_OPTION_BYTES, &size, .low = 1, .high = 1 << 21},
                                    {"time", XPD_OPTION_TIME, &time, .low = 1, .high = 86400000},
                                    {.name = NULL}};
    forget_error();
    REQUIRE(xpd_options_parse(options, count, arguments) == XPD_OK || *xpd_last_error());
    REQUIRE(number >= -5 && number <= 9999 && choice >= 0 && choice <= 1);
    REQUIRE(size >= 1 << 10 && size <= (int64_t)1 << 31);
    REQUIRE(time >= 1000000 && time <= (int64_t)86400 * 1000000000);
    REQUIRE(list.count <= XPD_LIST_MAX);
    for (int i = 0; i < list.count; i++)
        REQUIRE(list.values[i] >= 1 && list.values[i] <= 9999);
    if (text)
        check_text(text);
}

/* The settings keep pointers into their arguments, so those are never freed. */
static void parse_settings(int count, char **arguments)
{
    static char kept[MOST_ARGUMENTS][1024];
    char *copies[MOST_ARGUMENTS];
    for (int i = 0; i < count; i++)
        snprintf(copies[i] = kept[i], sizeof kept[i], "%s", arguments[i]);
    const xpd_settings_t defaults = xpd_settings;
    REQUIRE(xpd_settings_read(count, copies) == XPD_OK || *xpd_last_error());
    /* A repeated flag's values are joined in memory that lasts as long as the settings. */
    const char *joined[] = {xpd_settings.tenants, xpd_settings.admins, xpd_settings.peers,
                            xpd_settings.net_devices};
    for (size_t i = 0; i < sizeof joined / sizeof *joined; i++)
        __lsan_ignore_object(joined[i]);
    xpd_settings = defaults;
}

void fuzz(void)
{
    size_t bytes = input_left();
    const char *input = (const char *)take_span(&bytes);
    char *lines = strndup(input, bytes), *arguments[MOST_ARGUMENTS] = {strdup("expertd")};
    int count = 1;
    for (char *rest = lines; rest && count < MOST_ARGUMENTS;)
        arguments[count++] = strdup(strsep(&rest, "\n"));
    parse_settings(count, arguments);
    parse_each_kind(count, arguments);
    while (count)
        free(arguments[--count]);
    free(lines);
}
