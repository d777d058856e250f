#include "server/rpc/handlers.h"

#include <grpc/support/alloc.h>
#include <string.h>

/* Embedded by rpc/CMakeLists.txt. */
extern const unsigned char xpd_rpc_descriptors[];
extern const size_t xpd_rpc_descriptors_bytes;

xpd_status_t xpd_schema_load(xpd_schema_t *schema)
{
    Descriptor__Set *set =
        descriptor__set__unpack(NULL, xpd_rpc_descriptors_bytes, xpd_rpc_descriptors);
    if (!set)
        return xpd_fail(XPD_ERR_NO_MEMORY, "no memory to read the .proto descriptors");
    *schema = (xpd_schema_t){.encoded = set, .files = gpr_malloc(set->n_files * sizeof(void *))};
    for (size_t i = 0; i < set->n_files; i++) {
        Descriptor__File *file =
            descriptor__file__unpack(NULL, set->files[i].len, set->files[i].data);
        if (!file) {
            xpd_schema_free(schema);
            return xpd_fail(XPD_ERR_NO_MEMORY, "no memory to read a .proto descriptor");
        }
        schema->files[schema->count++] = file;
    }
    return XPD_OK;
}

void xpd_schema_free(xpd_schema_t *schema)
{
    for (size_t i = 0; i < schema->count; i++)
        descriptor__file__free_unpacked(schema->files[i], NULL);
    gpr_free(schema->files);
    descriptor__set__free_unpacked(schema->encoded, NULL);
}

int xpd_schema_find_file(const xpd_schema_t *schema, const char *name)
{
    for (size_t i = 0; i < schema->count; i++)
        if (strcmp(schema->files[i]->name, name) == 0)
            return (int)i;
    return -1;
}

/* What follows "scope." in the symbol: empty if it is the scope itself, NULL if it is outside. */
static const char *within(const char *scope, const char *symbol)
{
    size_t length = strlen(scope);
    if (strncmp(symbol, scope, length) != 0)
        return NULL;
    const char *rest = symbol + length;
    if (!*rest)
        return rest;
    return rest[0] == '.' && rest[1] ? rest + 1 : NULL;
}

static bool is_among(Descriptor__Named *const *names, size_t count, const char *symbol)
{
    for (size_t i = 0; i < count; i++)
        if (strcmp(names[i]->name, symbol) == 0)
            return true;
    return false;
}

static bool messages_define(Descriptor__Message *const *messages, size_t count, const char *symbol)
{
    for (size_t i = 0; i < count; i++) {
        const Descriptor__Message *message = messages[i];
        const char *rest = within(message->name, symbol);
        if (rest)
            return !*rest || is_among(message->fields, message->n_fields, rest) ||
                   is_among(message->enums, message->n_enums, rest) ||
                   messages_define(message->messages, message->n_messages, rest);
    }
    return false;
}

static bool services_define(Descriptor__Service *const *services, size_t count, const char *symbol)
{
    for (size_t i = 0; i < count; i++) {
        const char *rest = within(services[i]->name, symbol);
        if (rest)
            return !*rest || is_among(services[i]->methods, services[i]->n_methods, rest);
    }
    return false;
}

int xpd_schema_find_symbol(const xpd_schema_t *schema, const char *symbol)
{
    for (size_t i = 0; i < schema->count; i++) {
        const Descriptor__File *file = schema->files[i];
        const char *rest = within(file->package, symbol);
        if (rest && (services_define(file->services, file->n_services, rest) ||
                     messages_define(file->messages, file->n_messages, rest) ||
                     is_among(file->enums, file->n_enums, rest)))
            return (int)i;
    }
    return -1;
}
