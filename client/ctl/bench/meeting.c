#include "client/ctl/bench/meeting.h"

#include "base/text.h"
#include "base/wait.h"
#include "client/ctl/bench/site.h"

#include <stdarg.h>
#include <string.h>
#include <sys/stat.h>

#define TIMEOUT_MS 60000
#define FAILED_WAIT_NS (5 * XPD_SECOND)

typedef struct {
    xpd_terms_t terms;
    char run[XPD_RUN_NAME_BYTES];
    uint64_t daemon[4]; /* Tells one daemon's socket from any other. */
} card_t;

typedef struct {
    int32_t status;
    char message[XPD_MESSAGE_BYTES];
    xpd_setup_t setups[XPD_LIST_MAX];
} outcome_t;

__attribute__((format(printf, 2, 3))) static void append(xpd_terms_t *terms, const char *format,
                                                         ...)
{
    size_t length = strlen(terms->text);
    va_list values;
    va_start(values, format);
    vsnprintf(terms->text + length, sizeof terms->text - length, format, values);
    va_end(values);
}

static void append_list(xpd_terms_t *terms, const char *name, const xpd_list_t *list)
{
    append(terms, "--%s", name);
    for (int i = 0; i < list->count; i++)
        append(terms, "%c%d", i ? ',' : ' ', list->values[i]);
}

void xpd_terms_add(xpd_terms_t *terms, const xpd_option_t *option)
{
    const int32_t *number = option->value;
    if (option->kind == XPD_OPTION_SWITCH)
        append(terms, "%s--%s", *(const bool *)option->value ? "" : "no ", option->name);
    else if (option->kind == XPD_OPTION_CHOICE)
        append(terms, "--%s %s", option->name, option->choices[*number]);
    else if (option->kind == XPD_OPTION_LIST)
        append_list(terms, option->name, option->value);
    else if (option->kind == XPD_OPTION_BYTES)
        append(terms, "--%s %lld", option->name, (long long)*(const int64_t *)option->value);
    else if (*number < option->low)
        append(terms, "no --%s", option->name);
    else
        append(terms, "--%s %d", option->name, *number);
    append(terms, "\n");
}

static int interrupted(void *context)
{
    const xpd_meeting_t *meeting = context;
    return xpd_stop_signal() || (meeting->deadline_ns && xpd_now_ns() > meeting->deadline_ns);
}

static xpd_status_t join(xpd_meeting_t *meeting, const char *name, const xpd_nodes_t *nodes)
{
    const xpd_config_t config = {.size = sizeof config,
                                 .name = name,
                                 .job = XPD_OWN_JOB,
                                 .socket = nodes->sockets[nodes->first],
                                 .rank = nodes->first,
                                 .ranks = nodes->count,
                                 .experts = 1,
                                 .top_k = 1,
                                 .hidden = 1,
                                 .max_tokens = 1,
                                 .exchange_bytes = sizeof(card_t) + sizeof(outcome_t),
                                 .join_timeout_ms = nodes->join_timeout_ms,
                                 .timeout_ms = TIMEOUT_MS,
                                 .interrupted = interrupted,
                                 .context = meeting};
    xpd_status_t status = xpd_join(&config, &meeting->group);
    switch (status) {
    case XPD_ERR_MISMATCH:
        return xpd_fail(status, "the instances differ in --nodes or in version: %s",
                        xpd_last_error());
    case XPD_ERR_BUSY:
        return xpd_fail(status, "another instance has --node-rank %d and --group %s: %s",
                        nodes->first, name, xpd_last_error());
    case XPD_ERR_TIMEOUT:
        return xpd_fail(status,
                        "not every node's instance came; each needs its own --node-rank, the same "
                        "--group, and a daemon that has the others as peers: %s",
                        xpd_last_error());
    default:
        return status;
    }
}

/* Gives every instance each one's `own`, in `all`. */
static xpd_status_t gather(const xpd_meeting_t *meeting, void *own, void *all, size_t bytes)
{
    xpd_transfer_t sends[XPD_MAX_NODES], receives[XPD_MAX_NODES];
    for (int node = 0; node < meeting->nodes; node++) {
        sends[node] = (xpd_transfer_t){.data = own, .bytes = bytes, .peer = node};
        receives[node] =
            (xpd_transfer_t){.data = (char *)all + node * bytes, .bytes = bytes, .peer = node};
    }
    const xpd_exchange_t call = {sizeof call, sends, receives, meeting->nodes,
                                 .receive_count = meeting->nodes};
    return xpd_exchange(meeting->group, &call, NULL);
}

/* Text from another node may hold anything. */
static char *tame(char *text, size_t bytes)
{
    text[bytes - 1] = '\0';
    xpd_make_printable(text);
    return text;
}

