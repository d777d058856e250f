/* Where probes' messages lie, and what they hold. */
#include "server/shippers/probe.h"

#include <sys/mman.h>

const xpd_bytes_t *xpd_probe_buffer(xpd_link_t *link, bool incoming)
{
    xpd_bytes_t *buffer = &link->probe_buffers[incoming];
    link->probed_at = link->rail->probed_at = link->rail->now;
    if (buffer->at)
        return buffer;
    xpd_bytes_t made = {mmap(NULL, XPD_PROBE_BUFFER_BYTES, PROT_READ | PROT_WRITE,
                             MAP_PRIVATE | MAP_ANONYMOUS, -1, 0),
                        .bytes = XPD_PROBE_BUFFER_BYTES};
    if (made.at == MAP_FAILED) {
        xpd_set_error("mmap: %m");
        return NULL;
    }
    if (xpd_worker_register(link->rail->worker, &made) != XPD_OK) {
        munmap(made.at, made.bytes);
        return NULL;
    }
    *buffer = made;
    return buffer;
}

void xpd_probe_buffers_free(xpd_link_t *link)
{
    for (xpd_bytes_t *buffer = link->probe_buffers; buffer < link->probe_buffers + 2; buffer++) {
        xpd_worker_unregister(link->rail->worker, buffer);
        if (buffer->at)
            munmap(buffer->at, buffer->bytes);
        buffer->at = NULL;
    }
    link->probed_at = 0;
}

/* An odd factor, so that no two places or messages of a run get one word. */
static uint64_t word_at(const xpd_wire_header_t *header, uint32_t at)
{
    return (header->key + (header->epoch << 20) + at) * 0x9e3779b97f4a7c15;
}

/* Steps by the header's stride, but never past the last word. */
static uint32_t next(const xpd_wire_header_t *header, uint32_t at)
{
    uint32_t last = header->bytes - sizeof(uint64_t);
    return at < last && at + header->section > last ? last : at + header->section;
}

void xpd_probe_fill(const xpd_wire_header_t *header, void *data)
{
    for (uint32_t at = 0; at < header->bytes; at = next(header, at))
        ((uint64_t *)data)[at / sizeof(uint64_t)] = word_at(header, at);
}

uint32_t xpd_probe_check(const xpd_wire_header_t *header, const void *data)
{
    for (uint32_t at = 0; at < header->bytes; at = next(header, at))
        if (((const uint64_t *)data)[at / sizeof(uint64_t)] != word_at(header, at))
            return at;
    return header->bytes;
}
