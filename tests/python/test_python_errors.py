"""Bad arguments, failures, and ways to end a wait."""

import signal
import subprocess
import sys
import threading
import time
from collections import UserString
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from small_layer import TOKENS, identity, inputs, join, on_each_rank

import expertd
from expertd import _plan

X, IDS, WEIGHTS = inputs(0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(hidden=2**32 + 64), "hidden is 4294967360"),
        (dict(hidden=64.0), "hidden is 64.0"),
        (dict(top_k=33), "top_k is 33"),
        (dict(dtype=np.float64), "dtype is 'float64'"),
        (dict(device="tpu"), "device is 'tpu'"),
        (dict(name="a\0b"), "name .* NUL"),
        (dict(placement=[0, 0]), "placement has 2 entries"),
        (dict(timeout=0), "timeout is 0"),
        (dict(executor="fast"), "executor is 'fast'"),
        (dict(priority="urgent"), "priority is 'urgent'"),
    ],
)
def test_join_names_a_bad_argument(daemon, options, message):
    with pytest.raises(expertd.Error, match=message) as caught:
        join(daemon.socket, **options)
    assert isinstance(caught.value, ValueError)


def test_a_missing_daemon_is_named(tmp_path):
    with pytest.raises(expertd.NoDaemonError, match="none.sock") as caught:
        join(tmp_path / "none.sock")
    assert caught.value.status == "no_daemon"


BAD_DISPATCHES = [
    (dict(x=X.tolist()), "x is a list"),
    (dict(x=X.astype(np.float64)), "x has dtype float64"),
    (dict(x=X.astype(">f4")), "x has dtype >f4"),
    (dict(x=X[:, 1:]), r"x has shape \[96, 639\], but must be \[tokens, 640\]"),
    (dict(x=inputs(0, TOKENS + 1)[0]), "97 tokens, but max_tokens is 96"),
    (dict(ids=None), "ids is needed"),
    (dict(ids=IDS.astype(np.uint32)), "ids has dtype uint32"),
    (dict(ids=IDS[1:]), "ids has shape"),
    (dict(ids=np.full_like(IDS, 77)), "77"),
    (dict(weights=WEIGHTS.astype(np.float16)), "weights has dtype float16"),
    (dict(layout="by_rank"), "layout is 'by_rank'"),
    (dict(capacity=-1), "capacity is -1"),
    (dict(alignment=0), "alignment is 0"),
    (dict(alignment=2**30), "alignment is 1073741824"),
    (dict(alignment=8, layout="by_token"), "alignment is only for"),
    (dict(quantise="int4"), "quantise is 'int4'"),
    (dict(scales=WEIGHTS), "x has dtype float32, but must be float8_e4m3fn"),
    (dict(scale_order="column_major"), "scale_order needs rows with scales"),
    (dict(quantise="nvfp4"), "and global_scale go together"),
    (dict(quantise="fp8", global_scale=2.0), "and global_scale go together"),
    (dict(quantise="nvfp4", global_scale=0), "global_scale is 0, but must be above 0"),
    (dict(quantise="nvfp4", global_scale=np.nan), "global_scale is nan"),
    (dict(quantise="nvfp4", global_scale="2"), "global_scale .* a number or an array"),
    (dict(quantise="nvfp4", global_scale=[2.0]), "global_scale .* a number or an array"),
    (dict(quantise="nvfp4", global_scale=np.ones(2, np.float32)), "global_scale has shape"),
    (dict(quantise="nvfp4", global_scale=np.ones(1)), "global_scale has dtype float64"),
]


def test_a_refused_call_sends_nothing(daemon):
    def refuse(function, good, cases):
        for change, message in cases:
            for wait in (True, False):
                with pytest.raises(expertd.InvalidError, match=message):
                    function(**good | change, wait=wait)
                function.__self__.retry()

    def work(group):
        if group.rank == 0:
            refuse(group.dispatch, dict(x=X, ids=IDS, weights=WEIGHTS), BAD_DISPATCHES)
        batch = group.dispatch(X, IDS, WEIGHTS)
        released = group.dispatch(X, IDS)
        released.release()
        bad_combines = [
            (dict(y=batch.rows[1:]), "y has shape"),
            (dict(batch=None), "batch is a NoneType"),
            (dict(batch=released), "batch has been released"),
            (dict(weights=WEIGHTS), "weights came with the dispatch"),
            (dict(bias=(X, X, X)), "bias has 3 items"),
            (dict(bias=X[0]), "bias has shape"),
            (dict(out=np.asfortranarray(X)), "out must be contiguous"),
            (dict(out=np.broadcast_to(X, X.shape)), "out is read-only"),
            (dict(out=X, bias=X), "out overlaps bias"),
        ]
        if group.rank == 0:
            refuse(group.combine, dict(y=batch.rows, batch=batch), bad_combines)
        assert_array_equal(group.combine(batch.rows, batch), identity(X, IDS, WEIGHTS))
        group.close()
        with pytest.raises(expertd.InvalidError, match="closed"):
            group.dispatch(X, IDS)

    on_each_rank(daemon.socket, work)


