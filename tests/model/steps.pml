/*
 * The protocol of proto/steps.h, for spin. Ranks 0 and 1 share node A, and rank 2 has node B.
 *
 * Each rank publishes EPOCHS operations and collects them, in any order of calls that DEPTH allows.
 * In each, any one rank may have LATER chunks after its first. A step begins and ends in separate
 * moves, so anything can happen in between. The check is that every living rank ends, and that no
 * result holds a wrong row or is silent about a missing one.
 *
 * test_model.py gives the options. Each RULE is 1, and with 0 the check must fail.
 */
#ifndef EPOCHS
#define EPOCHS 2
#endif
#ifndef DEPTH
#define DEPTH 2
#endif
#ifndef LATER
#define LATER 3
#endif
#ifndef RELAY /* They are combines, so all send as many chunks. Rank 0 sums node A's for rank 2. */
#define RELAY 0
#endif
#ifndef VICTIM /* The rank of node A that may be masked, and then goes on for any time; 3 for none. */
#define VICTIM 3
#endif
#ifndef READMIT /* A second generation follows, with a replacement. */
#define READMIT 0
#endif
#ifndef RESTART /* Node A's daemon may be replaced once. */
#define RESTART 0
#endif

#ifndef RULE_SLOT /* A publish waits until every reader is done with its slot. */
#define RULE_SLOT 1
#endif
#ifndef RULE_ROOM /* A later chunk waits until every reader has the one that it overwrites. */
#define RULE_ROOM 1
#endif
#ifndef RULE_INTERLEAVE /* A collect sends what is left of its publish between its reads. */
#define RULE_INTERLEAVE 1
#endif
#ifndef RULE_IN_ORDER /* Operations are collected in the order of their publishes. */
#define RULE_IN_ORDER 1
#endif
#ifndef RULE_RELAY_WAITS /* A relay waits for its neighbours' chunk. */
#define RULE_RELAY_WAITS 1
#endif
#ifndef RULE_RELAY_TELLS /* The relay writes down whom its sums lack. */
#define RULE_RELAY_TELLS 1
#endif
#ifndef RULE_MASK_FREES /* A wait for room ends when the reader is masked. */
#define RULE_MASK_FREES 1
#endif
#ifndef RULE_OWED /* A mask begins with the first operation that the rank has not finished. */
#define RULE_OWED 1
#endif
#ifndef RULE_RECHECK /* After its reads, a rank looks whether it has been masked. */
#define RULE_RECHECK 1
#endif
#ifndef RULE_QUIET /* A readmit needs every operation to be collected. */
#define RULE_QUIET 1
#endif
#ifndef RULE_FRESH /* A generation has new memory. */
#define RULE_FRESH 1
#endif
#ifndef RULE_RESUME /* A daemon's successor goes on from each rank's position. */
#define RULE_RESUME 1
#endif
#ifndef RULE_RESHIP /* It gets again whatever its ranks have not collected. */
#define RULE_RESHIP 1
#endif

#define DONE 31
#define AT(e, step) ((e) * 32 + (step))
#define P(k) (3 * (k) + 1)
#define R(k) (3 * (k) + 2)
#define C(k) ((k) -> 3 * (k) + 6 : 3)
#define CHUNK(step) ((step) % 3 -> (step) / 3 : ((step) > 6 -> (step) / 3 - 2 : 0))
#define SLOT(r, e) ((r) * DEPTH + (e) % DEPTH)
#define CELL(r, e, k) (2 * SLOT(r, e) + (k) % 2)
#define ROW(e, k) (generation * 64 + (e) * 4 + (k))
#define WITHOUT_1 128 /* On a relay's sum. */
#define NODE(r) ((r) / 2)

