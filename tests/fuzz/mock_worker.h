/* Takes UCX's place. What is sent is kept, and every transfer ends at once. */
#ifndef XPD_TESTS_FUZZ_MOCK_WORKER_H
#define XPD_TESTS_FUZZ_MOCK_WORKER_H

#include "proto/wire.h"
#include "server/transports/transport.h"

typedef struct sent {
    struct sent *next;
    xpd_wire_header_t header;
    size_t bytes;
    char data[];
} sent_t;

/* Removes the message with `skip` older ones before it, or gives NULL. The caller frees it. */
sent_t *mock_take_sent(uint32_t skip);

extern xpd_worker_t mock_worker;
/* Called in place of a worker's progress. */
extern bool (*mock_progress)(void);
extern bool mock_transfers_fail;

#endif