def test_what_only_resembles_an_earlier_call_is_still_refused(daemon):
    good = dict(x=X, ids=IDS, weights=WEIGHTS, layout="by_expert", alignment=1, capacity=256)
    resembling = [
        (dict(alignment=True), "alignment is True"),
        (dict(alignment=1.0), "alignment is 1.0"),
        (dict(capacity=256.0), "capacity is 256.0"),
        (dict(layout=UserString("by_expert")), "layout is 'by_expert'"),
        (dict(layout=["by_expert"]), r"layout is \['by_expert'\]"),
        (dict(scale_order={}), "scale_order is {}"),
        (dict(x=X[None]), "x has shape"),
        (dict(x=X[0]), "x has shape"),
    ]
    with join(daemon.socket) as group:
        for change, message in BAD_DISPATCHES + resembling:
            batch = group.dispatch(**good)
            with pytest.raises(expertd.InvalidError, match=message):
                group.dispatch(**good | change)
        assert_array_equal(group.combine(batch.rows, batch), identity(X, IDS, WEIGHTS))


def test_few_plans_are_kept_and_sizes_need_none(daemon):
    with join(daemon.socket) as group:
        first = group.dispatch(X[:1], IDS[:1], WEIGHTS[:1])
        made = _plan.find_plan.cache_info().misses
        for n in range(20):
            group.dispatch(X[:n], IDS[:n], capacity=2 * n)
        assert _plan.find_plan.cache_info().misses == made
        for alignment in range(2, _plan.MAX_PLANS + 10):
            group.dispatch(X[:0], IDS[:0], alignment=alignment)
        assert _plan.find_plan.cache_info().currsize == _plan.MAX_PLANS
        assert first.counts.sum() == (IDS[0] >= 0).sum()


def join_both(socket):
    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(lambda rank: join(socket, rank, 2), range(2)))


def test_a_group_that_becomes_garbage_leaves(daemon):
    groups = join_both(daemon.socket)
    with groups[0] as group:
        groups.clear()
        with pytest.raises(expertd.RankLostError, match="rank 1"):
            group.dispatch(X, IDS)
        with pytest.raises(expertd.RankLostError):
            group.check()


def test_close_ends_a_wait_on_another_thread(daemon):
    group, idle = join_both(daemon.socket)
    with idle, ThreadPoolExecutor(1) as threads:
        job = threads.submit(group.dispatch(X, IDS, wait=False).wait)
        while not group._member._inside and not job.done():
            time.sleep(0.01)
        group.close()
        assert isinstance(job.exception(), expertd.InterruptError | expertd.InvalidError)


def test_a_handler_s_exception_comes_out_of_the_wait_each_time(daemon):
    def handler(*_):
        raise LookupError("from the handler")

    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        for attempt in range(3):
            with pytest.raises(LookupError, match="from the handler"):
                main = threading.get_ident()
                threading.Timer(0.2, signal.pthread_kill, (main, signal.SIGUSR1)).start()
                join(daemon.socket, 0, 2, name=f"attempt-{attempt}")
    finally:
        signal.signal(signal.SIGUSR1, previous)


WAITER = """
import signal, sys
from small_layer import inputs, join
signal.signal(signal.SIGINT, signal.default_int_handler)
with join(sys.argv[1], 0, 2) as group:
    pending = group.dispatch(*inputs(0), wait=False)
    print("published", flush=True)
    pending.wait()
"""


@pytest.mark.parametrize("waiting_in", ["join", "dispatch"])
def test_ctrl_c_ends_a_wait(daemon, waiting_in):
    with subprocess.Popen(
        [sys.executable, "-c", WAITER, daemon.socket],
        cwd=Path(__file__).parent,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as child:
        if waiting_in == "join":
            while not daemon.status()["groups"] and child.poll() is None:
                time.sleep(0.02)
        else:
            peer = join(daemon.socket, 1, 2)
            assert child.stdout.readline() == "published\n"
            time.sleep(0.2)  # Makes it likely that the signal lands inside the library.
        child.send_signal(signal.SIGINT)
        errors = child.communicate()[1]
    assert errors.endswith("KeyboardInterrupt\n") and "ignored" not in errors, errors
    if waiting_in == "dispatch":
        with peer, pytest.raises(expertd.RankLostError):
            batch = peer.dispatch(X, IDS)
            peer.combine(batch.rows, batch)