byte position[3 * DEPTH], ring[6 * DEPTH], sums[2 * DEPTH];
byte landed[3 * DEPTH], mirror[6 * DEPTH]; /* By source, on the other node. */
byte acknowledged[2 * DEPTH];              /* By node, as the other one has heard. */
byte large[EPOCHS + 1];                    /* The rank that has later chunks, or 3. */
byte last[3];                              /* The last chunk, as its collect found it. */
byte published[3], collected[3];           /* The second has a bit for each epoch. */
byte call[3], step[3];                     /* The epoch that it works on, and its next step. */
byte lacks[3], masked_from[2];             /* Bits by source. By node: the first epoch. */
bit working[3], wrong[3], readmits[3], stopped, restarted, generation;
hidden byte s, e, k, t;

#define MASKED(r, x) ((x) == VICTIM && masked_from[NODE(r)])
#define LOST(r, x) (MASKED(r, x) && call[r] >= masked_from[NODE(r)])
#define IS_NEAR(r, x) (NODE(r) == NODE(x))
#define SEEN(r, x) (IS_NEAR(r, x) -> position[SLOT(x, call[r])] : landed[SLOT(x, call[r])])
#define HAS_COME(r, x, at) (SEEN(r, x) >= AT(call[r], at) || LOST(r, x))
#define HAS_READ(r, x, at) \
    ((IS_NEAR(r, x) -> position[SLOT(x, call[r])] : acknowledged[SLOT(NODE(x), call[r])]) >= (at) || \
     (IS_NEAR(r, x) && MASKED(r, x) && RULE_MASK_FREES))
#define ALL(test, r, at) (test(r, 0, at) && test(r, 1, at) && test(r, 2, at))
#define K(r) CHUNK(step[r])
#define HAS_ROOM(r) \
    (K(r) >= 2 -> (!RULE_ROOM || ALL(HAS_READ, r, AT(call[r], C(K(r) - 2)))) : \
     (K(r) || call[r] <= DEPTH || !RULE_SLOT || ALL(HAS_READ, r, AT(call[r] - DEPTH, DONE))))
#define RELAYS(r) (RELAY && (r) < 2)
#define MAY_BEGIN(r) \
    (step[r] % 3 == 1 -> HAS_ROOM(r) : \
     (step[r] % 3 == 2 -> (!RULE_RELAY_WAITS || HAS_COME(r, 1 - (r), P(K(r)))) : \
      (ALL(HAS_COME, r, R(K(r))) && (RULE_INTERLEAVE || K(r) == 0 || \
                                     position[SLOT(r, call[r])] >= AT(call[r], P(last[r]))))))
#define RUNS(r) (!((r) == VICTIM && stopped) && !readmits[r])
#define IS_OPEN(r, x) ((x) <= published[r] && !(collected[r] >> (x) & 1))
#define ALL_COLLECTED(r) (collected[r] == (2 << published[r]) - 2)
#define SENDS(x, epoch, chunk) (!(chunk) || large[epoch] == (x) || (RELAY && large[epoch] < 3))

/* Notes in wrong[r] if what it reads is not that chunk, or lacks a term that it does not report. */
inline read(r)
{
    for (s : 0 .. 2) {
        t = (IS_NEAR(r, s) -> ring[CELL(s, call[r], K(r))] : mirror[CELL(s, call[r], K(r))]);
        if
        :: RELAY && r == 2 && s == 0 && !(lacks[r] & 1) && SENDS(s, call[r], K(r)) ->
            wrong[r] = wrong[r] || t % WITHOUT_1 != ROW(call[r], K(r)) ||
                       (!RULE_RELAY_TELLS && t >= WITHOUT_1 && !(lacks[r] & 2))
        :: !(RELAY && r == 2 && s < 2) && !(lacks[r] >> s & 1) && SENDS(s, call[r], K(r)) ->
            wrong[r] = wrong[r] || t != ROW(call[r], K(r))
        :: else
        fi
    }
    skip
}

inline begin_step(r)
{
    working[r] = 1;
    lacks[r] = (LOST(r, VICTIM) -> 1 << VICTIM : 0);
    if
    :: step[r] % 3 == 1 -> ring[CELL(r, call[r], K(r))] = ROW(call[r], K(r))
    :: step[r] % 3 == 2 && r == 0 ->
        sums[CELL(0, call[r], K(r))] =
            (lacks[r] & 2 -> ROW(call[r], K(r)) + WITHOUT_1 : ring[CELL(1, call[r], K(r))])
    :: step[r] % 3 == 0 -> read(r)
    :: else
    fi
}

