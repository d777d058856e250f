/*
 * The broker of server/pools/, for spin. One client asks a shard with two servers: 0 on its own
 * node, and 1 behind a pipe that can lose messages. Servers may die or be passed over, and the
 * client's daemon may be replaced.
 *
 * A request's rows are its number. The check is that the client gets each one's own answer, that
 * none is left waiting, and that one fails only if two servers have died holding it alone.
 *
 * test_model.py gives the options. Each RULE is 1, and with 0 the check must fail.
 */
#ifndef CALLS
#define CALLS 2
#endif
#ifndef DEATHS /* A dead server is replaced at once. */
#define DEATHS 0
#endif
#ifndef LOSSES
#define LOSSES 0
#endif
#ifndef PASSES /* Times that a server which is only slow is passed over. */
#define PASSES 0
#endif
#ifndef RESTART
#define RESTART 0
#endif

#ifndef RULE_ID /* A reply counts only for the request whose id it has. */
#define RULE_ID 1
#endif
#ifndef RULE_NEW_IDS /* A successor's ids are not its predecessor's. */
#define RULE_NEW_IDS 1
#endif
#ifndef RULE_REVIEW /* A request is offered again when its pipe has changed. */
#define RULE_REVIEW 1
#endif
#ifndef RULE_KEEP_REPLIES /* A reply waits for a link that is down, since that change is past. */
#define RULE_KEEP_REPLIES 1
#endif
#ifndef RULE_RELEASE_LAST /* The client's slot is released only after the answer's flag is up. */
#define RULE_RELEASE_LAST 1
#endif
#ifndef RULE_ALONE /* A death counts against a request only if no other was in its batch. */
#define RULE_ALONE 1
#endif

#ifndef RULE_ONE_WRITER /* While a local server's answer is copied to the mirror, no reply counts. */
#define RULE_ONE_WRITER 1
#endif

#define FAILED 255
mtype = { REQUEST, ANSWER, GONE, CRASHED };

/* The client's regions, which outlast a daemon. */
byte published, window, released, flag, mirror;
/* Its daemon. */
byte heard, last_id, id, rows, server, seen_pipe, crashes, landing;
bool open, offered, alone;
/* A server's queue has a request's id, its rows and `alone`. A reply has a kind before those. */
chan queue[2] = [4] of { byte, byte, bool };
chan replies = [6] of { mtype, byte, byte, bool };
byte pipe, deaths, losses, passes, restarts, died_alone[CALLS + 1];
bool way_back_down, finished;

proctype Client()
{
    do
    :: atomic { published < CALLS && released == published -> published++; window = published };
       atomic { flag == published ->
                assert(mirror == published || mirror == FAILED && died_alone[published] >= 2) }
    :: published == CALLS -> finished = true; break
    od
}

inline land(value)
{
    mirror = value; flag = heard; open = false; offered = false; crashes = 0; alone = false
}

proctype Daemon()
{
    mtype kind;
    byte its_id, value;
    bool was_alone;
    do
    :: d_step { heard < published ->
                heard = published;
                if
                :: released < heard && flag < heard -> last_id++; id = last_id; rows = window; open = true
                :: else
                fi }
    :: d_step { released < heard && (flag == heard || !RULE_RELEASE_LAST) -> released = heard }
    :: atomic { open && !offered && len(queue[0]) < 4 && len(queue[1]) < 4 ->
                if :: server = 0 :: server = 1 fi;
                queue[server] ! id, rows, alone; offered = true; seen_pipe = pipe }
    :: d_step { RULE_REVIEW && offered && server == 1 && seen_pipe != pipe -> offered = false }
    :: d_step { offered && passes < PASSES -> passes++; offered = false }
    :: atomic { !way_back_down && nempty(replies) ->
                replies ? kind, its_id, value, was_alone;
                if
                :: !open || RULE_ID && its_id != id || RULE_ONE_WRITER && landing
                :: else ->
                   if
                   :: kind == ANSWER -> land(value)
                   :: kind == CRASHED && (was_alone || !RULE_ALONE) && crashes == 1 -> land(FAILED)
                   :: else ->
                      crashes = crashes + (kind == CRASHED && (was_alone || !RULE_ALONE));
                      alone = alone || kind == CRASHED; offered = false
                   fi
                fi;
                kind = 0; its_id = 0; value = 0; was_alone = false }
    :: d_step { landing -> if :: open -> land(landing) :: else -> mirror = landing fi; landing = 0 }
    /* Its own server's queue ends with it, but the other node may still reply. */
    :: atomic { restarts < RESTART ->
                restarts++; heard = 0; open = false; offered = false; crashes = 0; alone = false;
                landing = 0;
                if :: !RULE_NEW_IDS -> last_id = 0 :: else fi;
                do :: nempty(queue[0]) -> queue[0] ? _, _, _ :: empty(queue[0]) -> break od }
    :: finished -> break
    od
}

inline reply(kind, value)
{
    if
    :: me == 1 && way_back_down && !RULE_KEEP_REPLIES
    :: else -> replies ! kind, its_id, value, is_alone
    fi
}

proctype Server(bit me)
{
    byte its_id, its_rows;
    bool is_alone;
    do
    :: atomic { nempty(queue[me]) ->
                queue[me] ? its_id, its_rows, is_alone;
                if :: skip :: is_alone = true fi }; /* Another client's request may join it. */
       atomic { if
                :: reply(ANSWER, its_rows)
                :: me == 0 && open && its_id == id && !landing -> landing = its_rows
                :: deaths < DEATHS ->
                   deaths++; died_alone[its_rows] = died_alone[its_rows] + is_alone;
                   reply(CRASHED, 0);
                   do
                   :: nempty(queue[me]) -> queue[me] ? its_id, its_rows, is_alone; reply(GONE, 0)
                   :: empty(queue[me]) -> break
                   od
                fi;
                its_id = 0; its_rows = 0; is_alone = false }
    :: finished -> break
    od
}

/* A link that breaks loses some of what it carried, and changes the pipe. It comes up later. */
proctype Link()
{
    do
    :: atomic { losses < LOSSES && !way_back_down ->
                losses++; pipe++; way_back_down = true;
                if :: nempty(queue[1]) -> queue[1] ? _, _, _ :: skip fi;
                if :: server == 1 && nempty(replies) -> replies ? _, _, _, _ :: skip fi }
    :: way_back_down -> way_back_down = false
    :: finished -> break
    od
}

init
{
    atomic { run Client(); run Daemon(); run Server(0); run Server(1); run Link() };
    timeout -> assert(finished)
}
