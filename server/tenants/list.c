/*
 * Reads --tenants: entries apart by semicolons or lines, each of KEY=VALUE fields. A value runs up
 * to the next key, so it may hold spaces.
 */
#include "base/options.h"
#include "proto/priority.h"
#include "server/tenants/tenant.h"

#include <ctype.h>
#include <fnmatch.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define MOST_NAME_BYTES 63
#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_."
#define BETWEEN_ITEMS ", \t\r"

xpd_tenant_t xpd_tenants[XPD_MAX_TENANTS];
uint32_t xpd_tenant_count;

typedef struct {
    const char *name;
    char *socket, *users, *gpus;
    int64_t memory;
    int32_t groups, connections, priority;
} entry_t;

/* The start of the next "KEY =" that follows a space or a comma, or the end. */
static char *next_key(char *text)
{
    for (; *text; text++) {
        if (!strchr(BETWEEN_ITEMS, *text) || !isalpha((unsigned char)text[1]))
            continue;
        char *end = text + 1 + strspn(text + 1, NAME_CHARACTERS);
        if (end[strspn(end, " \t")] == '=')
            return text;
    }
    return text;
}

static xpd_status_t read_fields(char *text, entry_t *entry)
{
    static const char *const levels[] = {"low", "normal", "high", NULL};
    const xpd_option_t fields[] = {
        {"name", XPD_OPTION_TEXT, .value = (void *)&entry->name},
        {"socket", XPD_OPTION_TEXT, .value = (void *)&entry->socket},
        {"users", XPD_OPTION_TEXT, .value = (void *)&entry->users},
        {"gpus", XPD_OPTION_TEXT, .value = (void *)&entry->gpus},
        {"memory", XPD_OPTION_BYTES, &entry->memory, .low = 1, .high = 1LL << 40},
        {"groups", XPD_OPTION_NUMBER, &entry->groups, .low = 1, .high = INT32_MAX},
        {"connections", XPD_OPTION_NUMBER, &entry->connections, .low = 1, .high = INT32_MAX},
        {"priority", XPD_OPTION_CHOICE, &entry->priority, .choices = levels},
        {.name = NULL}};
    uint32_t given = 0;
    for (text += strspn(text, BETWEEN_ITEMS); *text;) {
        size_t length = strcspn(text, "= \t");
        char *value = text + length + strspn(text + length, " \t");
        const xpd_option_t *field = fields;
        while (field->name &&
               (strlen(field->name) != length || strncasecmp(text, field->name, length) != 0))
            field++;
        if (!field->name || *value++ != '=')
            return xpd_fail(XPD_ERR_INVALID,
                            "\"%.*s\" is not one of name=, socket=, users=, gpus=, memory=, "
                            "groups=, connections= and priority=",
                            (int)length, text);
        if (given >> (field - fields) & 1)
            return xpd_fail(XPD_ERR_INVALID, "%s= comes twice; put a semicolon between tenants",
                            field->name);
        given |= 1U << (field - fields);
        char *end = next_key(value);
        text = *end ? end + 1 : end;
        while (end > value && strchr(BETWEEN_ITEMS, end[-1]))
            end--;
        *end = '\0';
        XPD_TRY(xpd_option_set(field, field->name, value));
    }
    return XPD_OK;
}

static xpd_status_t read_users(char *list, xpd_tenant_t *tenant)
{
    tenant->checks_users = true;
    for (char *rest, *user = strtok_r(list, BETWEEN_ITEMS, &rest); user;
         user = strtok_r(NULL, BETWEEN_ITEMS, &rest)) {
        if (strcasecmp(user, "any") == 0) {
            tenant->any_user = true;
            continue;
        }
        char *end;
        unsigned long long number = strtoull(user, &end, 10);
        const struct passwd *account = *end ? getpwnam(user) : NULL;
        if (!account && (*end || number >= UINT32_MAX))
            return xpd_fail(XPD_ERR_INVALID,
                            "users has \"%s\", which is no user's name or number here", user);
        XPD_TRY(xpd_check_range("the number of users", tenant->user_count + 1, 1, XPD_MAX_USERS));
        tenant->users[tenant->user_count++] = account ? account->pw_uid : (uint32_t)number;
    }
    return XPD_OK;
}

