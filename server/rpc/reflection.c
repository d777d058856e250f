/* Server reflection. v1 and v1alpha differ only in their names, so one handler serves both. */
#include "server/rpc/handlers.h"

#include <grpc/reflection/v1/reflection.pb-c.h>
#include <rpc_descriptor.pb-c.h>
#include <stdio.h>
#include <string.h>

/* Embedded by rpc/CMakeLists.txt. */
extern const unsigned char xpd_rpc_descriptors[];
extern const size_t xpd_rpc_descriptors_bytes;

/* The .proto files that the daemon serves, as protoc described them. The arena holds them. */
typedef struct {
    xpd_arena_t arena;
    Descriptor__Set *encoded; /* Each file as a FileDescriptorProto. */
    Descriptor__File **files; /* In the same order. */
    size_t count;
} schema_t;

static void *unpack(xpd_arena_t *arena, const ProtobufCMessageDescriptor *type, size_t bytes,
                    const uint8_t *data)
{
    ProtobufCMessage *message = protobuf_c_message_unpack(type, NULL, bytes, data);
    if (message)
        xpd_arena_adopt(arena, message);
    return message;
}

/* Returns false if there is no memory. */
static bool load(schema_t *schema)
{
    xpd_arena_t *arena = &schema->arena;
    const Descriptor__Set *set = schema->encoded =
        unpack(arena, &descriptor__set__descriptor, xpd_rpc_descriptors_bytes, xpd_rpc_descriptors);
    if (!set)
        return false;
    schema->files = (Descriptor__File **)xpd_arena_take(arena, set->n_files * sizeof(void *));
    for (const ProtobufCBinaryData *file = set->files; schema->count < set->n_files; file++) {
        schema->files[schema->count] =
            unpack(arena, &descriptor__file__descriptor, file->len, file->data);
        if (!schema->files[schema->count++])
            return false;
    }
    return true;
}

/* This and find_symbol() return a file's index, or -1. */
static int find_file(const schema_t *schema, const char *name)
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

/* A symbol is a full name, such as "pkg.Service.Method". */
static int find_symbol(const schema_t *schema, const char *symbol)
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

#define ASKS(what) GRPC__REFLECTION__V1__SERVER_REFLECTION_REQUEST__MESSAGE_REQUEST_##what
#define HOLDS(what) GRPC__REFLECTION__V1__SERVER_REFLECTION_RESPONSE__MESSAGE_RESPONSE_##what

typedef Grpc__Reflection__V1__ServerReflectionRequest request_t;
typedef Grpc__Reflection__V1__ServerReflectionResponse reply_t;
typedef Grpc__Reflection__V1__ServiceResponse service_t;

#define MESSAGE(type) &grpc__reflection__v1__##type##__descriptor

static void put_error(schema_t *schema, reply_t *reply, grpc_status_code code, char *cause)
{
    reply->message_response_case = HOLDS(ERROR_RESPONSE);
    reply->error_response = xpd_arena_message(&schema->arena, MESSAGE(error_response));
    reply->error_response->error_code = (int32_t)code;
    reply->error_response->error_message = cause;
}

/* Clients ask by name for any file that this one imports. */
static void put_file(schema_t *schema, reply_t *reply, int index)
{
    if (index < 0) {
        put_error(schema, reply, GRPC_STATUS_NOT_FOUND, "no such file or symbol");
        return;
    }
    reply->message_response_case = HOLDS(FILE_DESCRIPTOR_RESPONSE);
    reply->file_descriptor_response =
        xpd_arena_message(&schema->arena, MESSAGE(file_descriptor_response));
    reply->file_descriptor_response->n_file_descriptor_proto = 1;
    reply->file_descriptor_response->file_descriptor_proto = &schema->encoded->files[index];
}

/* Messages of proto3 have no extensions. */
static void put_extensions(schema_t *schema, reply_t *reply, char *type)
{
    if (find_symbol(schema, type) < 0) {
        put_error(schema, reply, GRPC_STATUS_NOT_FOUND, "no such type");
        return;
    }
    reply->message_response_case = HOLDS(ALL_EXTENSION_NUMBERS_RESPONSE);
    reply->all_extension_numbers_response =
        xpd_arena_message(&schema->arena, MESSAGE(extension_number_response));
    reply->all_extension_numbers_response->base_type_name = type;
}

static void put_services(schema_t *schema, reply_t *reply)
{
    reply->message_response_case = HOLDS(LIST_SERVICES_RESPONSE);
    Grpc__Reflection__V1__ListServiceResponse *list = reply->list_services_response =
        xpd_arena_message(&schema->arena, MESSAGE(list_service_response));
    for (size_t f = 0; f < schema->count; f++) {
        const Descriptor__File *file = schema->files[f];
        for (size_t s = 0; s < file->n_services; s++) {
            char name[XPD_MESSAGE_BYTES];
            snprintf(name, sizeof name, "%s.%s", file->package, file->services[s]->name);
            service_t *service = xpd_arena_append(&schema->arena, MESSAGE(service_response),
                                                  (void *)&list->service, &list->n_service);
            service->name = xpd_arena_text(&schema->arena, name);
        }
    }
}

static grpc_status_code answer(xpd_call_t *call, const request_t *request, schema_t *schema)
{
    reply_t reply = GRPC__REFLECTION__V1__SERVER_REFLECTION_RESPONSE__INIT;
    reply.valid_host = request->host;
    reply.original_request = (request_t *)request;
    if (request->message_request_case == ASKS(LIST_SERVICES))
        put_services(schema, &reply);
    else if (request->message_request_case == ASKS(FILE_BY_FILENAME))
        put_file(schema, &reply, find_file(schema, request->file_by_filename));
    else if (request->message_request_case == ASKS(FILE_CONTAINING_SYMBOL))
        put_file(schema, &reply, find_symbol(schema, request->file_containing_symbol));
    else if (request->message_request_case == ASKS(ALL_EXTENSION_NUMBERS_OF_TYPE))
        put_extensions(schema, &reply, request->all_extension_numbers_of_type);
    else if (request->message_request_case == ASKS(FILE_CONTAINING_EXTENSION))
        put_error(schema, &reply, GRPC_STATUS_NOT_FOUND, "no such extension");
    else
        put_error(schema, &reply, GRPC_STATUS_INVALID_ARGUMENT, "the request asks for nothing");
    return xpd_call_reply(call, &reply.base);
}

grpc_status_code xpd_handle_reflection(xpd_call_t *call, const ProtobufCMessage *request)
{
    /* A few kilobytes and seldom wanted, so it is not kept. */
    schema_t schema = {.count = 0};
    grpc_status_code code = load(&schema)
                                ? answer(call, (const request_t *)request, &schema)
                                : xpd_call_fail(GRPC_STATUS_RESOURCE_EXHAUSTED,
                                                "no memory to read the .proto descriptors");
    xpd_arena_free(&schema.arena);
    return code;
}
