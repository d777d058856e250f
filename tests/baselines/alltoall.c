#include "tests/baselines/alltoall.h"

#include "kernels/cpu/rows.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PAGE_BYTES 4096
#define LINE_BYTES 64

void *alltoall_alloc(size_t bytes)
{
    void *memory = aligned_alloc(PAGE_BYTES, xpd_round_up(bytes + 1, PAGE_BYTES));
    if (!memory) {
        fprintf(stderr, "mpi_pair: cannot allocate %zu bytes\n", bytes);
        MPI_Abort(MPI_COMM_WORLD, 1);
        abort();
    }
    return memset(memory, XPD_POISON, bytes);
}

static MPI_Datatype make_type(size_t bytes)
{
    MPI_Datatype type;
    MPI_Type_contiguous((int)bytes, MPI_BYTE, &type);
    MPI_Type_commit(&type);
    return type;
}

void alltoall_open(alltoall_t *all, const xpd_workload_t *work)
{
    const xpd_cell_t *cell = &work->cell;
    size_t places = (size_t)cell->ranks * cell->tokens;
    all->work = work;
    all->columns.words = work->pool.scale_words;
    all->columns.step = (uint64_t)work->routing.capacity;
    all->scales_at = xpd_round_up(work->pool.sent_bytes, sizeof(uint32_t));
    all->ids_at = all->scales_at + work->pool.scale_bytes;
    all->weights_at = all->ids_at + cell->top_k * sizeof(int32_t);
    all->record_bytes = xpd_round_up(all->weights_at + cell->top_k * sizeof(float), LINE_BYTES);
    all->record_type = make_type(all->record_bytes);
    all->row_type = make_type(work->pool.plain_bytes);
    for (int rank = 0; rank < cell->ranks; rank++)
        all->starts[rank] = rank * cell->tokens;
    all->records_out = alltoall_alloc(places * all->record_bytes);
    all->records_in = alltoall_alloc(places * all->record_bytes);
    all->sums_out = alltoall_alloc(places * work->pool.plain_bytes);
    all->sums_in = alltoall_alloc(places * work->pool.plain_bytes);
    for (int set = 0; set < cell->sets; set++) {
        all->handles[set].rows = alltoall_alloc(places * cell->top_k * sizeof(int32_t));
        all->handles[set].weights = alltoall_alloc(places * cell->top_k * sizeof(float));
    }
}

void alltoall_close(alltoall_t *all)
{
    for (int set = 0; set < all->work->cell.sets; set++) {
        free(all->handles[set].rows);
        free(all->handles[set].weights);
    }
    free(all->records_out);
    free(all->records_in);
    free(all->sums_out);
    free(all->sums_in);
    MPI_Type_free(&all->record_type);
    MPI_Type_free(&all->row_type);
}

static const void *input(const xpd_workload_t *work, xpd_bench_array_t array, int set, int token,
                         size_t token_bytes)
{
    return work->host[array] + set * work->set_bytes[array] + token * token_bytes;
}

/* Lists the ranks of a token's experts, each once and ascending, and returns how many. */
static int list_ranks(const xpd_workload_t *work, int set, int token, int ranks[XPD_MAX_TOP_K])
{
    int top_k = work->cell.top_k, count = 0;
    const int64_t *ids = input(work, XPD_ARRAY_IDS, set, token, top_k * sizeof *ids);
    for (int k = 0; k < top_k; k++) {
        int rank = work->routing.owner[ids[k]], at = 0;
        while (at < count && ranks[at] < rank)
            at++;
        if (at < count && ranks[at] == rank)
            continue;
        memmove(ranks + at + 1, ranks + at, (size_t)(count++ - at) * sizeof *ranks);
        ranks[at] = rank;
    }
    return count;
}

static void write_record(const alltoall_t *all, int set, int token, uint8_t *record)
{
    const xpd_workload_t *work = all->work;
    const xpd_cell_t *cell = &work->cell;
    size_t weight_bytes = cell->top_k * sizeof(float);
    const int64_t *ids = input(work, XPD_ARRAY_IDS, set, token, cell->top_k * sizeof *ids);
    xpd_cpu_rows()->quantise(input(work, XPD_ARRAY_TOKENS, set, token, work->pool.plain_bytes),
                             cell->dtype, cell->hidden, cell->format, 0, record,
                             (uint32_t *)(record + all->scales_at));
    for (int k = 0; k < cell->top_k; k++)
        ((int32_t *)(record + all->ids_at))[k] = (int32_t)ids[k];
    memcpy(record + all->weights_at, input(work, XPD_ARRAY_WEIGHTS, set, token, weight_bytes),
           weight_bytes);
}

static void pack(const alltoall_t *all, int set, int token, int *sent)
{
    int ranks[XPD_MAX_TOP_K], count = list_ranks(all->work, set, token, ranks);
    const uint8_t *first = NULL;
    for (int i = 0; i < count; i++) {
        size_t place = (size_t)all->starts[ranks[i]] + sent[ranks[i]]++;
        uint8_t *record = all->records_out + place * all->record_bytes;
        if (first) {
            memcpy(record, first, all->record_bytes);
        } else {
            write_record(all, set, token, record);
            first = record;
        }
    }
}

/* Leaves out this rank's own part, which is then read where it was written. */
static void exchange(const alltoall_t *all, const void *out, const int *out_counts, void *in,
                     const int *in_counts, MPI_Datatype type)
{
    int sends[XPD_CELL_MAX_RANKS], receives[XPD_CELL_MAX_RANKS];
    for (int rank = 0; rank < all->work->cell.ranks; rank++) {
        sends[rank] = rank == all->work->rank ? 0 : out_counts[rank];
        receives[rank] = rank == all->work->rank ? 0 : in_counts[rank];
    }
    MPI_Alltoallv(out, sends, all->starts, type, in, receives, all->starts, type, MPI_COMM_WORLD);
}

