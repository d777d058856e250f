#include "server/transports/ucx/reception.h"

#include <stdlib.h>
#include <string.h>

static const char tag[8] = "listener";

typedef struct xpd_guest {
    struct xpd_guest *next;
    xpd_reception_t *reception;
    ucp_ep_h endpoint;
    bool failed;
} guest_t;

void xpd_close_at_once(ucp_ep_h endpoint)
{
    const ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                        .flags = UCP_EP_CLOSE_FLAG_FORCE};
    void *request = ucp_ep_close_nbx(endpoint, &params);
    if (UCS_PTR_IS_PTR(request))
        ucp_request_free(request); /* It goes on by itself. */
}

static void on_failure(void *context, ucp_ep_h endpoint, ucs_status_t status)
{
    (void)endpoint, (void)status;
    guest_t *guest = context;
    guest->failed = guest->reception->any_failed = true;
}

static void on_request(ucp_conn_request_h request, void *context)
{
    xpd_reception_t *reception = context;
    guest_t *guest = malloc(sizeof *guest);
    if (!guest) {
        ucp_listener_reject(reception->ucx, request);
        return;
    }
    *guest = (guest_t){reception->guests, reception, NULL, false};
    const ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST |
                                                  UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                                  UCP_EP_PARAM_FIELD_ERR_HANDLER,
                                    .conn_request = request,
                                    .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                                    .err_handler = {on_failure, guest}};
    if (ucp_ep_create(reception->worker, &params, &guest->endpoint) == UCS_OK)
        reception->guests = guest;
    else
        free(guest);
}

xpd_status_t xpd_reception_open(xpd_reception_t *reception, ucp_worker_h worker)
{
    xpd_ip_address_t *address = &reception->address.at;
    reception->worker = worker;
    memcpy(reception->address.tag, tag, sizeof tag);
    const ucp_listener_params_t params = {.field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR |
                                                        UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
                                          .sockaddr = {&address->any, sizeof address->v6},
                                          .conn_handler = {on_request, reception}};
    ucs_status_t status = ucp_listener_create(worker, &params, &reception->ucx);
    ucp_listener_attr_t bound = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    if (status != UCS_OK)
        reception->ucx = NULL;
    else
        status = ucp_listener_query(reception->ucx, &bound);
    if (status != UCS_OK)
        return xpd_fail(XPD_ERR_SYSTEM, "cannot listen: %s", ucs_status_string(status));
    memcpy(&address->v6, &bound.sockaddr, sizeof address->v6);
    return XPD_OK;
}

static void close_guests(xpd_reception_t *reception, bool all)
{
    reception->any_failed = false;
    for (guest_t **link = &reception->guests, *guest; (guest = *link);) {
        if (!all && !guest->failed) {
            link = &guest->next;
            continue;
        }
        *link = guest->next;
        xpd_close_at_once(guest->endpoint);
        free(guest);
    }
}

void xpd_reception_tend(xpd_reception_t *reception)
{
    if (reception->any_failed)
        close_guests(reception, false);
}

void xpd_reception_close(xpd_reception_t *reception)
{
    if (!reception->ucx)
        return;
    ucp_listener_destroy(reception->ucx);
    close_guests(reception, true);
    while (ucp_worker_progress(reception->worker))
        continue;
}

bool xpd_reception_address_read(const void *given, size_t bytes, xpd_reception_address_t *address)
{
    if (bytes != sizeof *address || memcmp(given, tag, sizeof tag) != 0)
        return false;
    memcpy(address, given, bytes);
    return true;
}
