/*
 * Lets a C++ compiler build the CUDA kernels for driver.cc. It takes the place of ptx.cuh. Memory
 * is the host's, so this checks the kernels' logic and waits, and never their fences.
 */
#pragma once

#include "tests/emulator/blocks.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <ctime>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <numeric>

#undef __shared__
#undef __forceinline__
#undef __grid_constant__
#undef __launch_bounds__
#define __shared__ static thread_local
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)
#define __builtin_assume(fact)
#define __CUDACC__
#define XPD_KERNELS_CUDA_PTX_CUH

#define threadIdx (uint3{emulator::thread_index, 0, 0})
#define blockIdx (uint3{emulator::block_index, 0, 0})
#define blockDim (uint3{emulator::block_threads, 1, 1})
#define gridDim (uint3{emulator::grid_blocks, 1, 1})

template <class A, class B>
auto max(A a, B b)
{
    return std::max<decltype(a + b)>(a, b);
}

template <class To, class From>
To bits_as(From from)
{
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

/* A GPU has only one NaN. */
inline float one_nan(float value)
{
    return std::isnan(value) ? bits_as<float>(0x7fffffff) : value;
}

#define __popc __builtin_popcount
#define __popcll __builtin_popcountll
#define __ffs __builtin_ffs
#define __clz(n) ((n) ? __builtin_clz(n) : 32)
#define __umulhi(a, b) ((uint32_t)((uint64_t)(a) * (b) >> 32))
#define __fdividef(a, b) ((a) / (b))
#define __fmaf_rn(a, b, c) one_nan(fmaf(a, b, c))
#define __fadd_rn(a, b) one_nan((a) + (b))
#define __fmul_rn(a, b) one_nan((a) * (b))
#define __uint_as_float bits_as<float, uint32_t>
#define __int_as_float bits_as<float, int32_t>
#define __float_as_uint bits_as<uint32_t, float>
#define __float_as_int bits_as<int32_t, float>

/* A GPU faults on an access that is not aligned. */
template <class Word>
Word __ldcg(const Word *from)
{
    if ((uintptr_t)from % sizeof(Word))
        __builtin_trap();
    return *from;
}
#define __ldg __ldcg
#define __ldcs __ldcg
#define __ldcv __ldcg
#define __stcg(to, value) (*(to) = (value))

inline uint32_t __ballot_sync(uint32_t, bool vote)
{
    const uint64_t *votes = emulator::meet_warp(vote);
    uint32_t lanes = 0;
    for (int lane = 0; lane < 32; lane++)
        lanes |= (uint32_t)votes[lane] << lane;
    return lanes;
}

template <class Word>
Word __shfl_sync(uint32_t, Word value, uint32_t lane)
{
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof value);
    return bits_as<Word>(emulator::meet_warp(bits)[lane % 32]);
}

inline uint32_t __reduce_max_sync(uint32_t, uint32_t value)
{
    const uint64_t *values = emulator::meet_warp(value);
    return *std::max_element(values, values + 32);
}

inline uint32_t __reduce_or_sync(uint32_t, uint32_t value)
{
    const uint64_t *values = emulator::meet_warp(value);
    return std::accumulate(values, values + 32, 0U, std::bit_or<uint32_t>());
}

inline uint32_t __reduce_add_sync(uint32_t, uint32_t value)
{
    const uint64_t *values = emulator::meet_warp(value);
    return std::accumulate(values, values + 32, 0U);
}

#define __any_sync(all, vote) (__ballot_sync(all, vote) != 0)
#define __all_sync(all, vote) (__ballot_sync(all, !(vote)) == 0)
#define __shfl_xor_sync(all, value, step) __shfl_sync(all, value, threadIdx.x ^ (step))
#define __shfl_up_sync(all, value, step) __shfl_sync(all, value, threadIdx.x - (step))
#define __syncwarp() ((void)emulator::meet_warp(0))
#define __syncthreads() ((void)emulator::meet_block(false))
#define __syncthreads_or(vote) emulator::meet_block(vote)
#define __syncthreads_and(vote) (!emulator::meet_block(!(vote)))

