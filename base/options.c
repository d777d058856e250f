#include "base/options.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define NAME_BYTES 64

static char *trim(char *text)
{
    while (isspace((unsigned char)*text))
        text++;
    for (size_t length = strlen(text); length && isspace((unsigned char)text[length - 1]);)
        text[--length] = '\0';
    return text;
}

/* Compares without regard to case, and takes '-' and '_' as one. */
static bool same_word(const char *typed, size_t length, const char *word)
{
    if (length != strlen(word))
        return false;
    for (size_t i = 0; i < length; i++) {
        bool both_gaps = strchr("-_", typed[i]) && strchr("-_", word[i]);
        if (!both_gaps && tolower((unsigned char)typed[i]) != word[i])
            return false;
    }
    return true;
}

static int find_word(const char *typed, const char *const *words)
{
    for (int i = 0; words[i]; i++)
        if (same_word(typed, strlen(typed), words[i]))
            return i;
    return -1;
}

static xpd_status_t parse_number(const char *what, const char *text, int64_t low, int64_t high,
                                 int32_t *number)
{
    char *end;
    errno = 0;
    long long value = strtoll(text, &end, 10);
    if (end != text && errno == 0 && tolower((unsigned char)*end) == 'k' &&
        !__builtin_mul_overflow(value, 1024, &value))
        end++;
    if (end == text || *end || errno)
        return xpd_fail(XPD_ERR_INVALID,
                        "%s takes a whole number from %" PRId64 " to %" PRId64 ", not \"%s\"", what,
                        low, high, text);
    XPD_TRY(xpd_check_range(what, value, low, high));
    *number = (int32_t)value;
    return XPD_OK;
}

static xpd_status_t parse_list(const xpd_option_t *option, const char *what, char *text)
{
    xpd_list_t list = {.count = 0};
    char *rest;
    for (char *word = strtok_r(text, ", \t", &rest); word; word = strtok_r(NULL, ", \t", &rest)) {
        if (list.count == XPD_LIST_MAX)
            return xpd_fail(XPD_ERR_INVALID, "%s takes at most %d numbers", what, XPD_LIST_MAX);
        if (word[0] == '0' && word[1]) /* The "096" of "4,096" is not a second number. */
            return xpd_fail(XPD_ERR_INVALID,
                            "%s has \"%s\": commas part the numbers, so write 4096, not 4,096",
                            what, word);
        XPD_TRY(parse_number(what, word, option->low, option->high, &list.values[list.count++]));
    }
    if (list.count == 0)
        return xpd_fail(XPD_ERR_INVALID, "%s needs at least one number", what);
    *(xpd_list_t *)option->value = list;
    return XPD_OK;
}

typedef struct {
    const char *names; /* Each with a space on both sides. */
    double size;
} unit_t;

/* A number, perhaps with a fraction, and one of the units. Negative if it is none. */
static double parse_quantity(const char *text, const unit_t *units)
{
    char *end, name[16];
    double number = strtod(text, &end);
    if (end == text || (size_t)(end - text) > strspn(text, "0123456789."))
        return -1;
    const char *unit = end + strspn(end, " \t");
    snprintf(name, sizeof name, " %s ", unit);
    for (; units->names; units++)
        if (strcasestr(units->names, name) && !strchr(unit, ' '))
            return number * units->size;
    return -1;
}

static xpd_status_t parse_bytes(const xpd_option_t *option, const char *what, const char *text)
{
    static const unit_t units[] = {{"  b ", 1},
                                   {" k kb ki kib ", 1 << 10},
                                   {" m mb mi mib ", 1 << 20},
                                   {" g gb gi gib ", 1 << 30},
                                   {" t tb ti tib ", 1ULL << 40},
                                   {NULL, 0}};
    double bytes = parse_quantity(text, units);
    if (bytes < (double)option->low * 1024 || bytes > (double)option->high * 1024)
        return xpd_fail(XPD_ERR_INVALID,
                        "%s takes a size from %" PRId64 " KiB to %" PRId64
                        " MiB, such as 512K or 4MiB, not \"%s\"",
                        what, option->low, option->high / 1024, text);
    *(int64_t *)option->value = (int64_t)bytes;
    return XPD_OK;
}

