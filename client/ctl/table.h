/* Aligned tables and lines of a daemon's text, which may hold anything and is printed safely. */
#ifndef XPD_CLIENT_CTL_TABLE_H
#define XPD_CLIENT_CTL_TABLE_H

#include "base/text.h"

#include <stdio.h>

#define XPD_TABLE_COLUMNS 12

typedef struct {
    char cells[XPD_TABLE_COLUMNS][XPD_MESSAGE_BYTES];
    int count;
} xpd_row_t;

/* Adds the next cell. An empty one shows as "-". */
void xpd_row_add(xpd_row_t *row, const char *format, ...) __attribute__((format(printf, 2, 3)));

typedef struct {
    const char *headings[XPD_TABLE_COLUMNS];
    void (*describe)(const void *items, size_t index, xpd_row_t *row);
    void (*print_notes)(const void *items, size_t index); /* Below each row. May be NULL. */
} xpd_table_t;

void xpd_table_print(const xpd_table_t *table, const void *items, size_t count);
void xpd_table_write(FILE *to, const xpd_table_t *table, const void *items, size_t count);

/* These end the line themselves. */
void xpd_write_line(FILE *to, const char *format, ...) __attribute__((format(printf, 2, 3)));
#define xpd_print_line(...) xpd_write_line(stdout, __VA_ARGS__)

#endif
