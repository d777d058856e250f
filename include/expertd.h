/*
 * libexpertd: dispatch tokens to experts and combine the results, through the node's expertd.
 *
 * Errors
 *   A fallible call returns xpd_status_t, and xpd_last_error() then names the cause. A call that
 *   is refused (INVALID, BUSY, NO_MEMORY, UNSUPPORTED) has sent nothing and may be tried again,
 *   in a group of several ranks after xpd_retry() unless it was BUSY.
 *   A failure (MISMATCH, TIMEOUT, RANK_LOST, DAEMON_LOST, INTERRUPTED, DEVICE) is sticky: every
 *   later operation returns it, and all that is left is xpd_leave(). A GPU's calls have returned
 *   by then, so there a failed dispatch gives counts of 0, and any other output is NaN.
 *
 * The daemon
 *   If it is killed or replaced, a thread of the library hands the group to its successor, and
 *   calls that need it wait meanwhile, as does a join. DAEMON_LOST comes only after the daemon's
 *   grace period, or its restart period if it was told to stop. For that, the library holds up to
 *   10 descriptors for each group, and one for each xpd_alloc(). An inline group that masks and
 *   spans nodes adds one for each other rank of the node.
 *
 * Structs
 *   Zero a struct, set `size` to its sizeof, then set what you need. Zero always means the
 *   default. Fields are only ever appended. Structs are read during the call and not kept.
 *
 * Order and threads
 *   Every rank of a group publishes the same sequence of operations. Calls that publish
 *   (xpd_dispatch, xpd_combine, their _publish halves, xpd_barrier, xpd_all_reduce and
 *   xpd_exchange) must not overlap on one group. All other calls may come from any thread at any
 *   time, except that nothing may overlap xpd_leave(), xpd_readmit() or xpd_in_place_reserve().
 *   Collects may come in any order, but operation e is refused until e - depth is collected.
 *   A call's `tag` is any number that must be equal on every rank, such as the layer's. Ranks
 *   that are out of step then fail with MISMATCH. A forked child cannot use its parent's groups.
 *   On the CPU, threads of the library share large copies, and end after 5 s without one.
 *
 * Streams
 *   On the CPU `stream` is NULL, and a call returns when its work is done. On a GPU it is a
 *   CUstream or cudaStream_t of the GPU's primary context; a call only queues its work, and
 *   xpd_wait() or xpd_check() reports how that went. If publishes use several streams, order them
 *   with events, and order a combine after its dispatch's collect. The library itself orders a
 *   collect after its publish. Everything but xpd_dispatch_counts() and xpd_wait() can be
 *   captured in a CUDA graph, and replays mix freely with eager calls.
 *
 * Arrays
 *   Arrays are contiguous, aligned to their element and on the group's device. One with no
 *   elements may be NULL. They must stay valid, and inputs unchanged, until the work of the call
 *   that took them is done. Outputs must not overlap inputs, unless a call says that they may.
 *   Under the daemon executor, an array outside memory from xpd_alloc() costs a copy.
 */
#ifndef EXPERTD_H
#define EXPERTD_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define XPD_VERSION "0.2.0"

#define XPD_MAX_RANKS 1024
#define XPD_MAX_EXPERTS 4096
#define XPD_MAX_TOP_K 32
#define XPD_MAX_HIDDEN 32768
#define XPD_MAX_TOKENS 65536
#define XPD_MAX_CALL_TOKENS 262144 /* Under a memory budget. */
#define XPD_MAX_EXTRA_BYTES 16384
#define XPD_MAX_DEPTH 8
#define XPD_MAX_SHARDS 256
#define XPD_MAX_COUNTED_RANKS 8 /* For a dispatch's all_counts. */
#define XPD_MAX_ALIGNMENT 65536
#define XPD_MAX_NAME 127      /* Bytes in a group's name, or a job's. */
#define XPD_MAX_SECRET 255    /* Bytes. */
#define XPD_MAX_BUFFERS 4096  /* Live xpd_alloc() results per rank, and the library's own. */
#define XPD_MAX_HANDLES 65536 /* Live handles per rank. */
#define XPD_MAX_LABELS 64     /* Different labels of one rank's marks. */
#define XPD_MIN_EXCHANGE_BYTES 16
#define XPD_MAX_EXCHANGE_BYTES (1 << 30)
#define XPD_MAX_IN_PLACE_BYTES (65535ULL << 20)

