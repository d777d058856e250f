/* Times small pairs as lines and in chunks, to find the --line-bytes that suits this machine. */
#include "client/ctl/bench/measure.h"
#include "client/ctl/bench/site.h"
#include "client/ctl/commands.h"
#include "client/ctl/doctor/doctor.h"
#include "proto/lines.h"

#include <stdlib.h>

#define SIZES 7 /* Powers of two, up to XPD_MAX_LINED_TOKENS. */
#define TOLERATED 1.1

static xpd_status_t time_pairs(const char *line_bytes, int32_t ranks, xpd_result_t results[SIZES])
{
    for (int i = 0; i < SIZES; i++) {
        xpd_cell_t cell = xpd_cell_default();
        cell.device = XPD_DEVICE_CUDA;
        cell.ranks = ranks;
        cell.tokens = XPD_MAX_LINED_TOKENS >> (SIZES - 1 - i);
        cell.replays = 5;
        XPD_TRY(xpd_cell_complete(&cell));
        results[i] = (xpd_result_t){.cell = cell, .threads = true};
    }
    xpd_site_t site;
    setenv("EXPERTD_LINE_BYTES", line_bytes, 1);
    xpd_status_t status = xpd_site_open(&site, 1, NULL, 0, false);
    if (status == XPD_OK)
        status = xpd_measure(&site.nodes, 0, results, SIZES);
    xpd_site_close(&site, "doctor", XPD_OK);
    unsetenv("EXPERTD_LINE_BYTES");
    return status;
}

static int64_t bytes_of(const xpd_cell_t *cell)
{
    return (int64_t)cell->tokens * cell->hidden * xpd_min(cell->top_k, cell->ranks);
}

void xpd_doctor_time_lines(xpd_checks_t *checks, const xpd_facts_t *facts)
{
    xpd_result_t lines[SIZES], chunks[SIZES];
    int32_t ranks = facts->own.count > 2 ? facts->own.count : 2;
    if (!facts->own.count || !facts->status->cuda_kernels) {
        xpd_judge(checks, "crossover", "", XPD_SKIP, NULL,
                  "there is no GPU that both the daemon and this process can use");
        return;
    }
    if (time_pairs("1GiB", ranks, lines) != XPD_OK || time_pairs("0", ranks, chunks) != XPD_OK) {
        xpd_judge(checks, "crossover", "", XPD_WARN,
                  "Run this where the daemon runs, while its GPUs are idle.", "not measured: %s",
                  xpd_last_error());
        return;
    }
    char times[SIZES * 64], remedy[64];
    int64_t best = 0;
    double worst = 1;
    for (int i = 0, length = 0; i < SIZES; i++) {
        double lined = lines[i].us[XPD_STEP_PAIR], chunked = chunks[i].us[XPD_STEP_PAIR];
        int64_t bytes = bytes_of(&lines[i].cell);
        double loss = bytes < facts->daemon->line_bytes ? lined / chunked : chunked / lined;
        worst = loss > worst ? loss : worst;
        best = lined < chunked ? bytes * 3 / 2 : best;
        length += snprintf(times + length, sizeof times - length, "%s%s %.1f / %.1f", i ? ", " : "",
                           XPD_SIZE(bytes), lined, chunked);
    }
    snprintf(remedy, sizeof remedy, "Run the daemon with --line-bytes %dKiB.", (int)(best >> 10));
    xpd_judge(checks, "crossover", "", worst > TOLERATED ? XPD_WARN : XPD_PASS,
              worst > TOLERATED ? remedy : NULL,
              "--line-bytes is %s, which costs up to %.0f%%. A pair on %d ranks, in us as lines / "
              "in chunks: %s",
              XPD_SIZE(facts->daemon->line_bytes), 100 * (worst - 1), ranks, times);
}
