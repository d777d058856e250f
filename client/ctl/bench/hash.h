/* Random numbers that depend only on their place, so that any rank can compute another's data. */
#ifndef XPD_CTL_BENCH_HASH_H
#define XPD_CTL_BENCH_HASH_H

#include <stdint.h>

/* Mixes `value` into `key`, with SplitMix64's finaliser. */
static inline uint64_t xpd_hash(uint64_t key, int64_t value)
{
    uint64_t x = key + ((uint64_t)value + 1) * 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

/* From 0 up to 1. */
static inline float xpd_hash_fraction(uint64_t hash)
{
    return (float)(hash >> 40) * 0x1p-24F;
}

typedef enum {
    XPD_KEY_IDS,
    XPD_KEY_WEIGHTS,
    XPD_KEY_POOL,
    XPD_KEY_TOKENS,
    XPD_KEY_EXPERT_ROWS,
    XPD_KEY_POPULARITY
} xpd_key_t;

/* A separate sequence for each kind of data. */
static inline uint64_t xpd_hash_key(int32_t seed, xpd_key_t kind)
{
    return xpd_hash(xpd_hash(0, seed), kind);
}

#endif