static void unpack(alltoall_t *all, const uint8_t *record, bool streams, int32_t *rows,
                   float *weights)
{
    const xpd_workload_t *work = all->work;
    const int32_t *ids = (const int32_t *)(record + all->ids_at);
    const uint32_t *scales = (const uint32_t *)(record + all->scales_at);
    int32_t *counts = (int32_t *)work->host[XPD_ARRAY_COUNTS];
    size_t capacity = (size_t)work->routing.capacity;
    memcpy(weights, record + all->weights_at, work->cell.top_k * sizeof *weights);
    char *out[XPD_MAX_TOP_K];
    uint32_t places = 0;
    for (int k = 0; k < work->cell.top_k; k++) {
        rows[k] = -1;
        if (work->routing.owner[ids[k]] != work->rank)
            continue;
        size_t expert = (size_t)(ids[k] - work->routing.first_expert[work->rank]);
        size_t row = expert * capacity + (size_t)counts[expert]++;
        rows[k] = (int32_t)row;
        out[places++] = (char *)work->host[XPD_ARRAY_ROWS] + row * work->pool.sent_bytes;
        uint32_t *to = (uint32_t *)work->host[XPD_ARRAY_SCALES];
        xpd_columns_put(&all->columns, (uint32_t)row, to + xpd_workload_scale_index(work, row, 0),
                        scales);
    }
    if (streams)
        xpd_stream(out, places, (const char *)record, work->pool.sent_bytes);
    for (uint32_t i = 0; !streams && i < places; i++)
        memcpy(out[i], record, work->pool.sent_bytes);
}

void alltoall_dispatch(alltoall_t *all, int set)
{
    const xpd_workload_t *work = all->work;
    alltoall_handle_t *handle = &all->handles[set];
    memset(handle->sent, 0, sizeof handle->sent);
    for (int token = 0; token < work->cell.tokens; token++)
        pack(all, set, token, handle->sent);
    MPI_Alltoall(handle->sent, 1, MPI_INT, handle->received, 1, MPI_INT, MPI_COMM_WORLD);
    exchange(all, all->records_out, handle->sent, all->records_in, handle->received,
             all->record_type);
    memset(work->host[XPD_ARRAY_COUNTS], 0, work->bytes[XPD_ARRAY_COUNTS]);
    size_t arriving = (size_t)work->routing.received[set * work->cell.ranks + work->rank];
    bool streams = xpd_worth_streaming(arriving * work->pool.sent_bytes);
    for (int rank = 0; rank < work->cell.ranks; rank++) {
        const uint8_t *records = rank == work->rank ? all->records_out : all->records_in;
        for (int i = 0; i < handle->received[rank]; i++) {
            size_t place = (size_t)all->starts[rank] + i, choices = place * work->cell.top_k;
            unpack(all, records + place * all->record_bytes, streams, handle->rows + choices,
                   handle->weights + choices);
        }
    }
    xpd_columns_end(&all->columns);
    xpd_stream_end();
}

static bool streams_sums(const xpd_workload_t *work)
{
    return xpd_worth_streaming(work->bytes[XPD_ARRAY_COMBINED]);
}

static void fold(const alltoall_t *all, const alltoall_handle_t *handle, size_t place)
{
    const xpd_workload_t *work = all->work;
    size_t row_bytes = work->pool.plain_bytes, top_k = (size_t)work->cell.top_k;
    const void *rows[XPD_MAX_TOP_K];
    float weights[XPD_MAX_TOP_K];
    uint32_t count = 0;
    for (size_t i = place * top_k; i < (place + 1) * top_k; i++) {
        if (handle->rows[i] < 0)
            continue;
        rows[count] = work->host[XPD_ARRAY_EXPERT_ROWS] + handle->rows[i] * row_bytes;
        weights[count++] = handle->weights[i];
    }
    xpd_cpu_rows()->sum(rows, weights, count, work->cell.dtype, work->cell.hidden,
                        all->sums_out + place * row_bytes, streams_sums(work));
}

static void add_sums(const alltoall_t *all, int set, int token, int *taken)
{
    const xpd_workload_t *work = all->work;
    size_t row_bytes = work->pool.plain_bytes;
    const void *rows[XPD_MAX_TOP_K];
    float ones[XPD_MAX_TOP_K];
    int ranks[XPD_MAX_TOP_K], count = list_ranks(work, set, token, ranks);
    for (int i = 0; i < count; i++) {
        const uint8_t *sums = ranks[i] == work->rank ? all->sums_out : all->sums_in;
        rows[i] = sums + (all->starts[ranks[i]] + taken[ranks[i]]++) * row_bytes;
        ones[i] = 1;
    }
    xpd_cpu_rows()->sum(rows, ones, count, work->cell.dtype, work->cell.hidden,
                        work->host[XPD_ARRAY_COMBINED] + token * row_bytes, streams_sums(work));
}

void alltoall_combine(alltoall_t *all, int set)
{
    const xpd_cell_t *cell = &all->work->cell;
    const alltoall_handle_t *handle = &all->handles[set];
    for (int rank = 0; rank < cell->ranks; rank++)
        for (int i = 0; i < handle->received[rank]; i++)
            fold(all, handle, (size_t)all->starts[rank] + i);
    xpd_stream_end();
    exchange(all, all->sums_out, handle->received, all->sums_in, handle->sent, all->row_type);
    int taken[XPD_CELL_MAX_RANKS] = {0};
    for (int token = 0; token < cell->tokens; token++)
        add_sums(all, set, token, taken);
    xpd_stream_end();
}
