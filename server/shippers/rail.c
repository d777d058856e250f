/* The rails, and what any part of the shippers may do to one. */
#include "server/shippers/rail.h"

#include <stdlib.h>
#include <sys/eventfd.h>

xpd_rail_t xpd_rails[XPD_MAX_RAILS];
xpd_nics_t xpd_nics;

void xpd_rail_wake(xpd_rail_t *rail)
{
    /* With the fence in rest(): the rail either sees the work, or we see that it sleeps. */
    atomic_thread_fence(memory_order_seq_cst);
    if (rail->asleep && atomic_exchange(&rail->asleep, false))
        eventfd_write(rail->wake_fd, 1);
}

void xpd_rail_count(xpd_rail_t *rail, xpd_level_t level, uint64_t bytes)
{
    /* A small message must not lend its level to the bulk around it. */
    if (rail->rdma || bytes < XPD_YIELD_BYTES)
        return;
    rail->yield.level = level;
    rail->yield.bytes += bytes;
}

void xpd_mail_release(xpd_mail_t *mail)
{
    if (!mail || --mail->references)
        return;
    xpd_payload_release(mail->payload);
    xpd_peer_release(mail->peer);
    free(mail);
}
