/*
 * Preloaded beside mock_verbs.c, it lets UCX drive the mock's ports, as TCP on the interface
 * $PRETEND_ON. It logs how each was asked for.
 */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <ucp/api/ucp.h>

/* Nothing is locked, so the user's limit does not matter. */
int getrlimit(__rlimit_resource_t resource, struct rlimit *rlimits)
{
    *rlimits = (struct rlimit){RLIM_INFINITY, RLIM_INFINITY};
    return resource == RLIMIT_MEMLOCK ? 0 : prlimit(0, resource, NULL, rlimits);
}

static const char *variable(const char *name)
{
    const char *value = getenv(name);
    return value ? value : "unset";
}

ucs_status_t ucp_config_modify(ucp_config_t *config, const char *name, const char *value)
{
    __typeof__(ucp_config_modify) *real;
    *(void **)&real = dlsym(RTLD_NEXT, "ucp_config_modify");
    if (strcmp(name, "NET_DEVICES") == 0) {
        fprintf(stderr, "pretending %s: GID index %s, relaxed ordering %s\n", value,
                variable("UCX_IB_GID_INDEX"), variable("UCX_IB_PCI_RELAXED_ORDERING"));
        value = variable("PRETEND_ON");
    }
    return real(config, name, strcmp(name, "TLS") == 0 ? "tcp" : value);
}
