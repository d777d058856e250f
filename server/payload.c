#include "server/payload.h"

#include "base/wait.h"

#include <stdlib.h>

/* From here on, malloc() maps new pages, whose faults cost more than filling them. */
#define LARGE_BYTES (64U << 10)
#define MOST_SPARES 32
#define MOST_SPARE_BYTES (64U << 20)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static xpd_payload_t *spares[MOST_SPARES];
static size_t spare_count, spare_bytes;

static xpd_payload_t *take_spare(size_t bytes)
{
    XPD_HOLD(&lock);
    for (size_t i = spare_count; i-- > 0;) {
        xpd_payload_t *spare = spares[i];
        if (spare->room < bytes || spare->room > 2 * bytes)
            continue;
        spares[i] = spares[--spare_count];
        spare_bytes -= spare->room;
        return spare;
    }
    return NULL;
}

static bool keep_spare(xpd_payload_t *payload)
{
    XPD_HOLD(&lock);
    if (spare_count == MOST_SPARES || spare_bytes + payload->room > MOST_SPARE_BYTES)
        return false;
    spares[spare_count++] = payload;
    spare_bytes += payload->room;
    return true;
}

xpd_payload_t *xpd_payload_new(size_t bytes)
{
    xpd_payload_t *payload = bytes >= LARGE_BYTES ? take_spare(bytes) : NULL;
    if (!payload) {
        /* The next may be larger. */
        size_t room = bytes >= LARGE_BYTES ? bytes + bytes / 4 : bytes;
        if (!(payload = malloc(sizeof *payload + room)))
            return NULL;
        payload->room = room;
    }
    atomic_init(&payload->references, 1);
    payload->bytes = bytes;
    return payload;
}

xpd_payload_t *xpd_payload_hold(xpd_payload_t *payload)
{
    if (payload)
        payload->references++;
    return payload;
}

void xpd_payload_release(xpd_payload_t *payload)
{
    if (payload && --payload->references == 0 &&
        (payload->room < LARGE_BYTES || !keep_spare(payload)))
        free(payload);
}

void xpd_payloads_trim(void)
{
    XPD_HOLD(&lock);
    while (spare_count)
        free(spares[--spare_count]);
    spare_bytes = 0;
}
