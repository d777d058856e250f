#include "server/peers/peer.h"

#include "base/wait.h"
#include "proto/shape.h"
#include "server/settings.h"

#include <arpa/inet.h>
#include <sys/random.h>

Expertd__V1__PeerState xpd_self = EXPERTD__V1__PEER_STATE__INIT;
const char *xpd_idle_rdma;

static Expertd__V1__RailCard cards[XPD_MAX_RAILS], *card_list[XPD_MAX_RAILS];
static _Atomic uint64_t serial = 1;
static uint32_t nudges;

void xpd_self_begin(const char *tcp_transport, const char *idle_rdma)
{
    xpd_idle_rdma = idle_rdma;
    xpd_self.daemon = xpd_random_id();
    xpd_self.node = (char *)xpd_settings.node;
    xpd_self.version = XPD_VERSION;
    xpd_self.protocol = XPD_PROTOCOL_VERSION;
    xpd_self.tcp_transport = (char *)tcp_transport;
    xpd_self.rails = card_list;
}

Expertd__V1__RailCard *xpd_self_add_rail(void)
{
    Expertd__V1__RailCard *card = &cards[xpd_self.n_rails];
    expertd__v1__rail_card__init(card);
    card_list[xpd_self.n_rails++] = card;
    return card;
}

void xpd_self_listens(const xpd_address_t *address)
{
    static xpd_address_t kept;
    struct in_addr v4;
    struct in6_addr v6;
    kept = *address;
    xpd_self.port = (uint32_t)kept.port;
    /* A wildcard says nothing, and a name may mean another host to a peer. */
    if ((inet_pton(AF_INET, kept.host, &v4) == 1 && v4.s_addr != INADDR_ANY) ||
        (inet_pton(AF_INET6, kept.host, &v6) == 1 && !IN6_IS_ADDR_UNSPECIFIED(&v6)))
        xpd_self.host = kept.host;
}

int xpd_tcp_rail(const Expertd__V1__PeerState *daemon)
{
    return daemon->n_rails && !daemon->rails[daemon->n_rails - 1]->rdma ? (int)daemon->n_rails - 1
                                                                        : -1;
}

uint64_t xpd_random_id(void)
{
    uint64_t id = 0;
    while (id == 0)
        if (getrandom(&id, sizeof id, 0) < 0)
            id = (uint64_t)xpd_now_ns() * 0x9e3779b97f4a7c15U;
    return id;
}

uint64_t xpd_self_serial(void)
{
    return serial;
}

uint64_t xpd_self_changed(void)
{
    uint64_t now = ++serial;
    xpd_self_nudge();
    return now;
}

void xpd_self_await_change(int64_t ns)
{
    static uint32_t seen; /* One thread waits. */
    xpd_sleep_while(&nudges, seen, ns);
    seen = xpd_acquire(&nudges);
}

void xpd_self_nudge(void)
{
    __atomic_fetch_add(&nudges, 1, __ATOMIC_RELEASE);
    xpd_wake(&nudges);
}