/* Also takes a sum, such as 1m30s, which is how Go and so Kubernetes print times. */
static double parse_duration(const char *text, const unit_t *units)
{
    static const char digits[] = "0123456789.";
    double sum = 0;
    for (const char *at = text; *at;) {
        char part[32];
        size_t number = strspn(at, digits), length = number + strcspn(at + number, digits);
        snprintf(part, sizeof part, "%.*s", (int)length, at);
        bool whole = at == text && !at[length], has_unit = isalpha((unsigned char)at[length - 1]);
        double value = parse_quantity(part, units);
        if (value < 0 || length >= sizeof part || (!whole && !has_unit))
            return -1;
        sum += value;
        at += length;
    }
    return *text ? sum : -1;
}

static xpd_status_t parse_time(const xpd_option_t *option, const char *what, const char *text)
{
    static const unit_t units[] = {{"  s sec secs second seconds ", 1e3},
                                   {" us ", 1e-3},
                                   {" ms ", 1},
                                   {" m min mins minute minutes ", 6e4},
                                   {" h hour hours ", 3.6e6},
                                   {NULL, 0}};
    double ms = parse_duration(text, units);
    if (ms < (double)option->low || ms > (double)option->high)
        return xpd_fail(XPD_ERR_INVALID,
                        "%s takes a time from %" PRId64 " ms to %" PRId64
                        " seconds, such as 2, 0.5s or 200ms, not "
                        "\"%s\"",
                        what, option->low, option->high / 1000, text);
    *(int64_t *)option->value = (int64_t)(ms * 1e6);
    return XPD_OK;
}

static const char *join_choices(const char *const *choices, char *text, size_t bytes)
{
    text[0] = '\0';
    for (int i = 0; choices[i]; i++)
        snprintf(text + strlen(text), bytes - strlen(text), "%s%s", i ? "|" : "", choices[i]);
    return text;
}

xpd_status_t xpd_option_set(const xpd_option_t *option, const char *what, char *text)
{
    static const char *const switches[] = {"0",   "1",   "false", "true", "no",
                                           "yes", "off", "on",    NULL};
    char choices[256];
    int index;
    text = trim(text);
    switch (option->kind) {
    case XPD_OPTION_SWITCH:
        index = find_word(text, switches);
        if (index < 0)
            return xpd_fail(XPD_ERR_INVALID, "%s takes true or false, not \"%s\"", what, text);
        *(bool *)option->value = index % 2;
        return XPD_OK;
    case XPD_OPTION_TEXT:
        if (!*text)
            return xpd_fail(XPD_ERR_INVALID, "%s is empty", what);
        *(const char **)option->value = text;
        return XPD_OK;
    case XPD_OPTION_NUMBER:
        return parse_number(what, text, option->low, option->high, option->value);
    case XPD_OPTION_LIST:
        return parse_list(option, what, text);
    case XPD_OPTION_BYTES:
        return parse_bytes(option, what, text);
    case XPD_OPTION_TIME:
        return parse_time(option, what, text);
    default:
        index = find_word(text, option->choices);
        if (index < 0)
            return xpd_fail(XPD_ERR_INVALID, "%s takes %s, not \"%s\"", what,
                            join_choices(option->choices, choices, sizeof choices), text);
        *(int32_t *)option->value = index;
        return XPD_OK;
    }
}

static const char *variable_name(const xpd_option_t *option, char name[NAME_BYTES])
{
    snprintf(name, NAME_BYTES, "EXPERTD_%s", option->name);
    for (char *c = name; *c; c++)
        *c = (char)(*c == '-' ? '_' : toupper((unsigned char)*c));
    return name;
}

static xpd_status_t add_numbers(const xpd_option_t *option, const char *what, char *text)
{
    xpd_list_t *list = option->value, all = *list;
    XPD_TRY(xpd_option_set(option, what, text));
    if (all.count + list->count > XPD_LIST_MAX)
        return xpd_fail(XPD_ERR_INVALID, "%s takes at most %d numbers", what, XPD_LIST_MAX);
    memcpy(all.values + all.count, list->values, (size_t)list->count * sizeof *all.values);
    all.count += list->count;
    *list = all;
    return XPD_OK;
}