/* Later releases may add values. */
typedef enum {
    XPD_OK = 0,
    XPD_ERR_INVALID = 1,     /* A bad argument, or one past a limit. */
    XPD_ERR_BUSY = 2,        /* Not now: a slot, a rank's number or a handle is in use. */
    XPD_ERR_NO_MEMORY = 3,   /* Out of memory, buffers or handles. */
    XPD_ERR_UNSUPPORTED = 4, /* This build, daemon or machine cannot do it. */
    XPD_ERR_NO_DAEMON = 5,   /* Nothing answers on the socket. */
    XPD_ERR_CAPACITY = 6,    /* A dispatch's output was too small; see xpd_dispatch_out_t. */
    XPD_ERR_MISMATCH = 7,    /* Ranks disagree on the group or on an operation. */
    XPD_ERR_TIMEOUT = 8,
    XPD_ERR_RANK_LOST = 9, /* A rank died, failed or left. */
    XPD_ERR_DAEMON_LOST = 10,
    XPD_ERR_INTERRUPTED = 11, /* The `interrupted` callback ended a wait. */
    XPD_ERR_DEVICE = 12,      /* CUDA reported an error. */
    XPD_ERR_SYSTEM = 13,      /* The operating system reported an error. */
    XPD_ERR_DENIED = 14,      /* The socket's tenant may not do that, or the secret is wrong. */
    XPD_ERR_UNANSWERED = 15   /* A request to a pool has crashed two servers; see xpd_run(). */
} xpd_status_t;

typedef enum { XPD_BF16 = 0, XPD_FP16 = 1, XPD_FP32 = 2 } xpd_dtype_t;
typedef enum { XPD_INT32 = 0, XPD_INT64 = 1 } xpd_id_type_t;
typedef enum { XPD_DEVICE_CPU = 0, XPD_DEVICE_CUDA = 1 } xpd_device_t;

typedef enum {
    XPD_EXECUTOR_AUTO = 0,   /* DAEMON on the CPU, and INLINE on a GPU. */
    XPD_EXECUTOR_DAEMON = 1, /* The daemon runs the kernels. */
    XPD_EXECUTOR_INLINE = 2  /* The library launches the daemon's kernels on your stream. */
} xpd_executor_t;

typedef enum {
    XPD_ON_FAILURE_FAIL = 0, /* A lost rank ends every operation that it has not published. */
    XPD_ON_FAILURE_MASK = 1  /* Those go on without it. See xpd_mask(). */
} xpd_on_failure_t;

/* Whose work the daemon does first when groups compete. The values are not in that order. */
typedef enum {
    XPD_PRIORITY_NORMAL = 0,
    XPD_PRIORITY_LOW = 1,
    XPD_PRIORITY_HIGH = 2
} xpd_priority_t;

/*
 * How dispatched rows travel and arrive; docs/formats.md has the arithmetic. FP8 is E4M3, and FP4
 * takes a byte for two channels. Scales come in 4-byte words. A block is 128 channels unless it
 * says otherwise, and the last may be shorter. Below, a = max(its largest magnitude, 1e-4).
 */
typedef enum {
    XPD_FORMAT_PLAIN = 0,        /* Rows of the group's dtype, bit for bit. */
    XPD_FORMAT_FP8 = 1,          /* Quantise: x * (448 / a), and a float a * (1 / 448) per block. */
    XPD_FORMAT_FP8_POW2 = 2,     /* The same, with the scale rounded up to a power of two. */
    XPD_FORMAT_FP8_UE8M0 = 3,    /* As POW2, storing each scale's exponent byte, four to a word. */
    XPD_FORMAT_PREQUANTISED = 4, /* FP8 rows and scale words of yours, bit for bit. */
    XPD_FORMAT_FP8_PER_TOKEN = 5, /* One float scale for each row. */
    XPD_FORMAT_NVFP4 = 6,         /* E2M1, with an E4M3 for each 16 channels, and a global_scale. */
    XPD_FORMAT_MXFP8 = 7,         /* E4M3, with an exponent byte for each 32 channels. */
    XPD_FORMAT_MXFP4 = 8          /* E2M1, likewise. */
} xpd_format_t;

/* Within an expert (or in all, for BY_TOKEN) rows ascend by source rank, token, then choice. */
typedef enum {
    XPD_LAYOUT_BY_EXPERT = 0,        /* [capacity, hidden]: one row per choice, packed by expert. */
    XPD_LAYOUT_BY_EXPERT_PADDED = 1, /* [local experts, capacity, hidden]. */
    XPD_LAYOUT_BY_TOKEN = 2          /* [capacity, hidden]: one row per token. */
} xpd_layout_t;

typedef enum {
    XPD_SCALES_ROW_MAJOR = 0,    /* [capacity, words], for each expert if the layout is padded. */
    XPD_SCALES_COLUMN_MAJOR = 1, /* [words, capacity], likewise. */
    /*
     * [capacity / 128 rounded up, words, 32, 4], likewise: word w of row r is at [r / 128, w, r %
     * 32, r / 32 % 4]. Block-scaled GEMMs take this. The words of other rows may be overwritten.
     */
    XPD_SCALES_SWIZZLED = 2
} xpd_scale_order_t;

/* One rank's membership of a group. */
typedef struct xpd_group xpd_group_t;
/* The routing of one dispatch. Never 0. */
typedef uint64_t xpd_handle_t;
/* An operation that is published and not yet collected. Never 0. */
typedef uint64_t xpd_operation_t;

/* The library's version, such as "0.2.0". */
const char *xpd_version(void);
/* The status as a word, such as "rank_lost". */
const char *xpd_status_name(xpd_status_t status);
/* The cause of this thread's last error. Valid until its next call into the library. */
const char *xpd_last_error(void);

