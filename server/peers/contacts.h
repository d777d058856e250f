/* The addresses that --peers stands for, kept up to date as its names change. */
#ifndef XPD_SERVER_PEERS_CONTACTS_H
#define XPD_SERVER_PEERS_CONTACTS_H

#include "base/options.h"

#define XPD_MAX_CONTACTS 1024

typedef struct {
    char address[XPD_ADDRESS_TEXT]; /* Numeric; or, with a fault, the entry as it was given. */
    const char *fault;              /* Why its name has no address. */
} xpd_contact_t;

/* Takes HOST[:PORT] entries, split by commas or spaces. */
xpd_status_t xpd_contacts_parse(const char *peers);

/*
 * Looks the names up on a thread, because that can block for seconds. An entry without a port gets
 * `port`. The thread calls `changed` with the whole list, each time that it differs.
 */
xpd_status_t xpd_contacts_watch(int32_t port, void (*changed)(const xpd_contact_t *, size_t count));
/* Asks for the next look-up to come early. */
void xpd_contacts_hurry(void);
/* After this, `changed` is not called. */
void xpd_contacts_stop(void);

#endif
