/* Refusals, failures and lifetimes, through the public API and a real daemon. */
#include "tests/c/check.h"
#include "tests/c/daemon.h"

#include <math.h>
#include <pthread.h>
#include <signal.h>

#define TOKENS 2

/* Each rank has one expert, and sends both its tokens to the next rank's. */
static const xpd_config_t pair = {
    .ranks = 2, .experts = 2, .top_k = 1, .hidden = 1, .max_tokens = TOKENS, .dtype = XPD_FP32};
static pthread_barrier_t both;

typedef struct {
    float rows[TOKENS], received[TOKENS], sums[TOKENS];
    int32_t ids[TOKENS];
    xpd_dispatch_in_t in;
    xpd_dispatch_out_t out;
    xpd_handle_t handle;
    xpd_operation_t operation;
} call_t;

static call_t *prepare(call_t *call, const xpd_config_t *config, float value)
{
    int32_t next = (config->rank + 1) % config->ranks;
    *call = (call_t){
        .rows = {value, value + 1},
        .ids = {next, next},
        .in = {.size = sizeof call->in, .tokens = TOKENS, .rows = call->rows, .ids = call->ids},
        .out = {.size = sizeof call->out, .capacity = TOKENS, .rows = call->received},
    };
    return call;
}

static xpd_status_t dispatch(xpd_group_t *group, call_t *call)
{
    return xpd_dispatch(group, &call->in, &call->out, NULL, &call->handle);
}

static xpd_status_t publish(xpd_group_t *group, call_t *call)
{
    return xpd_dispatch_publish(group, &call->in, NULL, &call->handle, &call->operation);
}

static xpd_status_t collect(xpd_group_t *group, call_t *call)
{
    return xpd_dispatch_collect(group, call->operation, &call->out, NULL);
}

static xpd_status_t combine(xpd_group_t *group, call_t *call)
{
    const xpd_combine_in_t in = {.size = sizeof in, .handle = call->handle, .rows = call->received};
    const xpd_combine_out_t out = {.size = sizeof out, .rows = call->sums};
    return xpd_combine(group, &in, &out, NULL);
}

static void round_trip(xpd_group_t *group, const xpd_config_t *config)
{
    call_t call;
    assert_ok(dispatch(group, prepare(&call, config, 10.0F + (float)config->rank)));
    assert_ok(combine(group, &call));
    assert_memory_equal(call.sums, call.rows, sizeof call.rows);
}

static void assert_sticky(xpd_group_t *group, const xpd_config_t *config, xpd_status_t status)
{
    call_t call;
    xpd_group_info_t info = {.size = sizeof info};
    assert_fails(xpd_check(group), status, "");
    assert_fails(dispatch(group, prepare(&call, config, 1)), status, "");
    assert_int_equal(call.handle, 0);
    assert_ok(xpd_group_info(group, &info));
    assert_int_equal(*info.failure, status);
}

static void assert_refused(xpd_group_t *group, xpd_status_t status, const char *cause)
{
    assert_fails(status, XPD_ERR_INVALID, cause);
    assert_fails(xpd_barrier(group, NULL), XPD_ERR_INVALID, "xpd_retry");
    assert_ok(xpd_retry(group));
}

static void refused_calls_send_nothing(xpd_group_t *group, const xpd_config_t *config)
{
    call_t call;
    if (config->rank == 0) {
        prepare(&call, config, 1)->in.tokens = TOKENS + 1;
        assert_refused(group, dispatch(group, &call), "3 tokens");
        prepare(&call, config, 1)->ids[1] = 77;
        assert_refused(group, dispatch(group, &call), "77");
        prepare(&call, config, 1)->out.rows = NULL;
        assert_refused(group, dispatch(group, &call), "NULL");
        prepare(&call, config, 1)->in.size = 0;
        assert_refused(group, dispatch(group, &call), "size");
        prepare(&call, config, 1)->handle = 12345;
        assert_refused(group, combine(group, &call), "handle");
        call.operation = 12345;
        assert_fails(collect(group, &call), XPD_ERR_INVALID, "operation");
    }
    round_trip(group, config);
}

static void a_released_handle_is_refused(xpd_group_t *group, const xpd_config_t *config)
{
    call_t old, new;
    assert_ok(dispatch(group, prepare(&old, config, 1)));
    assert_ok(xpd_handle_release(group, old.handle));
    assert_ok(dispatch(group, prepare(&new, config, 5)));
    assert_refused(group, combine(group, &old), "handle");
    assert_fails(xpd_handle_release(group, old.handle), XPD_ERR_INVALID, "handle");
    assert_ok(combine(group, &new));
}