/* Fields marked (all) must be equal on every rank. */
typedef struct {
    size_t size;
    const char *name;   /* UTF-8 without control characters. */
    const char *socket; /* Default: $EXPERTD_SOCKET, or /run/expertd/expertd.sock. */
    int32_t rank;
    int32_t ranks;      /* (all) */
    int32_t experts;    /* (all) */
    int32_t top_k;      /* (all) Choices per token. */
    int32_t hidden;     /* (all) Elements per row. */
    int32_t max_tokens; /* (all) The most tokens that one rank dispatches at once. */
    /* (all) [experts]: each expert's rank. Default: contiguous runs, the longer ones first. */
    const int32_t *placement;
    xpd_dtype_t dtype;           /* (all) */
    xpd_device_t device;         /* (all) */
    xpd_executor_t executor;     /* (all) */
    xpd_on_failure_t on_failure; /* (all) */
    int32_t depth;               /* (all) Operations in flight. Default 2. */
    int32_t folded_only;     /* (all) Nonzero: no unfolded combines, for top_k times less memory. */
    int32_t gpu;             /* This process's CUDA ordinal. */
    int32_t sms;             /* SMs per kernel. Limit: an equal share among the group's ranks on
                                this GPU. The default leaves two SMs for another group. */
    int32_t join_timeout_ms; /* How long to wait for the other ranks. Default 120,000. */
    int32_t timeout_ms; /* Fail if a rank or the daemon is waited for this long. Default: never. */
    /*
     * Called about every 50 ms on a thread that waits inside the library. Returning nonzero ends
     * the wait with XPD_ERR_INTERRUPTED, and the other ranks lose this one.
     */
    int (*interrupted)(void *context);
    void *context;
    /*
     * (all) The most that an exchange moves to one peer, and the unit of a long all-reduce. Every
     * parcel is at least this large. Default: 1 MiB, or 64 MiB / ranks if that is less.
     */
    size_t exchange_bytes;
    /* Names this process in diagnoses; like `name`. Default: $EXPERTD_LABEL, or the host name. */
    const char *label;
    xpd_priority_t priority; /* (all) */
    /* Under the mask policy: masks a rank that this one has waited for so long. Default: never. */
    int32_t mask_after_ms;
    /* (all) Only ranks that give this text can join. Default: $EXPERTD_SECRET, or none. */
    const char *secret;
    /*
     * (all) The most bytes that each rank may take, as xpd_group_bytes() counts them. Default: no
     * limit. If the worst routing needs more, a large dispatch or combine streams in chunks, with
     * the same results. So can one of more than max_tokens, up to XPD_MAX_CALL_TOKENS. Under a
     * budget:
     *   - operations are collected in the order of their publishes, or refused (BUSY);
     *   - a publish's inputs must stay valid and unchanged until its collect is done;
     *   - a rank that is lost still counts in the operations that it has finished, not just
     *     published.
     */
    size_t memory_budget;
    /*
     * (all) Nonzero: a combine sums within each node first, so that a token crosses the network
     * once per node in both directions. It takes the memory of folded_only, and has the
     * three rules of a budget.
     */
    int32_t node_folding;
    /*
     * 1: a dispatch that is captured has its collect, combines and repeats in the same capture, and
     * is refused elsewhere. All graphs then share a few handles, where each would keep its own.
     */
    int32_t self_contained_graphs;
    /*
     * (all) The size of each rank's area for calls in place, rounded up to whole MiB. Default:
     * none.
     */
    size_t in_place_bytes;
    /*
     * (all) Ranks meet only within their job, so no other run of the program may give this text.
     * It is like `name`. Default: $EXPERTD_JOB, or else the secret stands for the job. Without
     * either, only a group of one rank or one on a private daemon can be joined.
     */
    const char *job;
} xpd_config_t;

/*
 * The bytes that a join takes for each rank, on a node that has `node_ranks` of them (0: all). It
 * needs no daemon, and reads only the fields marked (all). On a GPU it is an upper bound, and
 * includes pinned host memory. It leaves out xpd_alloc(), the copies of arrays that lie outside
 * that, and handles past the first depth + 1; on the CPU the last two are the caller's own memory.
 * Fails with XPD_ERR_NO_MEMORY, naming the least budget that would do, if memory_budget is below
 * that.
 */
xpd_status_t xpd_group_bytes(const xpd_config_t *config, int32_t node_ranks, size_t *bytes);

/* Joins the named group, and returns when all its ranks have. */
xpd_status_t xpd_join(const xpd_config_t *config, xpd_group_t **group);

/*
 * Leaves without waiting for any peer, and frees the group with its handles. Unfinished GPU work
 * is abandoned, so call xpd_wait() first. Graphs that hold the group's operations must not be
 * replayed afterwards. Synchronises the GPU. NULL is ignored.
 */
void xpd_leave(xpd_group_t *group);

