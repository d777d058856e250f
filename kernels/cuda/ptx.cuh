/*
 * Loads, stores and fences that say who observes them, and all else that only PTX can say.
 *
 * The kernels' comments use the terms of PTX's memory model. A release pattern is a fence and then
 * a relaxed store or atomic, by one thread. An acquire pattern is an acquiring load or atomic. They
 * synchronise if the second observes the first, also through other atomics, and each one's scope
 * has the other's thread. Causality order chains these through __syncthreads(), __syncwarp() and
 * the ends of kernels, but not through shuffles, votes or dependent values.
 */
#ifndef XPD_KERNELS_CUDA_PTX_CUH
#define XPD_KERNELS_CUDA_PTX_CUH

#include "proto/shape.h"

XPD_INLINE uint64_t global_timer()
{
    uint64_t ns;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(ns));
    return ns;
}

/*
 * Return the old value. The compiler merges a warp's atomicAdd()s, and so waits for the result at
 * once; it leaves these alone.
 */
XPD_INLINE uint32_t increment(uint32_t *counter)
{
    return atomicInc(counter, INT32_MAX);
}

XPD_INLINE uint64_t fetch_add(uint64_t *word, uint64_t value)
{
    asm volatile("atom.global.add.u64 %0, [%1], %0;" : "+l"(value) : "l"(word) : "memory");
    return value;
}

/* Relaxed, for all GPUs. Nothing waits for it. */
XPD_INLINE void add_relaxed(uint64_t *word, uint64_t value)
{
    asm volatile("red.relaxed.sys.global.add.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

/*
 * Counts one of `all`, and returns how many came before. After the last, the counter is 0 again.
 * It is an acquire pattern, for those of them that came after fence_gpu().
 */
XPD_INLINE uint32_t count_in(uint32_t *counter, uint32_t all)
{
    uint32_t value = all - 1;
    asm volatile("atom.acquire.gpu.global.inc.u32 %0, [%1], %0;"
                 : "+r"(value)
                 : "l"(counter)
                 : "memory");
    return value;
}

/*
 * On sm_90 a shared address includes the block's place in its cluster, which the compiler reads
 * again, slowly, before nearly every access. No launch has clusters, so that place is 0.
 */
template <class Variable>
XPD_INLINE Variable &unclustered(Variable &shared)
{
    return *(Variable *)__cvta_shared_to_generic(__cvta_generic_to_shared(&shared) & 0xffffff);
}

/* PTX takes volatile as relaxed, at the scope of all GPUs and the host. */
template <class Word>
XPD_INLINE Word load_relaxed(const Word *from)
{
    return *(const volatile Word *)from;
}

template <class Word>
XPD_INLINE void store_relaxed(Word *to, Word value)
{
    *(volatile Word *)to = value;
}

/* Relaxed. A position must only rise, however late this store is: the emulator checks that. */
XPD_INLINE void store_position(uint64_t *to, uint64_t position)
{
    store_relaxed(to, position);
}

XPD_INLINE uint64_t load_acquire(const uint64_t *from)
{
    uint64_t value;
    asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
    return value;
}

XPD_INLINE uint32_t load_acquire(const uint32_t *from)
{
    uint32_t value;
    asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
    return value;
}

/* Of shared memory, within the block. */
XPD_INLINE uint32_t load_acquire_shared(const uint32_t *from)
{
    uint32_t value, at = __cvta_generic_to_shared(from);
    asm volatile("ld.acquire.cta.shared.u32 %0, [%1];" : "=r"(value) : "r"(at) : "memory");
    return value;
}

/* Also gives the next word, in the same access. */
XPD_INLINE uint64_t load_acquire_two(const uint64_t *from, uint64_t &next)
{
    uint64_t value;
    asm volatile(
        "{ .reg .b128 both; ld.acquire.sys.global.b128 both, [%2]; mov.b128 {%0, %1}, both; }"
        : "=l"(value), "=l"(next)
        : "l"(from)
        : "memory");
    return value;
}

/* Keeps the compiler from putting off the work that gives a value, past a wait. */
template <class Word>
XPD_INLINE void settle(Word &value)
{
    if constexpr (sizeof value == 8)
        asm volatile("" : "+l"(value));
    else
        asm volatile("" : "+r"(value));
}

/* Relaxed and atomic, as load_relaxed(). A vector type would be four accesses. */
XPD_INLINE uint4 load_line(const char *from)
{
    uint4 line;
    asm volatile("{ .reg .b128 line; .reg .b64 low, high; ld.relaxed.sys.global.b128 line, [%4];"
                 "mov.b128 {low, high}, line; mov.b64 {%0, %1}, low; mov.b64 {%2, %3}, high; }"
                 : "=r"(line.x), "=r"(line.y), "=r"(line.z), "=r"(line.w)
                 : "l"(from));
    return line;
}

XPD_INLINE void store_line(char *to, const uint4 &line)
{
    asm volatile("{ .reg .b128 line; .reg .b64 low, high; mov.b64 low, {%1, %2};"
                 "mov.b64 high, {%3, %4}; mov.b128 line, {low, high};"
                 "st.relaxed.sys.global.b128 [%0], line; }" ::"l"(to),
                 "r"(line.x), "r"(line.y), "r"(line.z), "r"(line.w));
}

XPD_INLINE uint2 load_half(const char *from)
{
    uint2 half;
    asm volatile("{ .reg .b64 half; ld.relaxed.sys.global.b64 half, [%2]; mov.b64 {%0, %1}, half; }"
                 : "=r"(half.x), "=r"(half.y)
                 : "l"(from));
    return half;
}

XPD_INLINE void store_half(char *to, const uint2 &half)
{
    asm volatile(
        "{ .reg .b64 half; mov.b64 half, {%1, %2}; st.relaxed.sys.global.b64 [%0], half; }" ::"l"(
            to),
        "r"(half.x), "r"(half.y));
}

/* Unlike __threadfence(), these do not pay for sequential consistency. */
XPD_INLINE void fence_block()
{
    asm volatile("fence.acq_rel.cta;" ::: "memory");
}

XPD_INLINE void fence_gpu()
{
    asm volatile("fence.acq_rel.gpu;" ::: "memory");
}

XPD_INLINE void fence_system()
{
    asm volatile("fence.acq_rel.sys;" ::: "memory");
}

XPD_INLINE void doze()
{
    __nanosleep(200);
}

/*
 * See `early` in proto/plan.h. It orders the last kernel's accesses before later ones, but not
 * before __ldg(), which is only for memory that stays as it is from this kernel's launch on.
 */
XPD_INLINE void await_last_kernel()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

XPD_INLINE void release_next_kernel()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

#endif