/* `*joined` is the text that an earlier call has made, or NULL. The last is never freed. */
static xpd_status_t add_text(const xpd_option_t *option, const char *what, char *text,
                             char **joined)
{
    char **value = (char **)option->value, *before = *value, *all;
    XPD_TRY(xpd_option_set(option, what, text));
    if (asprintf(&all, "%s%c%s", before, option->separator, *value) < 0)
        return xpd_fail(XPD_ERR_NO_MEMORY, "%s is too long", what);
    free(*joined);
    *value = *joined = all;
    return XPD_OK;
}

static xpd_status_t set_flag(const xpd_option_t *option, const char *what, char *text, bool again,
                             char **joined)
{
    if (again && option->kind == XPD_OPTION_LIST)
        return add_numbers(option, what, text);
    return again && option->separator ? add_text(option, what, text, joined)
                                      : xpd_option_set(option, what, text);
}

xpd_status_t xpd_options_parse(const xpd_option_t *options, int argc, char **argv)
{
    char what[NAME_BYTES], *joined[64] = {NULL};
    uint64_t given = 0;
    for (int i = 1; i < argc; i++) {
        if (strncmp(argv[i], "--", 2) != 0)
            return xpd_fail(XPD_ERR_INVALID, "unexpected argument \"%s\"", argv[i]);
        char *name = argv[i] + 2;
        size_t length = strcspn(name, "=");
        const xpd_option_t *option = options;
        while (option->name && !same_word(name, length, option->name))
            option++;
        if (!option->name)
            return xpd_fail(XPD_ERR_INVALID, "unknown flag --%.*s", (int)length, name);
        ptrdiff_t index = option - options;
        bool again = given >> index & 1;
        given |= 1ULL << index;
        snprintf(what, sizeof what, "--%s", option->name);
        if (name[length] == '=')
            XPD_TRY(set_flag(option, what, name + length + 1, again, &joined[index]));
        else if (option->kind == XPD_OPTION_SWITCH)
            *(bool *)option->value = true;
        else if (i + 1 == argc || strncmp(argv[i + 1], "--", 2) == 0)
            return xpd_fail(XPD_ERR_INVALID, "%s needs a value", what);
        else
            XPD_TRY(set_flag(option, what, argv[++i], again, &joined[index]));
    }
    for (const xpd_option_t *option = options; option->name; option++) {
        if (!option->variable || (given >> (option - options) & 1))
            continue;
        char *text = getenv(variable_name(option, what));
        if (text && *trim(text)) /* Templates leave unset variables empty. */
            XPD_TRY(xpd_option_set(option, what, text));
    }
    return XPD_OK;
}

void xpd_options_print(const xpd_option_t *options, FILE *to)
{
    char text[256];
    for (const xpd_option_t *option = options; option->name; option++) {
        const char *value = option->choices ? join_choices(option->choices, text, sizeof text)
                                            : option->placeholder;
        fprintf(to, "  --%s%s%s", option->name, value ? " " : "", value ? value : "");
        if (option->variable)
            fprintf(to, "  ($%s)", variable_name(option, text));
        fprintf(to, "\n        %s\n", option->help);
    }
}

xpd_status_t xpd_address_parse(const char *what, const char *text, xpd_address_t *address)
{
    const char *colon = strrchr(text, ':');
    const char *host = text;
    const char *port = colon ? colon + 1 : text;
    size_t length = colon ? (size_t)(colon - text) : 0;
    bool bracketed = length >= 2 && host[0] == '[' && host[length - 1] == ']';
    if (bracketed) {
        host++;
        length -= 2;
    }
    if (!*port || port[strspn(port, "0123456789")] || length >= sizeof address->host ||
        (!bracketed && memchr(host, ':', length)))
        return xpd_fail(XPD_ERR_INVALID, "%s takes HOST:PORT or [IPV6]:PORT, not \"%s\"", what,
                        text);
    if (length)
        snprintf(address->host, sizeof address->host, "%.*s", (int)length, host);
    else
        strcpy(address->host, "127.0.0.1");
    char name[NAME_BYTES];
    snprintf(name, sizeof name, "the port of %s", what);
    return parse_number(name, port, 0, 65535, &address->port);
}

const char *xpd_address_text(const xpd_address_t *address, char text[XPD_ADDRESS_TEXT])
{
    snprintf(text, XPD_ADDRESS_TEXT, strchr(address->host, ':') ? "[%s]:%d" : "%s:%d",
             address->host, address->port);
    return text;
}