typedef struct {
    size_t size;
    const int32_t *local_experts; /* This rank's global expert ids, ascending; host memory. */
    int32_t local_expert_count;
    xpd_executor_t executor; /* Never AUTO. */
    int32_t depth;
    int32_t sms;
    /* The sticky xpd_status_t. Host code and kernels can both read it at this address. */
    const volatile uint32_t *failure;
    size_t exchange_bytes;
    /* Under a memory budget, the most rows that a chunk moves to one rank. 0 if it needs none. */
    int32_t round_rows;
    int32_t host_windows; /* 1 if a GPU's windows and in-place area lie in pinned host memory. */
    /* Empty, or why the group is slower than its hardware allows, and the remedy. Show it. */
    const char *warning;
    int32_t max_tokens; /* In a pool, a memory budget may have lowered it. */
    int32_t shards;     /* In a pool. */
} xpd_group_info_t;

/* Fills `info`, whose `size` you have set. Its pointers are valid until xpd_leave(). */
xpd_status_t xpd_group_info(const xpd_group_t *group, xpd_group_info_t *info);

/*
 * Reports the group's failure, if any. Otherwise reports, once, bad input that only a GPU kernel
 * could see: an id out of range (INVALID) or a small output (CAPACITY). The tokens that it touched
 * combine to NaN, and the group goes on. The next call that publishes is refused with that report,
 * unless this has taken it. Never blocks, and makes no CUDA call.
 */
xpd_status_t xpd_check(xpd_group_t *group);

/*
 * A rank that skipped a refused call would pair its later ones with the wrong calls of the other
 * ranks. So it publishes nothing (INVALID) until this says that its next call repeats that one.
 */
xpd_status_t xpd_retry(xpd_group_t *group);

/*
 * For bindings, whose own code may end a call that publishes. With a refusal's status, the rank
 * awaits xpd_retry(). With XPD_ERR_INTERRUPTED, nobody knows whether the call was sent, so the rank
 * fails. A group of one rank just goes on. Returns `status`, with `cause` as the error.
 */
xpd_status_t xpd_abandon_call(xpd_group_t *group, xpd_status_t status, const char *cause);

/*
 * For bindings, whose threads would take an interpreter's lock each time that they polled. Waits
 * for the `failure` word of xpd_group_info() to be set, and gives it within a millisecond, or OK
 * after the timeout. It sets no error, and may overlap every call but xpd_leave().
 */
xpd_status_t xpd_await_failure(const volatile uint32_t *failure, int32_t timeout_ms);

/* Waits for the work queued on `stream`, then does xpd_check(). */
xpd_status_t xpd_wait(xpd_group_t *group, void *stream);

/* Zeroed, daemon-owned memory on the group's device. Valid until xpd_free(), even after leaving. */
xpd_status_t xpd_alloc(xpd_group_t *group, size_t bytes, void **memory);
/*
 * Maps this rank's in-place area: in_place_bytes that the node's other ranks reach. It is valid
 * until xpd_free(), even after leaving. Until then, another call is refused (BUSY).
 */
xpd_status_t xpd_in_place_area(xpd_group_t *group, void **memory);
/*
 * Gives a group that has a memory_budget, and joined without in_place_bytes, an area besides that
 * budget. Every rank calls it with the same size before its first call in place, and waits for
 * no other. It does nothing if the area is that large already, and is refused if it is smaller.
 */
xpd_status_t xpd_in_place_reserve(xpd_group_t *group, size_t bytes);
/* Frees a result of xpd_alloc() or xpd_in_place_area(). For GPU memory, synchronises the GPU. NULL
 * is ignored. */
xpd_status_t xpd_free(void *memory);

/*
 * The shape of one call, where that is not its group's. All but max_tokens and sms must be equal on
 * every rank. The group's size is that of its join: a call whose tokens do not fit it is refused,
 * unless the group has a memory_budget. A combine takes only `hidden`, `dtype` and `sms`.
 */
typedef struct {
    size_t size;
    int32_t experts; /* At most the group's. Any other number lies in contiguous runs. */
    int32_t top_k;
    int32_t hidden; /* For PREQUANTISED, the bytes of a row: up to 4 * XPD_MAX_HIDDEN. */
    /*
     * The most tokens that any rank has in this call, or this one fails with XPD_ERR_MISMATCH.
     * Under a memory_budget, the default grows to this rank's tokens, and after
     * xpd_dispatch_counts() to the others'. xpd_handle_max_tokens() then tells it.
     */
    int32_t max_tokens;
    xpd_dtype_t dtype; /* It always counts, since 0 is XPD_BF16. */
    int32_t sms;       /* Fewer SMs than the group's, to leave the rest for computation. */
} xpd_call_shape_t;

typedef struct {
    size_t size;
    int32_t tokens;
    xpd_format_t format;  /* Equal on every rank. */
    const void *rows;     /* [tokens, hidden] */
    const void *ids;      /* [tokens, top_k] global expert ids; -1 is an empty choice. */
    const float *weights; /* [tokens, top_k], applied by a folded combine. Default: ones. */
    xpd_id_type_t id_type;
    /* For PREQUANTISED only. */
    int32_t scale_words; /* Per token, at most hidden / 4 rounded up; equal on every rank. */
    const void *scales;
    int32_t scale_token_stride; /* In words. If both are 0, scales are [tokens, scale_words]. */
    int32_t scale_word_stride;
    /* Repeats this handle's dispatch with new rows. Then ids and weights must be NULL. */
    xpd_handle_t repeat;
    int32_t tag;
    int32_t extra_bytes; /* Of side data for each token; equal on every rank. */
    const void *extra;   /* [tokens, extra_bytes]. It arrives with each row, bit for bit. */
    const xpd_call_shape_t *shape; /* Default: the group's, or that of the handle being repeated. */
    /* NULL, or [tokens, ranks]: a choice is empty if its rank has 0 here. Not with a repeat. */
    const uint8_t *in_rank;
    const float *global_scale; /* [1], for NVFP4 only. One that is not above 0 makes scales NaN. */
} xpd_dispatch_in_t;