static xpd_status_t compare_terms(xpd_terms_t first, xpd_terms_t other, int node)
{
    first.text[XPD_TERMS_BYTES - 1] = other.text[XPD_TERMS_BYTES - 1] = '\0';
    for (char *rest[] = {first.text, other.text}; rest[0] && rest[1];) {
        char *lines[] = {strsep(&rest[0], "\n"), strsep(&rest[1], "\n")};
        if (strcmp(lines[0], lines[1]) == 0)
            continue;
        xpd_make_printable(lines[0]);
        xpd_make_printable(lines[1]);
        return xpd_fail(XPD_ERR_MISMATCH,
                        "the instances disagree: node 0 has %s, but node %d has %s", lines[0], node,
                        lines[1]);
    }
    return XPD_OK;
}

static xpd_status_t compare_cards(const card_t *cards, int count)
{
    for (int node = 1; node < count; node++) {
        XPD_TRY(compare_terms(cards[0].terms, cards[node].terms, node));
        for (int other = 0; other < node; other++)
            if (memcmp(cards[other].daemon, cards[node].daemon, sizeof cards->daemon) == 0)
                return xpd_fail(XPD_ERR_MISMATCH,
                                "the instances with --node-rank %d and %d use the same daemon, so "
                                "nothing between them would cross the network",
                                other, node);
    }
    return XPD_OK;
}

xpd_status_t xpd_meeting_open(xpd_meeting_t *meeting, const char *name, const xpd_terms_t *terms,
                              xpd_nodes_t *nodes)
{
    static card_t cards[XPD_MAX_NODES];
    *meeting = (xpd_meeting_t){.nodes = nodes->count};
    if (!xpd_nodes_apart(nodes))
        return XPD_OK;
    XPD_TRY(join(meeting, name, nodes));
    struct stat file;
    if (stat(nodes->sockets[nodes->first], &file) != 0)
        return xpd_fail(XPD_ERR_SYSTEM, "cannot find %s: %m", nodes->sockets[nodes->first]);
    card_t own = {.daemon = {file.st_dev, file.st_ino, (uint64_t)file.st_ctim.tv_sec,
                             (uint64_t)file.st_ctim.tv_nsec}};
    append(&own.terms, "expertctl " XPD_VERSION "\n%s", terms->text);
    memcpy(own.run, nodes->name, sizeof own.run);
    XPD_TRY(gather(meeting, &own, cards, sizeof own));
    memcpy(nodes->name, tame(cards[0].run, sizeof own.run), sizeof nodes->name);
    return compare_cards(cards, nodes->count);
}

/* A lost rank is most often the result of another node's failure, so that one comes first. */
static xpd_status_t find_cause(outcome_t *outcomes, int count)
{
    outcome_t *cause = outcomes;
    for (outcome_t *outcome = outcomes; outcome < outcomes + count; outcome++)
        if (outcome->status != XPD_OK &&
            (cause->status == XPD_OK ||
             (cause->status == XPD_ERR_RANK_LOST && outcome->status != XPD_ERR_RANK_LOST)))
            cause = outcome;
    if (cause->status == XPD_OK)
        return XPD_OK;
    return xpd_fail(cause->status, "on node %d: %s", (int)(cause - outcomes),
                    tame(cause->message, sizeof cause->message));
}

xpd_status_t xpd_meeting_share(xpd_meeting_t *meeting, xpd_status_t status, xpd_result_t *results,
                               int count)
{
    static outcome_t outcomes[XPD_MAX_NODES];
    if (!meeting->group || xpd_stop_signal())
        return status;
    outcome_t own = {.status = (int32_t)status};
    for (int i = 0; i < count; i++)
        own.setups[i] = results[i].setup;
    if (status != XPD_OK) {
        snprintf(own.message, sizeof own.message, "%s", xpd_last_error());
        /* The others may be waiting for this node's ranks to join. */
        meeting->deadline_ns = xpd_now_ns() + FAILED_WAIT_NS;
    }
    xpd_status_t gathered = gather(meeting, &own, outcomes, sizeof own);
    if (gathered != XPD_OK)
        return status == XPD_OK ? gathered : xpd_fail(status, "%s", own.message);
    XPD_TRY(find_cause(outcomes, meeting->nodes));
    for (int i = 0; i < count; i++) {
        xpd_setup_t *setup = &outcomes[0].setups[i];
        XPD_TRY(xpd_check_range("node 0's executor", setup->executor, 0, XPD_EXECUTOR_INLINE));
        tame(setup->device_name, sizeof setup->device_name);
        results[i].setup = *setup;
    }
    return XPD_OK;
}

void xpd_meeting_close(xpd_meeting_t *meeting)
{
    xpd_leave(meeting->group);
}
