/* Server reflection. v1 and v1alpha differ only in their names, so one handler serves both. */
#include "server/rpc/handlers.h"

#include <grpc/reflection/v1/reflection.pb-c.h>
#include <grpc/support/alloc.h>
#include <grpc/support/string_util.h>

#define ASKS(what) GRPC__REFLECTION__V1__SERVER_REFLECTION_REQUEST__MESSAGE_REQUEST_##what
#define HOLDS(what) GRPC__REFLECTION__V1__SERVER_REFLECTION_RESPONSE__MESSAGE_RESPONSE_##what

typedef Grpc__Reflection__V1__ServerReflectionRequest request_t;
typedef Grpc__Reflection__V1__ServerReflectionResponse reply_t;
typedef Grpc__Reflection__V1__ServiceResponse service_t;

static void send_error(xpd_call_t *call, reply_t reply, grpc_status_code code, const char *cause)
{
    Grpc__Reflection__V1__ErrorResponse error = GRPC__REFLECTION__V1__ERROR_RESPONSE__INIT;
    error.error_code = (int32_t)code;
    error.error_message = (char *)cause;
    reply.message_response_case = HOLDS(ERROR_RESPONSE);
    reply.error_response = &error;
    xpd_call_reply(call, &reply.base);
}

/* Clients ask by name for any file that this one imports. */
static void send_file(xpd_call_t *call, reply_t reply, const xpd_schema_t *schema, int index)
{
    if (index < 0) {
        send_error(call, reply, GRPC_STATUS_NOT_FOUND, "no such file or symbol");
        return;
    }
    Grpc__Reflection__V1__FileDescriptorResponse files =
        GRPC__REFLECTION__V1__FILE_DESCRIPTOR_RESPONSE__INIT;
    files.n_file_descriptor_proto = 1;
    files.file_descriptor_proto = &schema->encoded->files[index];
    reply.message_response_case = HOLDS(FILE_DESCRIPTOR_RESPONSE);
    reply.file_descriptor_response = &files;
    xpd_call_reply(call, &reply.base);
}

/* Messages of proto3 have no extensions. */
static void send_extensions(xpd_call_t *call, reply_t reply, const xpd_schema_t *schema, char *type)
{
    if (xpd_schema_find_symbol(schema, type) < 0) {
        send_error(call, reply, GRPC_STATUS_NOT_FOUND, "no such type");
        return;
    }
    Grpc__Reflection__V1__ExtensionNumberResponse numbers =
        GRPC__REFLECTION__V1__EXTENSION_NUMBER_RESPONSE__INIT;
    numbers.base_type_name = type;
    reply.message_response_case = HOLDS(ALL_EXTENSION_NUMBERS_RESPONSE);
    reply.all_extension_numbers_response = &numbers;
    xpd_call_reply(call, &reply.base);
}

static void send_services(xpd_call_t *call, reply_t reply, const xpd_schema_t *schema)
{
    Grpc__Reflection__V1__ListServiceResponse list =
        GRPC__REFLECTION__V1__LIST_SERVICE_RESPONSE__INIT;
    for (size_t f = 0; f < schema->count; f++) {
        const Descriptor__File *file = schema->files[f];
        for (size_t s = 0; s < file->n_services; s++) {
            service_t *service = gpr_malloc(sizeof *service);
            grpc__reflection__v1__service_response__init(service);
            gpr_asprintf(&service->name, "%s.%s", file->package, file->services[s]->name);
            list.service = gpr_realloc(list.service, (list.n_service + 1) * sizeof(void *));
            list.service[list.n_service++] = service;
        }
    }
    reply.message_response_case = HOLDS(LIST_SERVICES_RESPONSE);
    reply.list_services_response = &list;
    xpd_call_reply(call, &reply.base);
    for (size_t s = 0; s < list.n_service; s++) {
        gpr_free(list.service[s]->name);
        gpr_free(list.service[s]);
    }
    gpr_free(list.service);
}

static void answer(xpd_call_t *call, const request_t *request, const xpd_schema_t *schema)
{
    reply_t reply = GRPC__REFLECTION__V1__SERVER_REFLECTION_RESPONSE__INIT;
    reply.valid_host = request->host;
    reply.original_request = (request_t *)request;
    switch (request->message_request_case) {
    case ASKS(LIST_SERVICES):
        send_services(call, reply, schema);
        break;
    case ASKS(FILE_BY_FILENAME):
        send_file(call, reply, schema, xpd_schema_find_file(schema, request->file_by_filename));
        break;
    case ASKS(FILE_CONTAINING_SYMBOL):
        send_file(call, reply, schema,
                  xpd_schema_find_symbol(schema, request->file_containing_symbol));
        break;
    case ASKS(ALL_EXTENSION_NUMBERS_OF_TYPE):
        send_extensions(call, reply, schema, request->all_extension_numbers_of_type);
        break;
    case ASKS(FILE_CONTAINING_EXTENSION):
        send_error(call, reply, GRPC_STATUS_NOT_FOUND, "no such extension");
        break;
    default:
        send_error(call, reply, GRPC_STATUS_INVALID_ARGUMENT, "the request asks for nothing");
    }
}

static void handle(xpd_call_t *call, const ProtobufCMessage *request)
{
    /* A few kilobytes and seldom wanted, so it is not kept. */
    xpd_schema_t schema;
    if (xpd_schema_load(&schema) != XPD_OK) {
        xpd_call_end(call, GRPC_STATUS_RESOURCE_EXHAUSTED, "%s", xpd_last_error());
        return;
    }
    answer(call, (const request_t *)request, &schema);
    xpd_schema_free(&schema);
}

const xpd_method_t xpd_reflection_v1 = {
    "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo", XPD_METHOD_DIALOGUE,
    &grpc__reflection__v1__server_reflection_request__descriptor, handle};
const xpd_method_t xpd_reflection_v1alpha = {
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", XPD_METHOD_DIALOGUE,
    &grpc__reflection__v1__server_reflection_request__descriptor, handle};