/*
 * Where a dispatch puts what this rank receives. Ranks may differ in all of it. Only `rows`, and
 * `scales` for a format that has them, are required. Rows that no count covers are not written.
 *
 * Rows past `capacity` are dropped; `counts` is cut to what fits, except in BY_TOKEN. The operation
 * still completes, gives a valid handle and reports XPD_ERR_CAPACITY. So does the combine, on each
 * rank that had sent such a row, and that row's token is NaN.
 */
typedef struct {
    size_t size;
    xpd_layout_t layout;
    int32_t capacity;  /* Rows in all; for BY_EXPERT_PADDED, rows per expert. */
    int32_t alignment; /* BY_EXPERT: each expert starts at a multiple of this many rows. */
    xpd_scale_order_t scale_order;
    void *rows;
    void *scales;
    int32_t *counts;        /* [local experts] choices of each expert. */
    int32_t *offsets;       /* [local experts] each expert's first row; not for BY_TOKEN. */
    int32_t *source_counts; /* [ranks] tokens that came from each rank. */
    int32_t *sources;       /* Per row: source rank * the call's max_tokens + token. */
    float *weights;         /* Per row. BY_TOKEN: [capacity, top_k], 0 where ids is -1. */
    /* BY_TOKEN: [capacity, top_k] local expert ids; -1 for other ranks' and in unused rows. */
    void *ids;
    xpd_id_type_t id_type;
    int32_t reserved;
    int32_t *lacking;    /* [ranks] 1 for each masked rank whose tokens are missing, else 0. */
    void *extra;         /* Per row. Needed if the dispatch has extra_bytes. */
    int32_t *all_counts; /* [ranks, ranks] the tokens that each rank has sent to each. */
    /*
     * Equal on every rank. `rows` lies in the rank's in-place area, at a multiple of 16 bytes, so
     * that sources can write straight to it. It needs BY_TOKEN, and has no halves.
     */
    int32_t in_place;
    int32_t reserved_2;
} xpd_dispatch_out_t;

/*
 * Sends each token to the ranks of its experts and receives this rank's. `handle` gets a new
 * handle, or `in->repeat`; it gets 0 if the call is refused or fails.
 */
xpd_status_t xpd_dispatch(xpd_group_t *group, const xpd_dispatch_in_t *in,
                          const xpd_dispatch_out_t *out, void *stream, xpd_handle_t *handle);

/* The halves of xpd_dispatch(). A rank may use them while others make the whole call. */
xpd_status_t xpd_dispatch_publish(xpd_group_t *group, const xpd_dispatch_in_t *in, void *stream,
                                  xpd_handle_t *handle, xpd_operation_t *operation);
xpd_status_t xpd_dispatch_collect(xpd_group_t *group, xpd_operation_t operation,
                                  const xpd_dispatch_out_t *out, void *stream);

/*
 * Between the halves: waits for every source, and tells what the collect will receive, so that
 * its output can be sized exactly. `counts` is [local experts]. Both results are in host memory,
 * and either may be NULL. After this, a collect that is too small is refused (INVALID) and drops
 * nothing.
 */
xpd_status_t xpd_dispatch_counts(xpd_group_t *group, xpd_operation_t operation, void *stream,
                                 int32_t *counts, int32_t *tokens);

typedef struct {
    size_t size;
    const void *ids; /* [tokens, top_k]. Those that are out of range count as empty. */
    xpd_id_type_t id_type;
    int32_t tokens, top_k;
    int32_t experts;    /* A multiple of the ranks. They lie in runs, whatever the placement. */
    int32_t node_ranks; /* How many ranks in a row by_node takes together. */
    int32_t reserved;
    /* Each of these may be NULL. */
    int32_t *by_expert; /* [experts] choices. */
    int32_t *by_rank;   /* [ranks] tokens. */
    int32_t *by_node;   /* [ranks / node_ranks, rounded up] tokens. */
    uint8_t *in_rank;   /* [tokens, ranks] 1 if the token has a choice there, else 0. */
} xpd_count_choices_t;

/* Counts where this rank's choices would go. It is no operation, and waits for nobody. */
xpd_status_t xpd_count_choices(xpd_group_t *group, const xpd_count_choices_t *call, void *stream);