/* As xpd_step_reached(). */
inline end_step(r)
{
    if
    :: step[r] % 3 == 0 ->
        read(r);
        assert(!wrong[r] || (RULE_RECHECK && MASKED(r, r)))
    :: else
    fi;
    if
    :: step[r] == C(0) ->
        t = large[call[r]];
        last[r] = (t < 3 && (RELAY || !(lacks[r] >> t & 1)) -> LATER : 0)
    :: else
    fi;
    t = step[r] + (step[r] % 3 == 1 && !RELAYS(r));
    t = t + (t == R(1));
    t = (t % 3 == 0 && t / 3 > last[r] -> t + 2 : t);
    t = (step[r] >= C(last[r]) -> DONE : t);
    position[SLOT(r, call[r])] = AT(call[r], t);
    if
    :: step[r] == P(0) -> published[r] = call[r]; call[r] = 0; step[r] = 0
    :: t == DONE -> collected[r] = collected[r] | 1 << call[r]; call[r] = 0; step[r] = 0; last[r] = 0
    :: else -> step[r] = t + 1
    fi;
    working[r] = 0; wrong[r] = 0; lacks[r] = 0
}

#define COLLECT(r, x) \
    d_step { RUNS(r) && !call[r] && IS_OPEN(r, x) && \
             (!RULE_IN_ORDER || (x) == 1 || !IS_OPEN(r, (x) - 1)) -> \
             call[r] = (x); step[r] = position[SLOT(r, x)] % 32 + 1 }

proctype Rank(byte r)
{
end:
    do
    :: d_step { RUNS(r) && !call[r] && published[r] < EPOCHS &&
                (published[r] < DEPTH || !IS_OPEN(r, published[r] + 1 - DEPTH)) ->
                call[r] = published[r] + 1; step[r] = P(0) }
    :: COLLECT(r, 1)
    :: COLLECT(r, 2)
    :: COLLECT(r, 3)
    :: d_step { RUNS(r) && call[r] && !working[r] && !MASKED(r, r) && MAY_BEGIN(r) -> begin_step(r) }
    :: d_step { RUNS(r) && working[r] -> end_step(r) }
    :: d_step { READMIT && !generation && RUNS(r) && r != VICTIM && !call[r] &&
                published[r] == EPOCHS && (!RULE_QUIET || ALL_COLLECTED(r)) -> readmits[r] = 1 }
    od
}

/* The next chunk of a source's slot that is to land, and its epoch. */
#define SHIPPING(i) (landed[i] % 32 == DONE || !landed[i])
#define NEXT_EPOCH(i) (landed[i] -> landed[i] / 32 + SHIPPING(i) * DEPTH : ((i) % DEPTH -> (i) % DEPTH : DEPTH))
#define NEXT_CHUNK(i) (SHIPPING(i) -> 0 : CHUNK(landed[i] % 32) + 1)
#define LEAST(a, b) ((a) < (b) -> (a) : (b))
#define UNMASKED(x, slot) (MASKED(0, x) -> 255 : position[(x) * DEPTH + (slot)])
#define READ_BY(node, slot) (node -> position[2 * DEPTH + (slot)] : LEAST(UNMASKED(0, slot), UNMASKED(1, slot)))

/* One for each source and slot. */
proctype Shipper(byte i)
{
end:
    do
    :: d_step { position[i] >= AT(NEXT_EPOCH(i), R(NEXT_CHUNK(i))) &&
                !(MASKED(0, i / DEPTH) && NEXT_EPOCH(i) >= masked_from[0]) ->
                e = NEXT_EPOCH(i); k = NEXT_CHUNK(i); s = i / DEPTH;
                mirror[CELL(s, e, k)] = (RELAY && s == 0 -> sums[CELL(0, e, k)] : ring[CELL(s, e, k)]);
                t = (SENDS(s, e, 1) -> LATER : 0);
                landed[i] = AT(e, (k < t -> R(k) : DONE)) }
    :: d_step { i < 2 * DEPTH && acknowledged[i] < READ_BY(i / DEPTH, i % DEPTH) ->
                acknowledged[i] = READ_BY(i / DEPTH, i % DEPTH) }
    od
}

