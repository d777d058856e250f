/*
 * The lines of proto/lines.h, for spin. Rank 0 reads what rank 1 pushes, and the other way round.
 *
 * A rank's publishes and its collects all run side by side, as on many streams. A collect acknowledges
 * as soon as it has the flag, and only then reads. The check is that no line is overwritten before
 * it is read or taken for another epoch's, and that a masked rank counts whole or not at all.
 *
 * test_model.py gives the options. Each RULE is 1, and with 0 the check must fail.
 */
#ifndef EPOCHS
#define EPOCHS 3
#endif
#ifndef DEPTH
#define DEPTH 1
#endif
#ifndef MASKS /* Rank 1 may die at any point. */
#define MASKS 0
#endif

#ifndef RULE_TAG /* A reader waits for each line's tag, since the flag may overtake it. */
#define RULE_TAG 1
#endif
#ifndef RULE_TWO_REGIONS /* A slot's epochs take two regions in turn. */
#define RULE_TWO_REGIONS 1
#endif
#ifndef RULE_AFTER_READ /* A publish begins after the rank's last collect in that slot has ended. */
#define RULE_AFTER_READ 1
#endif
#ifndef RULE_FLAG_LAST /* Under the mask policy, the flag rises after the lines are out. */
#define RULE_FLAG_LAST 1
#endif

#define LINES 2
#define REGIONS (DEPTH * (1 + RULE_TWO_REGIONS))
#define TAG(source, epoch, line) tags[((source) * REGIONS + (epoch) % REGIONS) * LINES + (line)]
#define GONE(rank) (rank == 1 && dead)

byte tags[2 * REGIONS * LINES];
byte flagged[2]; /* By rank: the last epoch. */
#define FREED(rank, epoch) (epoch <= DEPTH || acknowledged[rank] >> (epoch - DEPTH) & 1)
short acknowledged[2], collected[2]; /* By rank: a bit for each epoch. */
bool dead;

inline push()
{
    for (line : 0 .. LINES - 1) {
        atomic { !GONE(rank) -> TAG(rank, epoch, line) = epoch }
    }
}

proctype publish(byte rank)
{
    byte epoch, line;
    for (epoch : 1 .. EPOCHS) {
        (FREED(1 - rank, epoch) || GONE(1 - rank)) && FREED(rank, epoch) &&
            (!RULE_AFTER_READ || epoch <= DEPTH || collected[rank] >> (epoch - DEPTH) & 1);
#if MASKS && RULE_FLAG_LAST
        push();
        atomic { !GONE(rank) -> flagged[rank] = epoch }
#else
        atomic { !GONE(rank) -> flagged[rank] = epoch }
        push();
#endif
    }
}

proctype collect(byte rank; byte epoch)
{
    byte line, source = 1 - rank;
    atomic {
        !GONE(rank) && flagged[rank] >= epoch && (flagged[source] >= epoch || GONE(source));
        acknowledged[rank] = acknowledged[rank] | 1 << epoch;
        line = (flagged[source] >= epoch -> 0 : LINES)
    }
    do
    :: atomic {
           line < LINES && (!RULE_TAG || TAG(source, epoch, line) >= epoch || GONE(source));
           assert(GONE(rank) || TAG(source, epoch, line) == epoch);
           line++
       }
    :: atomic { line == LINES -> collected[rank] = collected[rank] | 1 << epoch; break }
    od
}

#define ALL ((1 << EPOCHS + 1) - 2)

init
{
    byte epoch;
    atomic {
        run publish(0);
        run publish(1);
        for (epoch : 1 .. EPOCHS) {
            run collect(0, epoch);
            run collect(1, epoch)
        }
    }
    if
    :: MASKS -> dead = true
    :: skip
    fi;
    timeout;
    assert(collected[0] == ALL && (dead || collected[1] == ALL))
}
