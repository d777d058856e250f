/* Who may use a tenant's socket, and for what. */
#include "proto/priority.h"
#include "server/tenants/tenant.h"

#include <openssl/sha.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <sys/socket.h>

xpd_status_t xpd_tenant_check_user(const xpd_tenant_t *tenant, int socket)
{
    if (!tenant->checks_users || tenant->any_user)
        return XPD_OK;
    struct ucred client;
    socklen_t bytes = sizeof client;
    if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &client, &bytes) != 0)
        return xpd_fail(XPD_ERR_DENIED, "the daemon cannot tell the client's user: %m");
    for (uint32_t i = 0; i < tenant->user_count; i++)
        if (tenant->users[i] == client.uid)
            return XPD_OK;
    return xpd_fail(XPD_ERR_DENIED, "user %u is not among those of tenant %s", client.uid,
                    tenant->name);
}

static xpd_status_t check_gpu(const xpd_tenant_t *tenant, const xpd_uuid_t *uuid)
{
    char text[XPD_UUID_TEXT];
    xpd_uuid_text(uuid, text);
    for (uint32_t i = 0; i < tenant->gpu_count; i++)
        if (strcasecmp(tenant->gpus[i], text) == 0)
            return XPD_OK;
    return xpd_fail(XPD_ERR_DENIED, "%s is not among the GPUs of tenant %s", text, tenant->name);
}

xpd_status_t xpd_tenant_qualify(const xpd_tenant_t *tenant, char name[XPD_MAX_NAME + 1])
{
    if (tenant == xpd_tenants) {
        for (const xpd_tenant_t *other = tenant + 1; other < tenant + xpd_tenant_count; other++) {
            size_t length = strlen(other->name);
            if (strncmp(name, other->name, length) == 0 && name[length] == '/')
                return xpd_fail(XPD_ERR_DENIED, "names that begin with \"%s/\" are that tenant's",
                                other->name);
        }
        return XPD_OK;
    }
    char whole[2 * (XPD_MAX_NAME + 1)];
    int length = snprintf(whole, sizeof whole, "%s/%s", tenant->name, name);
    if (length > XPD_MAX_NAME)
        return xpd_fail(XPD_ERR_INVALID,
                        "with its tenant's, the name \"%s\" has %d bytes, and the most is %d",
                        whole, length, XPD_MAX_NAME);
    memcpy(name, whole, (size_t)length + 1);
    return XPD_OK;
}

xpd_status_t xpd_tenant_admit(const xpd_tenant_t *tenant, xpd_join_t *join,
                              uint8_t digest[XPD_DIGEST_BYTES])
{
    if (join->shape.device == XPD_DEVICE_CUDA && !tenant->any_gpu)
        XPD_TRY(check_gpu(tenant, &join->gpu));
    if ((int32_t)xpd_level(&join->shape) > tenant->top_level)
        return xpd_fail(XPD_ERR_DENIED, "tenant %s may not use priority %s", tenant->name,
                        xpd_priority_names[join->shape.priority]);
    XPD_TRY(xpd_tenant_qualify(tenant, join->name));

    /* With the tenant in it, a node that lacks that tenant cannot lend its names to the default. */
    char text[4 * (XPD_MAX_NAME + 1) + XPD_MAX_SECRET];
    join->secret[XPD_MAX_SECRET] = '\0';
    int length = snprintf(text, sizeof text, "%s\n%s\n%s\n%s", tenant->name, join->name, join->job,
                          join->secret);
    SHA256((const unsigned char *)text, (size_t)length, digest);
    /* Anyone may read this, so it is too short to confirm a guess of the secret. */
    if (!join->job[0] && join->secret[0])
        snprintf(join->job, sizeof join->job, "secret-%02x%02x", digest[0], digest[1]);
    explicit_bzero(text, sizeof text);
    explicit_bzero(join->secret, sizeof join->secret);
    return XPD_OK;
}
