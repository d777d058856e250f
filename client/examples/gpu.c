/*
 * One rank of a small MoE layer on a GPU, captured in a CUDA graph and replayed with new tokens.
 * Start expertd, then one process for each rank. Ranks share GPUs if there are too few.
 *
 *   export EXPERTD_SOCKET=/tmp/expertd.sock
 *   expertd &
 *   example_gpu 0 2 & example_gpu 1 2
 */
#include <expertd.h>

#include <cuda_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>

enum { EXPERTS = 8, TOP_K = 2, HIDDEN = 64, TOKENS = 16, MOST_RANKS = 8, STEPS = 3 };
enum { CAPACITY = MOST_RANKS * TOKENS * TOP_K };

typedef struct {
    float x[TOKENS][HIDDEN], weights[TOKENS][TOP_K];
    int32_t ids[TOKENS][TOP_K];
} input_t;

typedef struct {
    input_t input;
    float received[CAPACITY][HIDDEN], answers[CAPACITY][HIDDEN], result[TOKENS][HIDDEN];
} arrays_t;

static void check(xpd_status_t status)
{
    if (status != XPD_OK) {
        fprintf(stderr, "%s: %s\n", xpd_status_name(status), xpd_last_error());
        exit(1);
    }
}

static void check_cuda(cudaError_t error)
{
    if (error != cudaSuccess) {
        fprintf(stderr, "CUDA: %s\n", cudaGetErrorString(error));
        exit(1);
    }
}

static cudaGraphExec_t capture_layer(xpd_group_t *group, arrays_t *gpu, cudaStream_t stream)
{
    check_cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    xpd_handle_t handle;
    xpd_dispatch_in_t tokens = {.size = sizeof tokens,
                                .tokens = TOKENS,
                                .rows = gpu->input.x,
                                .ids = gpu->input.ids,
                                .weights = &gpu->input.weights[0][0]};
    xpd_dispatch_out_t batch = {.size = sizeof batch, .capacity = CAPACITY, .rows = gpu->received};
    check(xpd_dispatch(group, &tokens, &batch, stream, &handle));

    /* Your experts' kernels go here. These experts return their input. */
    check_cuda(cudaMemcpyAsync(gpu->answers, gpu->received, sizeof gpu->answers,
                               cudaMemcpyDeviceToDevice, stream));

    xpd_combine_in_t answers = {.size = sizeof answers, .handle = handle, .rows = gpu->answers};
    xpd_combine_out_t sums = {.size = sizeof sums, .rows = gpu->result};
    check(xpd_combine(group, &answers, &sums, stream));
    check(xpd_handle_release(group, handle));

    cudaGraph_t graph;
    cudaGraphExec_t layer;
    check_cuda(cudaStreamEndCapture(stream, &graph));
    check_cuda(cudaGraphInstantiateWithFlags(&layer, graph, 0));
    check_cuda(cudaGraphDestroy(graph));
    return layer;
}

/* Returns how many values are wrong. These numbers need no rounding, so the result is exact. */
static int run_step(xpd_group_t *group, cudaGraphExec_t layer, arrays_t *gpu, cudaStream_t stream,
                    int seed)
{
    static input_t input;
    static float result[TOKENS][HIDDEN];
    for (int t = 0; t < TOKENS; t++) {
        for (int i = 0; i < HIDDEN; i++)
            input.x[t][i] = (float)((seed * TOKENS + t) * HIDDEN + i);
        for (int k = 0; k < TOP_K; k++) {
            input.ids[t][k] = (seed + t + 3 * k) % EXPERTS;
            input.weights[t][k] = k ? 0.5F : 1.5F;
        }
    }
    check_cuda(cudaMemcpyAsync(&gpu->input, &input, sizeof input, cudaMemcpyHostToDevice, stream));
    check_cuda(cudaGraphLaunch(layer, stream));
    check(xpd_wait(group, stream)); /* A replay has no call that could report a failure. */
    check_cuda(cudaMemcpy(result, gpu->result, sizeof result, cudaMemcpyDeviceToHost));

    int wrong = 0;
    for (int t = 0; t < TOKENS; t++)
        for (int i = 0; i < HIDDEN; i++)
            wrong += result[t][i] != 2 * input.x[t][i];
    return wrong;
}

static int32_t number(const char *text)
{
    char *end;
    long value = strtol(text, &end, 10);
    return end != text && !*end && value >= 0 && value <= MOST_RANKS ? (int32_t)value : -1;
}

int main(int argc, char **argv)
{
    if (argc != 3 || number(argv[1]) < 0 || number(argv[2]) < 0) {
        fprintf(stderr, "usage: %s RANK RANKS (at most %d)\n", argv[0], MOST_RANKS);
        return 2;
    }
    int gpus;
    check_cuda(cudaGetDeviceCount(&gpus));
    xpd_config_t config = {
        .size = sizeof config,
        .name = "example",
        .rank = number(argv[1]),
        .ranks = number(argv[2]),
        .experts = EXPERTS,
        .top_k = TOP_K,
        .hidden = HIDDEN,
        .max_tokens = TOKENS,
        .dtype = XPD_FP32,
        .device = XPD_DEVICE_CUDA,
        .gpu = number(argv[1]) % gpus,
    };
    cudaStream_t stream;
    check_cuda(cudaSetDevice(config.gpu));
    check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));

    xpd_group_t *group;
    void *memory;
    check(xpd_join(&config, &group));
    /* cudaMalloc() will do too, but costs a copy under the daemon executor. */
    check(xpd_alloc(group, sizeof(arrays_t), &memory));

    cudaGraphExec_t layer = capture_layer(group, memory, stream);
    int wrong = 0;
    for (int step = 0; step < STEPS; step++)
        wrong += run_step(group, layer, memory, stream, step * config.ranks + config.rank);

    check_cuda(cudaGraphExecDestroy(layer));
    check(xpd_free(memory));
    xpd_leave(group);
    check_cuda(cudaStreamDestroy(stream));
    printf("rank %d: %d tokens, %d wrong values\n", config.rank, STEPS * TOKENS, wrong);
    return wrong != 0;
}
