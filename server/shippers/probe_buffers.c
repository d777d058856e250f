/* Where probes' messages lie, and what they hold. */
#include "server/shippers/probe.h"
#include "server/shippers/shippers.h"

#include <stdlib.h>
#include <unistd.h>

/* One of those whose parcels this rail would carry. */
static xpd_status_t open_gpu(const xpd_rail_t *rail, const xpd_gpu_t **gpu)
{
    int count, ordinal = 0;
    XPD_TRY(xpd_gpu_count(&count));
    while (ordinal < count && xpd_nearest_rail(xpd_gpu_at(ordinal), ordinal) != rail->index)
        ordinal++;
    if (ordinal == count)
        return xpd_fail(XPD_ERR_UNSUPPORTED, "the rail is no GPU's nearest");
    XPD_TRY(xpd_check_direct_gpu(xpd_gpu_at(ordinal), rail->index, "the GPU"));
    XPD_TRY(xpd_gpu_open(ordinal, gpu));
    return XPD_CUDA(CtxSetCurrent, (*gpu)->context); /* UCX makes no context of its own. */
}

static xpd_status_t make(const xpd_rail_t *rail, bool on_gpu, xpd_probe_buffer_t *buffer)
{
    const xpd_gpu_t *gpu = NULL;
    if (on_gpu)
        XPD_TRY(open_gpu(rail, &gpu));
    int fd = -1;
    xpd_memory_t memory = on_gpu ? XPD_MEMORY_GPU : XPD_MEMORY_HOST;
    xpd_status_t status =
        xpd_mapping_create(&buffer->mapping, memory, gpu, XPD_PROBE_BUFFER_BYTES, "probe", &fd);
    if (fd >= 0)
        close(fd);
    XPD_TRY(status);
    buffer->bytes = (xpd_bytes_t){buffer->mapping.base, XPD_PROBE_BUFFER_BYTES, .on_gpu = on_gpu};
    return xpd_worker_register(rail->worker, &buffer->bytes);
}

const xpd_probe_buffer_t *xpd_probe_buffer(xpd_link_t *link, bool incoming, bool on_gpu)
{
    xpd_probe_buffer_t *buffer = &link->probe_buffers[incoming][on_gpu];
    link->probed_at = link->rail->probed_at = link->rail->now;
    if (buffer->mapping.base || make(link->rail, on_gpu, buffer) == XPD_OK)
        return buffer;
    xpd_mapping_close(&buffer->mapping);
    return NULL;
}

void xpd_probe_buffers_free(xpd_link_t *link)
{
    for (int i = 0; i < 4; i++) {
        xpd_probe_buffer_t *buffer = &link->probe_buffers[i / 2][i % 2];
        xpd_worker_unregister(link->rail->worker, &buffer->bytes);
        xpd_mapping_close(&buffer->mapping);
    }
    link->probed_at = 0;
}

xpd_bytes_t xpd_probe_place(const xpd_probe_buffer_t *buffer, const xpd_wire_header_t *header)
{
    xpd_bytes_t place = buffer->bytes;
    place.at = (char *)place.at + header->offset;
    place.bytes = header->bytes;
    return place;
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

xpd_status_t xpd_probe_write(const xpd_probe_buffer_t *buffer, const xpd_wire_header_t *header)
{
    xpd_bytes_t place = xpd_probe_place(buffer, header);
    if (!header->section)
        return XPD_OK;
    void *words = place.on_gpu ? calloc(1, place.bytes) : place.at;
    if (!words)
        return xpd_fail(XPD_ERR_NO_MEMORY, "cannot allocate a message");
    xpd_probe_fill(header, words);
    if (!place.on_gpu)
        return XPD_OK;
    xpd_status_t status = xpd_gpu_write(buffer->mapping.gpu, place.at, words, place.bytes);
    free(words);
    return status;
}

static uint32_t first_wrong(const xpd_wire_header_t *header, const uint64_t *words)
{
    for (uint32_t at = 0; at < header->bytes; at = next(header, at))
        if (words[at / sizeof *words] != word_at(header, at))
            return at;
    return header->bytes;
}

uint32_t xpd_probe_check(const xpd_probe_buffer_t *buffer, const xpd_wire_header_t *header)
{
    xpd_bytes_t place = xpd_probe_place(buffer, header);
    if (!header->section)
        return header->bytes;
    if (!place.on_gpu)
        return first_wrong(header, place.at);
    uint64_t *words = malloc(place.bytes);
    bool read = words && xpd_gpu_write(buffer->mapping.gpu, words, place.at, place.bytes) == XPD_OK;
    uint32_t right = read ? first_wrong(header, words) : 0;
    free(words);
    return right;
}