template <class Word, class Change>
Word change(Word *word, Change next)
{
    Word old = __atomic_load_n(word, __ATOMIC_SEQ_CST);
    while (!__atomic_compare_exchange_n(word, &old, next(old), false, __ATOMIC_SEQ_CST,
                                        __ATOMIC_SEQ_CST))
        continue;
    return old;
}

#define atomicAdd(word, value) __atomic_fetch_add(word, value, __ATOMIC_SEQ_CST)
#define atomicOr(word, value) __atomic_fetch_or(word, value, __ATOMIC_SEQ_CST)
#define atomicExch(word, value) __atomic_exchange_n(word, value, __ATOMIC_SEQ_CST)
#define atomicCAS __sync_val_compare_and_swap
#define atomicMin(word, value)                                                                     \
    change(word, [&](uint32_t old) { return std::min<uint32_t>(old, value); })
#define atomicMax(word, value)                                                                     \
    change(word, [&](uint32_t old) { return std::max<uint32_t>(old, value); })
#define atomicInc(word, last)                                                                      \
    change(word, [&](uint32_t old) { return old >= (last) ? 0 : old + 1; })
#define increment(counter) atomicInc(counter, INT32_MAX)
#define count_in(counter, all) atomicInc(counter, (all)-1)
#define fetch_add atomicAdd
#define add_relaxed atomicAdd

/* Every wait polls with one of these, so other threads run meanwhile. */
template <class Word>
Word load_acquire(const Word *from)
{
    emulator::poll();
    return __atomic_load_n(from, __ATOMIC_ACQUIRE);
}

template <class Word>
void store_relaxed(Word *to, Word value)
{
    __atomic_store_n(to, value, __ATOMIC_RELEASE);
}

inline void store_position(uint64_t *to, uint64_t position)
{
    emulator::linger(32);
    if (__atomic_exchange_n(to, position, __ATOMIC_RELEASE) <= position)
        return;
    fprintf(stderr, "emulator: a position has fallen to %#lx\n", position);
    abort();
}

/* A line's tag is written last and read first, which is as good as atomic while it stays. */
template <class Words>
Words load_tagged(const char *from)
{
    uint32_t tag = load_acquire((const uint32_t *)(from + sizeof(Words)) - 1);
    Words words = __ldcg((const Words *)from);
    memcpy((char *)(&words + 1) - sizeof tag, &tag, sizeof tag);
    return words;
}

template <class Words>
void store_tagged(char *to, Words words)
{
    __ldcg((const Words *)to);
    memcpy(to, &words, sizeof words - sizeof(uint32_t));
    store_relaxed((uint32_t *)(to + sizeof words) - 1, ((const uint32_t *)(&words + 1))[-1]);
}

inline uint64_t load_acquire_two(const uint64_t *from, uint64_t &next)
{
    uint64_t value = load_acquire(from);
    next = load_acquire(from + 1);
    return value;
}

#define settle(value) ((void)0)
#define load_line load_tagged<uint4>
#define load_half load_tagged<uint2>
#define store_line store_tagged<uint4>
#define store_half store_tagged<uint2>

inline uint64_t global_timer()
{
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ULL + now.tv_nsec;
}

#define load_relaxed load_acquire
#define load_acquire_shared(from) (*(from))
#define unclustered(shared) (shared)
#define __threadfence_system() __atomic_thread_fence(__ATOMIC_SEQ_CST)
#define fence_system() (emulator::linger(256), __threadfence_system())
#define doze emulator::poll
#define fence_block() emulator::linger(512)
#define fence_gpu() (emulator::linger(64), __threadfence_system())
#define await_last_kernel() ((void)0)
#define release_next_kernel() ((void)0)