static void collects_come_in_any_order(xpd_group_t *group, const xpd_config_t *config)
{
    call_t calls[3];
    assert_ok(publish(group, prepare(&calls[0], config, 10)));
    assert_ok(publish(group, prepare(&calls[1], config, 20)));
    assert_fails(publish(group, prepare(&calls[2], config, 30)), XPD_ERR_BUSY, "");
    assert_ok(collect(group, &calls[config->rank]));
    assert_ok(collect(group, &calls[!config->rank]));
    assert_fails(collect(group, &calls[0]), XPD_ERR_INVALID, "operation");
    assert_ok(dispatch(group, &calls[2]));
    for (size_t i = 0; i < COUNT(calls); i++)
        assert_memory_equal(calls[i].received, calls[i].rows, sizeof calls[i].rows);
}

static void rows_past_the_capacity_come_back_as_nan(xpd_group_t *group, const xpd_config_t *config)
{
    call_t call;
    prepare(&call, config, 7)->out.capacity = 1;
    call.received[1] = call.sums[1] = -1;
    assert_fails(dispatch(group, &call), XPD_ERR_CAPACITY, "2 rows, but the capacity is 1");
    assert_true(call.received[0] == 7 && call.received[1] == -1);
    assert_fails(combine(group, &call), XPD_ERR_CAPACITY, "dropped rows");
    assert_true(call.sums[0] == 7 && isnan(call.sums[1]));
    round_trip(group, config);
}

static void a_counted_collect_drops_nothing(xpd_group_t *group, const xpd_config_t *config)
{
    call_t call;
    int32_t count;
    assert_ok(publish(group, prepare(&call, config, 7)));
    assert_ok(xpd_dispatch_counts(group, call.operation, NULL, &count, NULL));
    assert_int_equal(count, TOKENS);
    call.out.capacity = 1;
    assert_fails(collect(group, &call), XPD_ERR_INVALID, "2 rows, but the capacity is 1");
    call.out.capacity = count;
    assert_ok(collect(group, &call));
    assert_memory_equal(call.received, call.rows, sizeof call.rows);
}

static void ranks_that_disagree_both_fail(xpd_group_t *group, const xpd_config_t *config)
{
    call_t call;
    assert_ok(dispatch(group, prepare(&call, config, 1)));
    /* Both publish first, so that neither can hear of the other's failure instead. */
    const xpd_combine_in_t in = {.size = sizeof in, .handle = call.handle, .rows = call.received};
    const xpd_combine_out_t out = {.size = sizeof out, .rows = call.sums};
    assert_ok(config->rank ? xpd_combine_publish(group, &in, NULL, &call.operation)
                           : publish(group, &call));
    pthread_barrier_wait(&both);
    assert_fails(config->rank ? xpd_combine_collect(group, call.operation, &out, NULL)
                              : collect(group, &call),
                 XPD_ERR_MISMATCH, "combine");
    assert_sticky(group, config, XPD_ERR_MISMATCH);
}

static void a_rank_that_leaves_is_named(xpd_group_t *group, const xpd_config_t *config)
{
    call_t call;
    round_trip(group, config);
    if (config->rank == 1)
        return;
    assert_fails(dispatch(group, prepare(&call, config, 1)), XPD_ERR_RANK_LOST, "rank 1");
    assert_sticky(group, config, XPD_ERR_RANK_LOST);
}

/* Rank 1 ends the daemon while rank 0 has an operation in flight. */
static void lose_the_daemon(xpd_group_t *group, const xpd_config_t *config, int signal)
{
    call_t call;
    if (config->rank == 1) {
        pthread_barrier_wait(&both);
        end_daemon(signal);
        return;
    }
    assert_ok(publish(group, prepare(&call, config, 1)));
    pthread_barrier_wait(&both);
    assert_fails(collect(group, &call), XPD_ERR_DAEMON_LOST, "");
    assert_sticky(group, config, XPD_ERR_DAEMON_LOST);
}

static void a_stopped_daemon_ends_waits(xpd_group_t *group, const xpd_config_t *config)
{
    lose_the_daemon(group, config, SIGTERM);
}

static void a_killed_daemon_ends_waits(xpd_group_t *group, const xpd_config_t *config)
{
    lose_the_daemon(group, config, SIGKILL);
}