/*
 * Sums are float32 fused multiply-adds in a fixed order, with the same bits on CPU and GPU.
 *
 * Folded: each expert's rank sums weight * row over a token's choices, with the dispatch's
 * weights, and rounds to the dtype. (BY_TOKEN rows are taken to be that sum already.) The token's
 * rank adds the biases, then those sums by ascending rank. With node_folding, each node, the
 * token's own too, first adds up its ranks' sums in that order and rounds again; the result takes
 * the first one's place.
 *
 * Unfolded: the token's rank adds the biases, then weight * row by choice, and rounds only once.
 * It needs a dispatch without weights, in a layout other than BY_TOKEN. With node_folding it is
 * two operations instead: the weights go to the experts' ranks, and a folded combine follows. Then
 * nothing can be published between its halves (BUSY), and all of a handle's combines must be so.
 *
 * In FP8: each row that a rank sends, to itself too, and each node's sum, is rounded to the dtype
 * and then as by XPD_FORMAT_FP8_POW2. It is read as the nearest finite value of the dtype, or NaN.
 *
 * In place: `rows` lies in the rank's in-place area, at a multiple of 16 bytes, and the node's
 * other ranks read it there. That spares a copy and gives the same bits, but the call also waits
 * until they have. It has no halves.
 */
typedef struct {
    size_t size;
    xpd_handle_t handle;
    const void *rows; /* The group's dtype, shaped like the handle's latest dispatch output. */
    int32_t unfolded; /* Equal on every rank, like the next. */
    int32_t in_place;
    int32_t tag;
    int32_t extra_bytes;           /* Of side data for each row; equal on every rank. */
    const float *extra;            /* Per row. It is summed as the rows are, in float32. */
    const xpd_call_shape_t *shape; /* Default: the dispatch's. */
    /* For an unfolded combine, in place of the output's. A publish needs them with node_folding. */
    const float *weights;
    xpd_format_t format; /* Equal on every rank: PLAIN, or FP8, which is never read in place. */
    int32_t reserved;
} xpd_combine_in_t;

typedef struct {
    size_t size;
    void *rows;           /* [tokens, hidden], for the tokens that this rank dispatched. */
    const float *weights; /* [tokens, top_k]; needed by an unfolded combine, else NULL. */
    const void *bias[2];  /* Each NULL or [tokens, hidden]. */
    int32_t *lacking;     /* NULL, or [ranks]: 1 for each masked rank whose terms are missing. */
    float *extra;         /* [tokens, extra_bytes / 4] */
} xpd_combine_out_t;

/* Returns the experts' outputs to their tokens. A handle serves any number of combines. */
xpd_status_t xpd_combine(xpd_group_t *group, const xpd_combine_in_t *in,
                         const xpd_combine_out_t *out, void *stream);

/* The halves of xpd_combine(). */
xpd_status_t xpd_combine_publish(xpd_group_t *group, const xpd_combine_in_t *in, void *stream,
                                 xpd_operation_t *operation);
xpd_status_t xpd_combine_collect(xpd_group_t *group, xpd_operation_t operation,
                                 const xpd_combine_out_t *out, void *stream);

/* The max_tokens of the handle's dispatch, and so the stride of its `sources`. */
xpd_status_t xpd_handle_max_tokens(xpd_group_t *group, xpd_handle_t handle, int32_t *max_tokens);

/*
 * Gives a handle back. Operations already published with it are not affected. Nor are graphs:
 * the memory of a handle that was used in a capture serves nothing else until xpd_leave(), but for
 * other graphs under self_contained_graphs.
 */
xpd_status_t xpd_handle_release(xpd_group_t *group, xpd_handle_t handle);

/* One operation that ends on no rank before all have begun it. On a GPU, it holds `stream`. */
xpd_status_t xpd_barrier(xpd_group_t *group, void *stream);
xpd_status_t xpd_tagged_barrier(xpd_group_t *group, int32_t tag, void *stream);

/*
 * Every rank gets the same bits, on CPU and GPU alike, however the call is cut. A result that is
 * NaN has every bit set but the sign.
 */
typedef enum {
    XPD_REDUCE_SUM = 0, /* In float32, from +0, by ascending rank; rounded once, to nearest even. */
    XPD_REDUCE_MAX = 1  /* NaN if any rank has one. +0 is larger than -0. */
} xpd_reduce_op_t;

typedef struct {
    size_t size;
    const void *in;    /* [count] */
    void *out;         /* [count]. Either `in` itself, or apart from it. */
    size_t count;      /* Equal on every rank, like the next two. */
    xpd_dtype_t dtype; /* Need not be the group's. */
    xpd_reduce_op_t op;
    int32_t *lacking; /* NULL, or [ranks]: 1 for each masked rank that any element lacks. */
    int32_t tag;
    int32_t reserved;
} xpd_all_reduce_t;

/*
 * Reduces a vector of any length over the ranks. Let E be exchange_bytes, rounded down to a
 * multiple of 16. A vector of up to E bytes, and up to 1 MiB / (ranks - 2), is one operation.
 * A longer one takes two for every ranks * E bytes (or 1 GiB); with 1 or 2 ranks, or under the mask
 * policy, one for every E. The call is refused (BUSY) if any of these would come `depth` after an
 * uncollected operation.
 */
