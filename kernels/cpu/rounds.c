#include "kernels/cpu/rounds.h"

#include "base/wait.h"

static uint32_t first_token(const xpd_view_t *view, const xpd_job_t *job, uint64_t round,
                            uint32_t most)
{
    return (uint32_t)xpd_smaller(round * xpd_round_tokens(&view->shape, job), most);
}

xpd_run_t xpd_round_sent(const xpd_view_t *view, const xpd_job_t *job)
{
    return (xpd_run_t){first_token(view, job, job->round, job->tokens),
                       first_token(view, job, job->round + 1ULL, job->tokens)};
}

/* They ascend by source, then token. */
static uint32_t received_before(const xpd_view_t *view, const xpd_job_t *job, uint32_t source,
                                uint64_t round)
{
    uint32_t token = first_token(view, job, round, view->shape.max_tokens);
    uint32_t low = 0,
             high = xpd_min(XPD_ONCE(xpd_handle_head(job)->received), xpd_max_received(view));
    while (low < high) {
        uint32_t middle = low + (high - low) / 2, from = xpd_received(view, job, middle)->source;
        if (from < source || (from == source && xpd_whence(view, job, middle)->token < token))
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

xpd_run_t xpd_round_received(const xpd_view_t *view, const xpd_job_t *job, uint32_t source)
{
    return (xpd_run_t){received_before(view, job, source, job->round),
                       received_before(view, job, source, job->round + 1ULL)};
}