/* Rank 1 stays, but does nothing. */
static void wait_in_vain(xpd_group_t *group, const xpd_config_t *config)
{
    call_t call;
    xpd_status_t status = config->timeout_ms ? XPD_ERR_TIMEOUT : XPD_ERR_INTERRUPTED;
    pthread_barrier_wait(&both);
    if (config->rank == 0) {
        if (config->context)
            *(_Atomic int *)config->context = 1;
        assert_fails(dispatch(group, prepare(&call, config, 1)), status,
                     config->timeout_ms ? "rank 1" : "");
        assert_sticky(group, config, status);
    }
    pthread_barrier_wait(&both);
}

static void a_timeout_names_the_late_rank(UNUSED void **state)
{
    xpd_config_t config = pair;
    config.timeout_ms = 100;
    run_ranks(config, wait_in_vain);
}

static int is_set(void *flag)
{
    return *(_Atomic int *)flag;
}

static void a_callback_interrupts_a_wait(UNUSED void **state)
{
    _Atomic int flag = 0;
    xpd_config_t config = pair;
    config.interrupted = is_set;
    config.context = &flag;
    run_ranks(config, wait_in_vain);
}

static void failed_joins_leave_the_daemon_serving(UNUSED void **state)
{
    xpd_group_t *group;
    xpd_config_t config = pair;
    config.hidden = XPD_MAX_HIDDEN + 1;
    assert_fails(join_daemon(config, &group), XPD_ERR_INVALID, "32769");
    config = pair;
    config.rank = 2;
    assert_fails(join_daemon(config, &group), XPD_ERR_INVALID, "rank");
    config.rank = 0;
    config.join_timeout_ms = 50;
    assert_fails(join_daemon(config, &group), XPD_ERR_TIMEOUT, "rank 1");
    run_ranks(pair, round_trip);

    end_daemon(SIGTERM);
    assert_fails(join_daemon(pair, &group), XPD_ERR_NO_DAEMON, "expertd.sock");
}

static void memory_outlives_its_group_and_daemon(UNUSED void **state)
{
    static const char zeros[5000];
    xpd_config_t config = pair;
    config.ranks = 1;
    xpd_group_t *group;
    void *memory;
    assert_ok(join_daemon(config, &group));
    assert_fails(xpd_alloc(group, SIZE_MAX, &memory), XPD_ERR_NO_MEMORY, "for a buffer");
    assert_ok(xpd_alloc(group, sizeof zeros, &memory));
    xpd_leave(group);
    end_daemon(SIGTERM);
    assert_memory_equal(memory, zeros, sizeof zeros);
    assert_ok(xpd_free(memory));
    assert_fails(xpd_free(memory), XPD_ERR_INVALID, "");
    assert_ok(xpd_free(NULL));
    xpd_leave(NULL);
}

typedef struct {
    void (*body)(xpd_group_t *group, const xpd_config_t *config);
} pair_test_t;

static void run_pair(void **test)
{
    run_ranks(pair, ((const pair_test_t *)*test)->body);
}

#define ON_A_PAIR(body)                                                                            \
    {                                                                                              \
#body, run_pair, start_daemon, stop_daemon, &(pair_test_t)                                 \
        {                                                                                          \
            body                                                                                   \
        }                                                                                          \
    }

int main(void)
{
    const struct CMUnitTest tests[] = {
        ON_A_PAIR(refused_calls_send_nothing),
        ON_A_PAIR(a_released_handle_is_refused),
        ON_A_PAIR(collects_come_in_any_order),
        ON_A_PAIR(rows_past_the_capacity_come_back_as_nan),
        ON_A_PAIR(a_counted_collect_drops_nothing),
        ON_A_PAIR(ranks_that_disagree_both_fail),
        ON_A_PAIR(a_rank_that_leaves_is_named),
        ON_A_PAIR(a_stopped_daemon_ends_waits),
        ON_A_PAIR(a_killed_daemon_ends_waits),
        WITH_DAEMON(a_timeout_names_the_late_rank),
        WITH_DAEMON(a_callback_interrupts_a_wait),
        WITH_DAEMON(failed_joins_leave_the_daemon_serving),
        WITH_DAEMON(memory_outlives_its_group_and_daemon),
    };
    pthread_barrier_init(&both, NULL, 2);
    return cmocka_run_group_tests(tests, NULL, NULL) != 0;
}