xpd_status_t xpd_all_reduce(xpd_group_t *group, const xpd_all_reduce_t *call, void *stream);

/* One send or receive. These come in arrays, so this struct has no size and never grows. */
typedef struct {
    void *data; /* Of any alignment. A send's is only read. */
    size_t bytes;
    int32_t peer; /* May be this rank. */
    int32_t reserved;
} xpd_transfer_t;

typedef struct {
    size_t size;
    const xpd_transfer_t *sends, *receives; /* Both lists are in host memory. */
    int32_t send_count, receive_count;
    int32_t *lacking; /* NULL, or [ranks]: 1 for each masked rank whose sends arrive as zeros. */
    int32_t tag;
    int32_t reserved;
} xpd_exchange_t;

/*
 * Runs any batch of sends and receives as one operation, which every rank must call, even with
 * none. A rank's nth send to a peer goes to that peer's nth receive from it. If their number or
 * sizes differ, the receiver fails with XPD_ERR_MISMATCH, and the others then lose it.
 *
 * The sends to one peer must fit in exchange_bytes, where each after the first takes up to 19 bytes
 * more than its size. All sends are read before any receive is written, so receives may overlap
 * sends, but not each other. The daemon executor copies the sends unless they all lie in one
 * result of xpd_alloc(), and likewise the receives.
 */
xpd_status_t xpd_exchange(xpd_group_t *group, const xpd_exchange_t *call, void *stream);

/*
 * Masks. Under XPD_ON_FAILURE_MASK, a rank that dies, fails or leaves is masked, and so are those
 * of a node that is given up. Operations that it had not published go on without it: a dispatch
 * lacks its tokens, a combine its experts' terms (weights are not scaled up), and an all-reduce its
 * vector. Each result's `lacking` names those ranks; without this policy it must be NULL. For
 * `depth` operations, survivors may differ in it. A rank that is masked between
 * xpd_dispatch_counts() and the collect can make the collect's counts the smaller.
 *
 * xpd_mask() masks another rank, such as one that hangs, for the whole group. That rank fails with
 * XPD_ERR_RANK_LOST. Any thread may call it, also while another waits for that rank.
 */
xpd_status_t xpd_mask(xpd_group_t *group, int32_t rank);
/* Sets masked[r] to 1 or 0 for each of the ranks, in host memory. Never blocks. */
xpd_status_t xpd_masked(xpd_group_t *group, int32_t *masked);
/*
 * Likewise, for the masked ranks that cannot join again by themselves: those whose process has
 * ended or has called xpd_leave(), and those of a node that is given up.
 */
xpd_status_t xpd_departed(xpd_group_t *group, int32_t *departed);

typedef struct {
    size_t size;
    /* [experts]: each expert's rank from now on. Default: as it is. Equal on every rank. */
    const int32_t *placement;
    /* [ranks]: nonzero for those that get no replacement, and stay masked. Equal on every rank. */
    const int32_t *absent;
    int32_t timeout_ms; /* How long to wait for the others. Default: join_timeout_ms. */
    int32_t reserved;
} xpd_readmit_t;

/*
 * Starts a new generation of a group under the mask policy. Every survivor calls this with nothing
 * in flight, while each replacement calls xpd_join() with the new placement, on any node.
 *
 * No address moves: xpd_alloc() results and xpd_group_info()'s pointers stay valid. Earlier handles
 * can only be released. Until it returns, both generations take memory and count against quotas.
 * On a GPU it first waits, without a timeout, for all that the process has queued there. Captured
 * graphs stay valid. But if the rank gains experts, replaying one that has counts, offsets or the
 * padded layout fails it with MISMATCH; if it loses some, their counts are 0.
 * If it fails, with TIMEOUT or MISMATCH for instance, the group goes on as it was and the call may
 * be made again, unless xpd_check() then reports a failure.
 */
xpd_status_t xpd_readmit(xpd_group_t *group, const xpd_readmit_t *call);

/*
 * Stamps the time on `stream`, to put around a collective of another library's. A mark ends the
 * span that the rank's last one began, and begins one with this label unless that is NULL. Spans
 * get statistics and diagnosis like operations, for which the ranks' nth spans with one label must
 * be the same call. A label is like a group's name. A mark is no operation, and waits for nobody.
 */
xpd_status_t xpd_mark(xpd_group_t *group, void *stream, const char *label);

/* Where one operation's time went, in nanoseconds. Time between its halves is in none of these. */
typedef struct {
    size_t size;
    uint64_t epoch;      /* 0 if none has ended yet. */
    uint64_t peer_ns;    /* Waiting for a rank to publish, or to free a slot. */
    uint64_t network_ns; /* Waiting for a parcel that was on its way. */
    uint64_t moving_ns;
    int32_t last_rank; /* The rank that was waited for longest, or -1. */
    int32_t reserved;
} xpd_timing_t;

/*
 * Fills `timing`, whose `size` you have set, for the newest of this rank's operations that has
 * ended. On a GPU, call xpd_wait() first. It asks the daemon, so keep it off the hot path.
 */
xpd_status_t xpd_last_timing(xpd_group_t *group, xpd_timing_t *timing);

