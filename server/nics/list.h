/* Lists of names in messages. */
#ifndef XPD_SERVER_NICS_LIST_H
#define XPD_SERVER_NICS_LIST_H

#include <stdio.h>
#include <string.h>

/* Two of them fit in a message, beside its sentence. */
#define XPD_LIST_TEXT 192

/* Appends to a list, which starts empty and ends in "..." if it does not fit. */
static inline void xpd_list_add(char list[XPD_LIST_TEXT], const char *item)
{
    size_t length = strlen(list), room = XPD_LIST_TEXT - length;
    if ((size_t)snprintf(list + length, room, "%s%s", length ? ", " : "", item) >= room)
        memcpy(list + XPD_LIST_TEXT - sizeof "...", "...", sizeof "...");
}

#endif