static xpd_status_t read_gpus(char *list, xpd_tenant_t *tenant)
{
    tenant->any_gpu = false;
    for (char *rest, *gpu = strtok_r(list, BETWEEN_ITEMS, &rest); gpu;
         gpu = strtok_r(NULL, BETWEEN_ITEMS, &rest)) {
        tenant->any_gpu |= strcasecmp(gpu, "any") == 0;
        if (strcasecmp(gpu, "any") == 0 || strcasecmp(gpu, "none") == 0)
            continue;
        if (strncasecmp(gpu, "GPU-", 4) != 0 || strlen(gpu) != 40 ||
            strspn(gpu + 4, "0123456789abcdefABCDEF-") != 36)
            return xpd_fail(
                XPD_ERR_INVALID,
                "gpus takes UUIDs as nvidia-smi -L prints them, any or none, not \"%s\"", gpu);
        XPD_TRY(xpd_check_range("the number of GPUs", tenant->gpu_count + 1, 1, XPD_MAX_GPUS));
        tenant->gpus[tenant->gpu_count++] = gpu;
    }
    return XPD_OK;
}

static xpd_status_t find_place(const entry_t *entry, bool *has_default, xpd_tenant_t **place)
{
    const char *name = entry->name;
    if (!name || strlen(name) > MOST_NAME_BYTES || name[strspn(name, NAME_CHARACTERS)])
        return xpd_fail(
            XPD_ERR_INVALID,
            "it needs a name= of up to %d letters, digits, dots, dashes and underscores",
            MOST_NAME_BYTES);
    *place = xpd_tenants;
    if (strcmp(name, xpd_tenants->name) == 0 && !*has_default) {
        *has_default = true;
        return entry->socket
                   ? xpd_fail(XPD_ERR_INVALID, "the default tenant's socket is given by --socket")
                   : XPD_OK;
    }
    for (; *place < xpd_tenants + xpd_tenant_count; ++*place) {
        if (strcmp((*place)->name, name) == 0)
            return xpd_fail(XPD_ERR_INVALID, "there is already a tenant %s", name);
        if (entry->socket && strcmp((*place)->socket, entry->socket) == 0)
            return xpd_fail(XPD_ERR_INVALID, "%s is already the socket of tenant %s", entry->socket,
                            (*place)->name);
    }
    if (!entry->socket)
        return xpd_fail(XPD_ERR_INVALID, "tenant %s needs a socket=", name);
    XPD_TRY(xpd_check_range("the number of tenants, with the default one,", xpd_tenant_count + 1, 1,
                            XPD_MAX_TENANTS));
    xpd_tenant_count++;
    **place = (xpd_tenant_t){name, entry->socket, .any_gpu = true};
    return XPD_OK;
}

/* Any other value refuses stray words by itself, but a path would take them in. */
static xpd_status_t read_socket(char **path)
{
    char *text = *path, *last = text + strlen(text) - 1, *slash = strrchr(text, '/');
    if (last > text && strchr("'\"", *text) && *last == *text) {
        *last = '\0';
        ++*path;
        return XPD_OK;
    }
    const char *gap = strpbrk(slash ? slash : text, " \t");
    if (!gap || fnmatch("*.sock", text, 0) == 0)
        return XPD_OK;
    return xpd_fail(XPD_ERR_INVALID,
                    "\"%s\" follows the socket; write each field as KEY=VALUE, or put quotes "
                    "around a path that ends so",
                    gap + 1);
}

static xpd_status_t read_entry(char *text, bool *has_default)
{
    entry_t entry = {.priority = XPD_LEVEL_HIGH};
    xpd_tenant_t *tenant;
    XPD_TRY(read_fields(text, &entry));
    if (entry.socket)
        XPD_TRY(read_socket(&entry.socket));
    XPD_TRY(find_place(&entry, has_default, &tenant));
    tenant->top_level = entry.priority;
    tenant->limits[XPD_QUOTA_MEMORY] = (uint64_t)entry.memory;
    tenant->limits[XPD_QUOTA_GROUPS] = (uint64_t)entry.groups;
    tenant->limits[XPD_QUOTA_CONNECTIONS] = (uint64_t)entry.connections;
    if (entry.users)
        XPD_TRY(read_users(entry.users, tenant));
    return entry.gpus ? read_gpus(entry.gpus, tenant) : XPD_OK;
}

xpd_status_t xpd_tenants_parse(char *list, const char *default_socket)
{
    xpd_tenants[0] =
        (xpd_tenant_t){"default", default_socket, .any_gpu = true, .top_level = XPD_LEVEL_HIGH};
    xpd_tenant_count = 1;
    bool has_default = false;
    uint32_t number = 0;
    for (char *rest, *text = list ? strtok_r(list, ";\n", &rest) : NULL; text;
         text = strtok_r(NULL, ";\n", &rest)) {
        if (!text[strspn(text, BETWEEN_ITEMS)])
            continue;
        number++;
        if (read_entry(text, &has_default) != XPD_OK)
            return xpd_fail(XPD_ERR_INVALID, "--tenants, entry %u: %s", number, xpd_last_error());
    }
    return XPD_OK;
}
