#include "server/peers/peer.h"

#include "base/wait.h"
#include "server/process.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <netdb.h>
#include <stdlib.h>
#include <string.h>

#define LOOK_UP_NS (2 * XPD_SECOND)
#define LEAST_GAP_NS (200 * XPD_MS)

typedef struct {
    xpd_address_t given; /* Port 0 if there was none. */
    struct addrinfo *found;
    const char *fault;
} entry_t;

static entry_t entries[XPD_MAX_CONTACTS];
static size_t entry_count;
static int32_t own_port;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* Held while `tell` runs. */
static void (*tell)(const xpd_contact_t *, size_t);
static uint32_t hurried;

static bool is_ipv6(const char *host)
{
    char bare[XPD_ADDRESS_TEXT]; /* Without its zone. */
    snprintf(bare, sizeof bare, "%.*s", (int)strcspn(host, "%"), host);
    return inet_pton(AF_INET6, bare, &(struct in6_addr){0}) == 1;
}

static bool is_number(const char *text)
{
    return !text[strspn(text, "0123456789")];
}

/* Or an IPv4 address. Anything else is a mistake, which DNS would only call unknown. */
static bool is_name(const char *host)
{
    for (const char *c = host; *c; c++)
        if (!isalnum((unsigned char)*c) && !strchr(".-_", *c))
            return false;
    return !is_number(host);
}

static xpd_status_t parse_entry(const char *text, xpd_address_t *address)
{
    const char *colon = strrchr(text, ':');
    bool has_port = colon && colon[1] && is_number(colon + 1) && !is_ipv6(text);
    size_t length = has_port ? (size_t)(colon - text) : strlen(text);
    bool bracketed = text[0] == '[' && text[length - 1] == ']';
    snprintf(address->host, sizeof address->host, "%.*s", (int)length - 2 * bracketed,
             text + bracketed);
    bool sound = is_ipv6(address->host) ? bracketed || !has_port : is_name(address->host);
    if (!sound || length >= sizeof address->host)
        return xpd_fail(XPD_ERR_INVALID, "--peers takes HOST, HOST:PORT or [IPV6]:PORT, not \"%s\"",
                        text);
    if (!has_port)
        return XPD_OK;
    long long port = strtoll(colon + 1, NULL, 10);
    XPD_TRY(xpd_check_range("the port of --peers", port, 1, UINT16_MAX));
    address->port = (int32_t)port;
    return XPD_OK;
}

xpd_status_t xpd_contacts_parse(const char *peers)
{
    static const char gaps[] = ", \t\r\n";
    entry_count = 0;
    for (const char *at = peers + strspn(peers, gaps); *at; at += strspn(at, gaps)) {
        char text[XPD_ADDRESS_TEXT];
        size_t length = strcspn(at, gaps);
        if (entry_count == XPD_MAX_CONTACTS)
            return xpd_fail(XPD_ERR_INVALID, "--peers takes at most %d entries", XPD_MAX_CONTACTS);
        snprintf(text, sizeof text, "%.*s", (int)length, at);
        XPD_TRY(parse_entry(text, &entries[entry_count++].given));
        at += length;
    }
    return entry_count ? XPD_OK : xpd_fail(XPD_ERR_INVALID, "--peers names no host");
}

static void look_up(entry_t *entry)
{
    struct addrinfo *found = NULL;
    int error = getaddrinfo(entry->given.host, NULL, &(struct addrinfo){.ai_socktype = SOCK_STREAM},
                            &found);
    entry->fault = error ? gai_strerror(error) : NULL;
    if (error && error != EAI_NONAME && error != EAI_NODATA)
        return; /* DNS is in trouble, which says nothing of the peers. */
    if (entry->found)
        freeaddrinfo(entry->found);
    entry->found = error ? NULL : found;
}

static size_t add(xpd_contact_t *list, size_t count, const xpd_address_t *address,
                  const char *fault)
{
    xpd_contact_t contact = {.fault = fault};
    xpd_address_text(address, contact.address);
    for (size_t i = 0; i < count; i++)
        if (strcmp(list[i].address, contact.address) == 0)
            return count;
    if (count < XPD_MAX_CONTACTS)
        list[count++] = contact;
    return count;
}

static int by_address(const void *a, const void *b)
{
    return strcmp(((const xpd_contact_t *)a)->address, ((const xpd_contact_t *)b)->address);
}

static size_t list_contacts(xpd_contact_t *list)
{
    size_t count = 0;
    for (entry_t *entry = entries; entry < entries + entry_count; entry++) {
        xpd_address_t address = entry->given;
        address.port = address.port ? address.port : own_port;
        look_up(entry);
        if (!entry->found)
            count = add(list, count, &address, entry->fault);
        for (const struct addrinfo *each = entry->found; each; each = each->ai_next)
            if (getnameinfo(each->ai_addr, each->ai_addrlen, address.host, sizeof address.host,
                            NULL, 0, NI_NUMERICHOST) == 0)
                count = add(list, count, &address, NULL);
    }
    qsort(list, count, sizeof *list, by_address);
    return count;
}

static void *watch(void *unused)
{
    static xpd_contact_t list[XPD_MAX_CONTACTS], told[XPD_MAX_CONTACTS];
    size_t told_count = 0;
    for (bool going = true; going;) {
        uint32_t seen = xpd_acquire(&hurried);
        size_t count = list_contacts(list);
        pthread_mutex_lock(&lock);
        going = tell;
        if (going && (count != told_count || memcmp(list, told, count * sizeof *list) != 0))
            tell(list, count);
        pthread_mutex_unlock(&lock);
        memcpy(told, list, count * sizeof *list);
        told_count = count;
        xpd_sleep_ns(LEAST_GAP_NS);
        xpd_sleep_while(&hurried, seen, LOOK_UP_NS - LEAST_GAP_NS);
    }
    return unused;
}

xpd_status_t xpd_contacts_watch(int32_t port, void (*changed)(const xpd_contact_t *, size_t count))
{
    pthread_t thread;
    own_port = port;
    tell = changed;
    XPD_TRY(xpd_thread_start(&thread, "xpd-contacts", watch, NULL));
    pthread_detach(thread); /* A slow look-up must not hold up the daemon's end. */
    return XPD_OK;
}

void xpd_contacts_hurry(void)
{
    __atomic_fetch_add(&hurried, 1, __ATOMIC_RELEASE);
    xpd_wake(&hurried);
}

void xpd_contacts_stop(void)
{
    XPD_HOLD(&lock);
    tell = NULL;
}
