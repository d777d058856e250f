#include "client/ctl/table.h"

#include <locale.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <wchar.h>

void xpd_row_add(xpd_row_t *row, const char *format, ...)
{
    char *cell = row->cells[row->count++];
    va_list values;
    va_start(values, format);
    vsnprintf(cell, sizeof *row->cells, format, values);
    va_end(values);
    xpd_make_printable(cell);
    if (!*cell)
        snprintf(cell, sizeof *row->cells, "-");
}

void xpd_write_line(FILE *to, const char *format, ...)
{
    char line[2 * XPD_MESSAGE_BYTES];
    va_list values;
    va_start(values, format);
    vsnprintf(line, sizeof line, format, values);
    va_end(values);
    xpd_make_printable(line);
    fprintf(to, "%s\n", line);
}

/* The columns that the text takes on a terminal. */
static int width_of(const char *text)
{
    wchar_t wide[XPD_MESSAGE_BYTES];
    size_t count = mbstowcs(wide, text, XPD_MESSAGE_BYTES);
    int width = count == (size_t)-1 ? -1 : wcswidth(wide, count);
    return width < 0 ? (int)strlen(text) : width;
}

static void widen(int widths[XPD_TABLE_COLUMNS], const xpd_row_t *row)
{
    for (int column = 0; column < row->count; column++) {
        int width = width_of(row->cells[column]);
        if (width > widths[column])
            widths[column] = width;
    }
}

static void print_row(FILE *to, const int widths[XPD_TABLE_COLUMNS], const xpd_row_t *row)
{
    for (int column = 0; column < row->count; column++) {
        const char *cell = row->cells[column];
        fprintf(to, "%s%*s", cell,
                column + 1 < row->count ? widths[column] - width_of(cell) + 2 : 0, "");
    }
    fputc('\n', to);
}

void xpd_table_write(FILE *to, const xpd_table_t *table, const void *items, size_t count)
{
    setlocale(LC_CTYPE, "C.UTF-8"); /* Names are UTF-8 whatever the user's locale is. */
    int widths[XPD_TABLE_COLUMNS] = {0};
    xpd_row_t heading = {.count = 0}, row;
    while (heading.count < XPD_TABLE_COLUMNS && table->headings[heading.count])
        xpd_row_add(&heading, "%s", table->headings[heading.count]);
    widen(widths, &heading);
    for (size_t i = 0; i < count; i++) {
        row.count = 0;
        table->describe(items, i, &row);
        widen(widths, &row);
    }
    print_row(to, widths, &heading);
    for (size_t i = 0; i < count; i++) {
        row.count = 0;
        table->describe(items, i, &row);
        print_row(to, widths, &row);
        if (table->print_notes)
            table->print_notes(items, i);
    }
}

void xpd_table_print(const xpd_table_t *table, const void *items, size_t count)
{
    xpd_table_write(stdout, table, items, count);
}