inline choose_large()
{
    for (x : 1 .. EPOCHS) {
        if
        :: LATER -> large[x] = 0
        :: LATER -> large[x] = 1
        :: LATER -> large[x] = 2
        :: large[x] = 3
        fi
    }
    x = 0
}

proctype Daemons()
{
    byte x;
end:
    do
    :: d_step { VICTIM < 3 && !masked_from[0] && !generation ->
                t = published[VICTIM % 3] + 1;
                for (s : 1 .. EPOCHS) {
                    t = (RULE_OWED && IS_OPEN(VICTIM % 3, s) && s < t -> s : t)
                };
                masked_from[0] = t }
    :: d_step { masked_from[0] && !masked_from[1] -> masked_from[1] = masked_from[0] }
    :: d_step { masked_from[0] && !stopped -> stopped = 1 }
    :: d_step { RESTART && !restarted ->
                restarted = 1;
                for (s : 0 .. 1) { /* A step that was cut short is taken again. */
                    working[s] = 0; wrong[s] = 0; lacks[s] = 0;
                    step[s] = (!RULE_RESUME && step[s] > C(0) -> C(0) : step[s])
                };
                for (s : 0 .. DEPTH - 1) { /* Its mirrors go with it. */
                    t = READ_BY(0, s); e = t / 32; k = CHUNK(t % 32);
                    if
                    :: !RULE_RESHIP
                    :: RULE_RESHIP && (!t || t % 32 == DONE) -> landed[2 * DEPTH + s] = t
                    :: RULE_RESHIP && t && t % 32 < C(0) ->
                        landed[2 * DEPTH + s] = (e > DEPTH -> AT(e - DEPTH, DONE) : 0)
                    :: else ->
                        k = (t % 32 < C(1) -> 0 : t % 32 / 3 - 2);
                        landed[2 * DEPTH + s] = AT(e, (SENDS(2, e, 1) && k < LATER -> R(k) : DONE))
                    fi;
                    mirror[4 * DEPTH + 2 * s] = 0; mirror[4 * DEPTH + 2 * s + 1] = 0
                };
                skip }
    :: atomic { readmits[(VICTIM == 0)] && readmits[2] && stopped && masked_from[1] ->
                d_step {
                    generation = 1; stopped = 0;
                    for (s : 0 .. 3 * DEPTH - 1) {
                        position[s] = position[s] * !RULE_FRESH; landed[s] = landed[s] * !RULE_FRESH;
                        acknowledged[s % (2 * DEPTH)] = acknowledged[s % (2 * DEPTH)] * !RULE_FRESH;
                        ring[2 * s] = 0; ring[2 * s + 1] = 0; mirror[2 * s] = 0; mirror[2 * s + 1] = 0;
                        sums[s % (2 * DEPTH)] = 0; masked_from[s % 2] = 0;
                        t = s % 3;
                        published[t] = 0; collected[t] = 0; call[t] = 0; step[t] = 0; last[t] = 0;
                        working[t] = 0; wrong[t] = 0; lacks[t] = 0; readmits[t] = 0
                    };
                    skip
                };
                choose_large() }
    od
}

init
{
    byte x;
    atomic {
        choose_large();
        for (x : 0 .. 2) { run Rank(x) };
        for (x : 0 .. 3 * DEPTH - 1) { run Shipper(x) };
        run Daemons()
    };
    timeout;
    assert(!READMIT || generation);
    for (x : 0 .. 2) {
        assert(MASKED(0, x) || (published[x] == EPOCHS && ALL_COLLECTED(x)))
    }
}
