#include "base/text.h"

#include <stdio.h>
#include <string.h>

/* The length of the printable UTF-8 character at `text`, or 0 if there is none. */
static size_t character_length(const char *text)
{
    static const uint32_t lowest[] = {0, 0x20, 0xa0, 0x800, 0x10000};
    const unsigned char *bytes = (const unsigned char *)text;
    if (bytes[0] < 0x80)
        return bytes[0] >= lowest[1] && bytes[0] != 0x7f;
    if (bytes[0] < 0xc0 || bytes[0] >= 0xf8)
        return 0;
    size_t length = bytes[0] < 0xe0 ? 2 : bytes[0] < 0xf0 ? 3 : 4;
    uint32_t code = bytes[0] & (0x7fU >> length);
    for (size_t i = 1; i < length; i++) {
        if ((bytes[i] & 0xc0) != 0x80)
            return 0;
        code = code << 6 | (bytes[i] & 0x3f);
    }
    bool surrogate = code >= 0xd800 && code < 0xe000;
    return code >= lowest[length] && code <= 0x10ffff && !surrogate ? length : 0;
}

xpd_status_t xpd_check_name(const char *what, const char *name)
{
    size_t bytes = name ? strlen(name) : 0;
    if (bytes == 0 || bytes > XPD_MAX_NAME)
        return xpd_fail(XPD_ERR_INVALID, "%s has %zu bytes, but must have from 1 to %d", what,
                        bytes, XPD_MAX_NAME);
    for (size_t at = 0, length; at < bytes; at += length) {
        length = character_length(name + at);
        if (length == 0)
            return xpd_fail(XPD_ERR_INVALID,
                            "%s must be UTF-8 without control characters, but byte %zu is 0x%02x",
                            what, at, (unsigned char)name[at]);
    }
    return XPD_OK;
}

void xpd_make_printable(char *text)
{
    while (*text) {
        size_t length = character_length(text);
        if (length == 0)
            *text++ = '?';
        text += length;
    }
}

const char *xpd_ranks_text(const uint32_t *ranks, size_t count, char text[XPD_RANKS_TEXT])
{
    size_t length = (size_t)snprintf(text, XPD_RANKS_TEXT, count == 1 ? "rank" : "ranks");
    for (size_t first = 0, last; first < count; first = last + 1) {
        for (last = first; last + 1 < count && ranks[last + 1] == ranks[last] + 1;)
            last++;
        size_t room = XPD_RANKS_TEXT - length;
        if (room < 32) {
            snprintf(text + length, room, ", ...");
            break;
        }
        const char *gap = first ? ", " : " ";
        if (last < first + 2) {
            last = first;
            length += (size_t)snprintf(text + length, room, "%s%u", gap, ranks[first]);
        } else {
            length +=
                (size_t)snprintf(text + length, room, "%s%u-%u", gap, ranks[first], ranks[last]);
        }
    }
    return text;
}