/*
 * Pools. The experts are cut into shards, and each shard has any number of servers. Clients send
 * requests at their own pace, and all of them come and go at any time. See docs/pools.md.
 *
 * A client or server is an xpd_group_t that publishes only through the calls below. It takes
 * xpd_leave(), xpd_group_info(), xpd_check(), xpd_wait() and xpd_alloc(), and needs no xpd_retry().
 * Fields marked (all) must be equal throughout the pool. The rest are as in xpd_config_t.
 */
typedef struct {
    size_t size;
    const char *name, *socket, *label;
    const char *secret; /* (all) */
    const char *model;  /* (all) Names the weights, like `name`. */
    int32_t shards;     /* (all) A client may give 0: it then waits until the pool has a member. */
    int32_t shard;      /* A server's. */
    int32_t experts;    /* (all) Likewise the next two. */
    int32_t top_k;
    int32_t hidden;
    /* The most in one request of this client, or one batch of this server (at least top_k). */
    int32_t max_tokens;
    const int32_t *placement;   /* (all) [experts]: each expert's shard. Default: in runs. */
    xpd_dtype_t dtype;          /* (all) Likewise the next four. */
    xpd_format_t format;        /* Of the rows that servers get. */
    xpd_format_t answer_format; /* PLAIN or FP8, as for a combine. */
    int32_t scale_words;        /* For PREQUANTISED. */
    int32_t extra_bytes;        /* Of side data for each token. */
    xpd_device_t device;
    xpd_executor_t executor;
    int32_t gpu, sms;
    int32_t self_contained_graphs;
    size_t memory_budget; /* If need be, max_tokens is lowered to fit it. */
    int (*interrupted)(void *context);
    void *context;

    /* For a client. */
    xpd_priority_t priority;
    int32_t depth;       /* Requests in flight, up to XPD_MAX_DEPTH / 2. Default 2. */
    int32_t timeout_ms;  /* Fail if the pool is waited for this long. Default: never. */
    int32_t patience_ms; /* Pass over a server that answers nothing for this long. Default 2,000. */

    /* For a server. */
    int32_t linger_us; /* How long a request may wait for others to fill its batch. Default 0. */
    int32_t idle_ms;   /* After this long without a request, a batch is empty. Default 100. */
} xpd_pool_config_t;

/* Neither waits for the other. A model or shape that is not the pool's gives XPD_ERR_MISMATCH. */
xpd_status_t xpd_connect(const xpd_pool_config_t *config, xpd_group_t **client);
xpd_status_t xpd_serve(const xpd_pool_config_t *config, xpd_group_t **server);

/*
 * Sends each token to the shards of its experts, and sums their answers like a folded combine: the
 * biases, then the shards in ascending order. It waits for a shard that has no server. More than
 * max_tokens go as several requests. `in` may leave format, scale_words and extra_bytes 0, and has
 * no repeat, shape or in_rank. Servers batch only requests with equal tags, and are told the tag.
 *
 * If two servers crash while they hold one request alone, its tokens are NaN, and the client goes
 * on. That gives XPD_ERR_UNANSWERED: on a GPU, from xpd_check() or the next call.
 */
xpd_status_t xpd_run(xpd_group_t *client, const xpd_dispatch_in_t *in, const xpd_combine_out_t *out,
                     void *stream);

/*
 * The halves of xpd_run(). A call of more than max_tokens must be the only one in flight (BUSY),
 * and its inputs must stay valid and unchanged until its collect is done.
 */
xpd_status_t xpd_run_publish(xpd_group_t *client, const xpd_dispatch_in_t *in, void *stream,
                             xpd_operation_t *operation);
xpd_status_t xpd_run_collect(xpd_group_t *client, xpd_operation_t operation,
                             const xpd_combine_out_t *out, void *stream);

/* It is on the server's device, like any output, so this struct has no size and never grows. */
typedef struct {
    int32_t tag, tokens;
    int32_t reserved[2];
} xpd_taken_t;

/*
 * Takes a batch: the requests that are ready with one tag, as one dispatch from source 0. Its
 * capacity must suit any routing: max_tokens, which for BY_EXPERT is times the lesser of top_k and
 * the local experts, plus alignment - 1 for each of those. `taken` may be NULL.
 */
xpd_status_t xpd_take(xpd_group_t *server, const xpd_dispatch_out_t *out, xpd_taken_t *taken,
                      void *stream);

/* The halves of xpd_take(). After xpd_dispatch_counts() between them, any capacity that fits does.
 */
xpd_status_t xpd_take_publish(xpd_group_t *server, void *stream, xpd_operation_t *operation);
xpd_status_t xpd_take_collect(xpd_group_t *server, xpd_operation_t operation,
                              const xpd_dispatch_out_t *out, xpd_taken_t *taken, void *stream);

/*
 * Answers the last batch with `rows`, as a folded combine takes them. A server that takes another
 * batch first fails with XPD_ERR_MISMATCH, unless the last was empty.
 */
xpd_status_t xpd_answer(xpd_group_t *server, const void *rows, void *stream);

#ifdef __cplusplus
}
#endif

#endif
