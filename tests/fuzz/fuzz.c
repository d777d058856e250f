#include "tests/fuzz/fuzz.h"

#include "base/text.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const uint8_t *next, *end;

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    next = data;
    end = data + bytes;
    forget_error();
    fuzz();
    return 0;
}

size_t input_left(void)
{
    return (size_t)(end - next);
}

const uint8_t *take_span(size_t *bytes)
{
    *bytes = *bytes < input_left() ? *bytes : input_left();
    next += *bytes;
    return next - *bytes;
}

void take_bytes(void *to, size_t bytes)
{
    memset(to, 0, bytes);
    const uint8_t *from = take_span(&bytes);
    memcpy(to, from, bytes);
}

uint32_t take_below(uint32_t limit)
{
    uint32_t value = 0;
    take_bytes(&value, limit <= 1 << 8 ? 1 : limit <= 1 << 16 ? 2 : 4);
    return value % limit;
}

bool take_bool(void)
{
    return take_below(2);
}

void scribble(void *memory, size_t bytes)
{
    size_t width = (size_t)1 << take_below(4);
    if (bytes < width)
        return;
    char *at = (char *)memory + take_below((uint32_t)(bytes / width)) * width;
    uint64_t value = 0, most = UINT64_MAX >> (64 - 8 * width);
    memcpy(&value, at, width);
    const uint64_t bases[] = {value, 0, most / 2};
    uint32_t how = take_below(4);
    if (how < 3)
        value = bases[how] + take_below(32) - 16;
    else
        take_bytes(&value, width);
    memcpy(at, &value, width);
}

__attribute__((no_sanitize("coverage"))) void fill(void *memory, size_t bytes, uint32_t seed)
{
    for (size_t i = 0; i < bytes; i++) {
        seed = seed * 1664525 + 1013904223;
        ((uint8_t *)memory)[i] = (uint8_t)(seed >> 24);
    }
}

void violated(const char *what, const char *file, int line)
{
    printf("%s:%d: %s does not hold; the last error is: %s\n", file, line, what, xpd_last_error());
    fflush(stdout);
    abort();
}

void forget_error(void)
{
    xpd_set_error("%s", "");
}

void require_printable(const char *text)
{
    char *copy = strdup(text);
    REQUIRE(copy);
    xpd_make_printable(copy);
    REQUIRE(strcmp(copy, text) == 0);
    free(copy);
}
