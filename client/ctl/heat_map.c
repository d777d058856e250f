#include "client/ctl/heat_map.h"

#include "client/ctl/commands.h"
#include "client/ctl/table.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MOST_BINS 64
#define LABEL_WIDTH 11 /* Fits "  1008-1023". */
#define MOST_NAMED 3

typedef struct {
    double peer_ns, network_ns;
} wait_t;

typedef struct {
    uint32_t ranks, row_ranks, column_ranks;
    wait_t cells[MOST_BINS][MOST_BINS];
    bool known[MOST_BINS];
    wait_t awaited[XPD_MAX_RANKS]; /* The longest in each rank's own column. */
    double longest_ns;
} grid_t;

bool xpd_output_is_terminal(void)
{
    const char *kind = getenv("TERM");
    return isatty(STDOUT_FILENO) && !(kind && strcmp(kind, "dumb") == 0);
}

bool xpd_output_takes_colour(void)
{
    const char *refusal = getenv("NO_COLOR");
    return xpd_output_is_terminal() && !(refusal && *refusal);
}

static double length_of(wait_t wait)
{
    return wait.peer_ns + wait.network_ns;
}

static void keep_longer(wait_t *kept, wait_t wait)
{
    if (length_of(wait) > length_of(*kept))
        *kept = wait;
}

static void add_waits(wait_t *row, const Expertd__V1__RankReport *rank, double sign)
{
    for (size_t i = 0; rank && i < rank->n_waits; i++) {
        const Expertd__V1__Wait *wait = rank->waits[i];
        if (wait->rank < XPD_MAX_RANKS) {
            row[wait->rank].peer_ns += sign * (double)wait->peer_ns;
            row[wait->rank].network_ns += sign * (double)wait->network_ns;
        }
    }
}

static void fill(grid_t *grid, const xpd_heat_map_t *map)
{
    for (uint32_t rank = 0; rank < grid->ranks; rank++) {
        if (!map->now->members[rank] || (map->before && !map->before->members[rank]))
            continue;
        wait_t row[XPD_MAX_RANKS] = {0};
        add_waits(row, map->now->members[rank], 1);
        add_waits(row, map->before ? map->before->members[rank] : NULL, -1);
        grid->known[rank / grid->row_ranks] = true;
        for (uint32_t other = 0; other < grid->ranks; other++) {
            keep_longer(&grid->cells[rank / grid->row_ranks][other / grid->column_ranks],
                        row[other]);
            keep_longer(&grid->awaited[other], row[other]);
            grid->longest_ns = fmax(grid->longest_ns, length_of(row[other]));
        }
    }
}

/* A power of two, so that a bin seldom straddles nodes. */
static uint32_t ranks_per_bin(uint32_t ranks, int room)
{
    uint32_t bins = room < 1 ? 1 : room > MOST_BINS ? MOST_BINS : (uint32_t)room, each = 1;
    while (each * bins < ranks)
        each *= 2;
    return each;
}

static void write_cell(FILE *to, wait_t wait, double full_ns, int width, bool colour)
{
    /* From xterm's 256 colours, darkest first: reds for a peer, and blues for the network. */
    static const int shades[2][6] = {{236, 52, 88, 160, 202, 220}, {236, 17, 19, 27, 39, 87}};
    static const int lowest_percent[] = {0, 3, 10, 25, 50, 75};
    int percent = (int)fmin(round(100 * length_of(wait) / full_ns), 99), level = 5;
    bool network = wait.network_ns > wait.peer_ns;
    while (percent < lowest_percent[level])
        level--;
    if (colour)
        fprintf(to, "\033[38;5;%d;48;5;%dm", level > 3 ? 16 : 252, shades[network][level]);
    if (percent)
        fprintf(to, "%*d%c", width - 1, percent, network ? 'n' : ' ');
    else
        fprintf(to, "%*s ", width - 1, ".");
    if (colour)
        fputs("\033[m", to);
}

static void write_rows(FILE *to, const xpd_heat_map_t *map, const grid_t *grid, double full_ns,
                       int width)
{
    fprintf(to, "%*s", LABEL_WIDTH + 1, "");
    for (uint32_t rank = 0; rank < grid->ranks; rank += grid->column_ranks)
        fprintf(to, "%*u ", width - 1, rank);
    fputc('\n', to);
    for (uint32_t first = 0, row = 0; first < grid->ranks; first += grid->row_ranks, row++) {
        uint32_t end =
            first + grid->row_ranks < grid->ranks ? first + grid->row_ranks : grid->ranks;
        char label[32];
        if (end > first + 1)
            snprintf(label, sizeof label, "%u-%u", first, end - 1);
        else
            snprintf(label, sizeof label, "rank %u", first);
        const char *absence = map->now->masked[first] ? "  masked" : "  no reply";
        fprintf(to, "%*s %s", LABEL_WIDTH, label, grid->known[row] ? "" : absence);
        for (uint32_t column = 0; grid->known[row] && column * grid->column_ranks < grid->ranks;
             column++)
            write_cell(to, grid->cells[row][column], full_ns, width, map->colour);
        fputc('\n', to);
    }
}

/* Bins hide which rank it is. */
static void write_most_awaited(FILE *to, grid_t *grid, const xpd_whole_group_t *group)
{
    char text[2 * XPD_MESSAGE_BYTES] = "";
    for (int named = 0; named < MOST_NAMED; named++) {
        uint32_t most = 0;
        for (uint32_t rank = 1; rank < grid->ranks; rank++)
            if (length_of(grid->awaited[rank]) > length_of(grid->awaited[most]))
                most = rank;
        wait_t wait = grid->awaited[most];
        if (length_of(wait) < grid->longest_ns / 4)
            break;
        size_t length = strlen(text);
        snprintf(text + length, sizeof text - length, "%srank %u on %s, %s%s", named ? "; " : "",
                 most, group->node_names[most], XPD_TIME(length_of(wait)),
                 wait.network_ns > wait.peer_ns ? " (network)" : "");
        grid->awaited[most] = (wait_t){0};
    }
    xpd_write_line(to, "Awaited longest: %s", text);
}

void xpd_heat_map_write(FILE *to, const xpd_heat_map_t *map)
{
    uint32_t ranks = map->now->first->ranks;
    int cell_width = ranks > 1000 ? 5 : 4;
    grid_t grid = {.ranks = ranks,
                   .row_ranks = ranks_per_bin(ranks, map->most_rows),
                   .column_ranks =
                       ranks_per_bin(ranks, (map->width - LABEL_WIDTH - 1) / cell_width)};
    fill(&grid, map);
    if (grid.longest_ns == 0) {
        fputs("No operation waited for another rank.\n", to);
        return;
    }
    double full_ns = map->full_ns > 0 ? map->full_ns : grid.longest_ns;
    fprintf(to, "Row waited for column, in %% of %s (n: mostly for the network)",
            XPD_TIME(full_ns));
    if (grid.row_ranks * grid.column_ranks > 1)
        fprintf(to, "; most of %ux%u", grid.row_ranks, grid.column_ranks);
    fputc('\n', to);
    write_rows(to, map, &grid, full_ns, cell_width);
    write_most_awaited(to, &grid, map->now);
}
