/*
 * Within a node, a server's proxy copies a request's rows from its client's outbox, and the answer
 * to its mirror. Only the daemon maps both, and a loan lasts for one batch of its own copies. So
 * neither member can hold the other up.
 */
#include "server/pools/broker.h"

static void borrow(xpd_work_t *work, xpd_rows_at_t rows)
{
    work->loan = (xpd_loan_t){rows, work->lender->loans};
    ++*work->loan.count;
}

void xpd_work_borrow_rows(xpd_work_t *work)
{
    if (work->lender)
        borrow(work, work->lender->rows);
}

void xpd_work_borrow_mirror(xpd_work_t *work)
{
    xpd_request_t *request = work->lender;
    if (!request || request->landing || !request->mirror.at ||
        work->taken.end - work->taken.first != work->envelope.tokens)
        return;
    request->landing = true;
    borrow(work, request->mirror);
}

void xpd_work_return(xpd_work_t *work)
{
    if (work->loan.count && --*work->loan.count == 0)
        pthread_cond_broadcast(&xpd_broker.returned);
    work->loan = (xpd_loan_t){0};
}

void xpd_work_disown(xpd_work_t *work)
{
    if (work->lender)
        LIST_REMOVE(work, borrowers);
    work->lender = NULL;
}
