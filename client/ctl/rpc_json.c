#include "client/ctl/rpc.h"

#include <cJSON.h>
#include <inttypes.h>
#include <stdio.h>

/* Each function that makes a value returns NULL if it cannot. */

static cJSON *from_message(const ProtobufCMessage *message);

/* cJSON's own numbers are doubles, which would round it. */
static cJSON *from_uint64(uint64_t value)
{
    char digits[24];
    snprintf(digits, sizeof digits, "%" PRIu64, value);
    return cJSON_CreateRaw(digits);
}

static cJSON *from_int64(int64_t value)
{
    char digits[24];
    snprintf(digits, sizeof digits, "%" PRId64, value);
    return cJSON_CreateRaw(digits);
}

static cJSON *from_enum(const ProtobufCEnumDescriptor *type, int value)
{
    const ProtobufCEnumValue *known = protobuf_c_enum_descriptor_get_value(type, value);
    return known ? cJSON_CreateString(known->name) : cJSON_CreateNumber(value);
}

/* Covers the types that the daemon's replies use. */
static cJSON *from_element(const ProtobufCFieldDescriptor *field, const void *array, size_t i)
{
    switch (field->type) {
    case PROTOBUF_C_TYPE_BOOL:
        return cJSON_CreateBool(((const protobuf_c_boolean *)array)[i]);
    case PROTOBUF_C_TYPE_INT32:
        return cJSON_CreateNumber(((const int32_t *)array)[i]);
    case PROTOBUF_C_TYPE_UINT32:
        return from_uint64(((const uint32_t *)array)[i]);
    case PROTOBUF_C_TYPE_UINT64:
        return from_uint64(((const uint64_t *)array)[i]);
    case PROTOBUF_C_TYPE_INT64:
        return from_int64(((const int64_t *)array)[i]);
    case PROTOBUF_C_TYPE_DOUBLE:
        return cJSON_CreateNumber(((const double *)array)[i]); /* null unless it is finite. */
    case PROTOBUF_C_TYPE_ENUM:
        return from_enum(field->descriptor, ((const int *)array)[i]);
    case PROTOBUF_C_TYPE_STRING:
        return cJSON_CreateString(((const char *const *)array)[i]);
    case PROTOBUF_C_TYPE_MESSAGE:
        return from_message(((const ProtobufCMessage *const *)array)[i]);
    default:
        return NULL;
    }
}

static cJSON *from_field(const ProtobufCMessage *message, const ProtobufCFieldDescriptor *field)
{
    const void *member = (const char *)message + field->offset;
    if (field->label != PROTOBUF_C_LABEL_REPEATED)
        return from_element(field, member, 0);
    const void *count = (const char *)message + field->quantifier_offset;
    cJSON *array = cJSON_CreateArray();
    for (size_t i = 0; array && i < *(const size_t *)count; i++) {
        if (!cJSON_AddItemToArray(array, from_element(field, *(const void *const *)member, i))) {
            cJSON_Delete(array);
            return NULL;
        }
    }
    return array;
}

static cJSON *from_message(const ProtobufCMessage *message)
{
    if (!message)
        return cJSON_CreateNull();
    cJSON *object = cJSON_CreateObject();
    for (unsigned i = 0; object && i < message->descriptor->n_fields; i++) {
        const ProtobufCFieldDescriptor *field = &message->descriptor->fields[i];
        if (!cJSON_AddItemToObjectCS(object, field->name, from_field(message, field))) {
            cJSON_Delete(object);
            return NULL;
        }
    }
    return object;
}

xpd_status_t xpd_ctl_print_message(const ProtobufCMessage *message)
{
    cJSON *json = from_message(message);
    char *text = cJSON_Print(json);
    cJSON_Delete(json);
    if (!text)
        return xpd_fail(XPD_ERR_NO_MEMORY, "cannot write %s as JSON", message->descriptor->name);
    puts(text);
    cJSON_free(text);
    return XPD_OK;
}
