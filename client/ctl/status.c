/* expertctl status */
#include "base/text.h"
#include "client/ctl/commands.h"
#include "client/ctl/rpc_command.h"

#include <expertd.pb-c.h>
#include <inttypes.h>
#include <locale.h>
#include <stdlib.h>
#include <string.h>
#include <wchar.h>

enum { NAME, STATE, RANKS, EXPERTS, TOP_K, ROWS, RUNS_ON, WINDOW, EPOCH, WAITING, COLUMNS };

#define CELL_BYTES (XPD_MAX_NAME + XPD_RANKS_TEXT)

typedef struct {
    char cells[COLUMNS][CELL_BYTES];
} row_t;

static const row_t heading = {{"GROUP", "STATE", "RANKS", "EXPERTS", "TOP-K", "TOKENS", "EXECUTOR",
                               "WINDOW", "EPOCH", "WAITING FOR"}};

static void describe(const Expertd__V1__Group *group, row_t *row)
{
    snprintf(row->cells[NAME], CELL_BYTES, "%s", group->name);
    snprintf(row->cells[STATE], CELL_BYTES, "%s", group->state);
    snprintf(row->cells[RANKS], CELL_BYTES, "%zu/%u", group->n_members, group->ranks);
    snprintf(row->cells[EXPERTS], CELL_BYTES, "%u", group->experts);
    snprintf(row->cells[TOP_K], CELL_BYTES, "%u", group->top_k);
    snprintf(row->cells[ROWS], CELL_BYTES, "%ux%u %s", group->max_tokens, group->hidden,
             group->dtype);
    snprintf(row->cells[RUNS_ON], CELL_BYTES, "%s/%s", group->device, group->executor);
    if (*group->windows)
        snprintf(row->cells[WINDOW], CELL_BYTES, "%.1f MiB %s",
                 (double)group->window_bytes / (1 << 20), group->windows);
    else
        strcpy(row->cells[WINDOW], "-");
    snprintf(row->cells[EPOCH], CELL_BYTES, "%" PRIu64, group->epoch);
    if (group->n_waiting_for)
        xpd_ranks_text(group->waiting_for, group->n_waiting_for, row->cells[WAITING]);
    else
        strcpy(row->cells[WAITING], "-");
    for (int column = 0; column < COLUMNS; column++)
        xpd_make_printable(row->cells[column]);
}

/* The columns that the text takes on a terminal. */
static int width_of(const char *text)
{
    wchar_t wide[CELL_BYTES];
    size_t count = mbstowcs(wide, text, CELL_BYTES);
    int width = count == (size_t)-1 ? -1 : wcswidth(wide, count);
    return width < 0 ? (int)strlen(text) : width;
}

static void widen(int widths[COLUMNS], const row_t *row)
{
    for (int column = 0; column < COLUMNS; column++) {
        int width = width_of(row->cells[column]);
        if (width > widths[column])
            widths[column] = width;
    }
}

static void print_row(const int widths[COLUMNS], const row_t *row)
{
    for (int column = 0; column < COLUMNS - 1; column++) {
        const char *cell = row->cells[column];
        printf("%s%*s", cell, widths[column] - width_of(cell) + 2, "");
    }
    puts(row->cells[COLUMNS - 1]);
}

static void print_note(const char *label, const char *text)
{
    char line[XPD_MESSAGE_BYTES];
    snprintf(line, sizeof line, "%s", text);
    xpd_make_printable(line);
    if (*line)
        printf("  %s: %s\n", label, line);
}

static void print_groups(Expertd__V1__Group *const *groups, size_t count)
{
    setlocale(LC_CTYPE, "C.UTF-8"); /* Names are UTF-8 whatever the user's locale is. */
    int widths[COLUMNS] = {0};
    row_t row;
    widen(widths, &heading);
    for (size_t i = 0; i < count; i++) {
        describe(groups[i], &row);
        widen(widths, &row);
    }
    print_row(widths, &heading);
    for (size_t i = 0; i < count; i++) {
        describe(groups[i], &row);
        print_row(widths, &row);
        print_note("ended", groups[i]->cause);
        print_note("windows are in pinned host memory", groups[i]->windows_reason);
    }
}

static void print(const ProtobufCMessage *reply)
{
    const Expertd__V1__StatusResponse *status = (const Expertd__V1__StatusResponse *)reply;
    char line[2 * XPD_MESSAGE_BYTES];
    snprintf(line, sizeof line, "expertd %s on %s: socket %s, %s CPU kernels, %sCUDA kernels",
             status->version, status->node, status->socket, status->cpu_kernels,
             status->cuda_kernels ? "" : "no ");
    xpd_make_printable(line);
    printf("%s\n\n", line);
    if (status->n_groups)
        print_groups(status->groups, status->n_groups);
    else
        puts("No groups.");
}

int xpd_ctl_status(int argc, char **argv)
{
    const Expertd__V1__StatusRequest request = EXPERTD__V1__STATUS_REQUEST__INIT;
    const xpd_rpc_command_t command = {
        .about =
            "Lists a daemon's groups, and the ranks that each is waiting for: those that have\n"
            "not joined, or have not published the group's newest operation.",
        .rpc = {XPD_STATUS_PATH, &request.base, &expertd__v1__status_response__descriptor},
        .print = print,
    };
    return xpd_ctl_run_rpc(&command, argc, argv);
}
