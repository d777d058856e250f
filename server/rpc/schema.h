/* The .proto files that the daemon serves, as protoc described them, and what each defines. */
#ifndef XPD_SERVER_RPC_SCHEMA_H
#define XPD_SERVER_RPC_SCHEMA_H

#include "base/error.h"

#include <rpc_descriptor.pb-c.h>
#include <stdbool.h>

typedef struct {
    Descriptor__Set *encoded; /* Each file as a FileDescriptorProto. */
    Descriptor__File **files; /* In the same order. */
    size_t count;
} xpd_schema_t;

xpd_status_t xpd_schema_load(xpd_schema_t *schema);
void xpd_schema_free(xpd_schema_t *schema);

/* Both return a file's index, or -1. A symbol is a full name, such as "pkg.Service.Method". */
int xpd_schema_find_file(const xpd_schema_t *schema, const char *name);
int xpd_schema_find_symbol(const xpd_schema_t *schema, const char *symbol);

#endif
