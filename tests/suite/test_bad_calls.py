"""Bad input gets an error that names the cause. After a refusal the group goes on."""

import contextlib
import ctypes
from ctypes import byref, c_uint64, c_void_p

import pytest

from expertd._native import Config, DispatchIn, DispatchOut, GroupInfo, check, lib
from harness.operations import Combine, Dispatch
from harness.rank import fails, refused_by
from harness.reference import Output, Shape


@contextlib.contextmanager
def changed(struct, field, value):
    before = getattr(struct, field)
    setattr(struct, field, value)
    yield
    setattr(struct, field, before)


def test_a_config_past_a_limit_is_refused_with_the_numbers(team):
    def body(me):
        for field, value, *words in [
            ("ranks", 0),
            ("ranks", 1025, 1024),
            ("rank", -1),
            ("rank", 1),
            ("experts", 0),
            ("experts", 4097, 4096),
            ("top_k", 0),
            ("top_k", 33, 32),
            ("hidden", -8),
            ("hidden", 32769, 32768),
            ("max_tokens", 0),
            ("max_tokens", 65537, 65536),
            ("depth", -1),
            ("depth", 9, 8),
            ("dtype", 3),
            ("device", 2),
            ("executor", 3),
            ("on_failure", 7),
            ("priority", 3),
            ("sms", -1),
            ("timeout_ms", -1),
            ("join_timeout_ms", -1),
        ]:
            with fails("invalid", field, value, *words):
                me.join(Shape(1), **{field: value})
        with fails("invalid", "placement", "expert 2", "rank 5"):
            me.join(Shape(1, 3, placement=(0, 0, 5)))
        for name in (None, b"", b"n" * 128, b"two\nlines", b"\xff\xfe"):
            config = me.config(Shape(1))
            config.name = name
            with fails("invalid", "name"):
                me.join(config=config)
        me.join(Shape(1), name="é" * 63 + "n").round()

    team(1).run(body)


def test_a_bad_dispatch_is_refused_and_sends_nothing(team):
    def body(me):
        group = me.join(Shape(2))
        traffic = group.traffic(format="prequantised", given_words=2)
        dispatch, combine = group.prepare(traffic)
        given, out = dispatch.input, dispatch.output
        for struct, field, value, *words in [
            (given, "tokens", -1, -1),
            (given, "rows", None),
            (given, "ids", None),
            (given, "ids", given.ids + 1, "aligned"),
            (given, "weights", given.weights + 2, "aligned"),
            (given, "scales", None),
            (given, "scale_words", 17, 17, 16),
            (given, "scale_token_stride", -2, -2),
            (out, "layout", 3, 3),
            (out, "capacity", -1, -1),
            (out, "alignment", -4, -4),
            (out, "scale_order", 3, 3),
            (out, "id_type", 2, 2),
            (out, "rows", None),
            (out, "scales", None),
            (out, "counts", out.counts + 1, "aligned"),
        ] * me.rank:
            with changed(struct, field, value), refused_by(group, field, *words):
                dispatch.run()
        dispatch.run().verify()
        plain = Dispatch(group, traffic.but(format="plain"))
        with changed(plain.input, "format", 15), refused_by(group, "format", 15):
            plain.run()
        repeat = Dispatch(group, traffic, repeat=dispatch)
        for field, value in [
            ("ids", given.ids),
            ("weights", given.weights),
            ("tokens", 7),
        ] * me.rank:
            with changed(repeat.input, field, value), refused_by(group, field):
                repeat.run()
        combine.run().verify()

    team(2).run(body)


def test_a_bad_combine_is_refused_and_sends_nothing(team):
    def body(me):
        group = me.join(Shape(2))
        dispatch, combine = group.prepare(unfolded=True)
        dispatch.run()
        for struct, field, value in [
            (combine.input, "rows", None),
            (combine.input, "rows", combine.input.rows + 1),
            (combine.input, "unfolded", 0),
            (combine.output, "rows", None),
            (combine.input if combine.input.weights else combine.output, "weights", None),
        ] * me.rank:
            word = "weights" if field == "unfolded" else field
            with changed(struct, field, value), refused_by(group, word):
                combine.run()
        combine.run().verify()

    team(2).run(body)


@pytest.mark.parametrize(
    ("folded_only", "weighted", "layout", "cause"),
    [
        (0, True, "by_expert", "weights"),
        (0, False, "by_token", "by_token"),
        (1, False, "by_expert", "folded_only"),
    ],
)
def test_an_unfolded_combine_is_refused_where_it_cannot_work(
    team, folded_only, weighted, layout, cause
):
    def body(me):
        group = me.join(Shape(2, folded_only=folded_only))
        dispatch = Dispatch(group, group.traffic(weighted=weighted, outputs=[Output(layout)])).run()
        with refused_by(group, cause):
            Combine(dispatch, unfolded=True).run()
        Combine(dispatch).run().verify()

    team(2).run(body)


def test_null_arguments_are_refused(team):
    def body(me):
        group = me.join(Shape(1))
        dispatch, combine = group.prepare()
        given, out, stream = byref(dispatch.input), byref(dispatch.output), dispatch.stream
        result, pointer = byref(c_uint64()), byref(c_void_p())
        for function, *arguments in [
            (lib.xpd_join, None, pointer),
            (lib.xpd_join, byref(me.config(Shape(1), name="unused")), None),
            (lib.xpd_check, None),
            (lib.xpd_await_failure, None, 0),
            (lib.xpd_wait, None, stream),
            (lib.xpd_group_info, group.pointer, None),
            (lib.xpd_alloc, group.pointer, 64, None),
            (lib.xpd_dispatch, None, given, out, stream, result),
            (lib.xpd_dispatch, group.pointer, None, out, stream, result),
            (lib.xpd_dispatch, group.pointer, given, None, stream, result),
            (lib.xpd_dispatch, group.pointer, given, out, stream, None),
            (lib.xpd_dispatch_publish, group.pointer, given, stream, result, None),
            (lib.xpd_combine, group.pointer, None, byref(combine.output), stream),
        ]:
            with fails("invalid", "NULL"):
                check(function(*arguments))
        lib.xpd_leave(None)
        check(lib.xpd_free(None))
        group.round()

    team(1).run(body)


@pytest.mark.parametrize("depth", [1, 2, 8])
def test_publishing_past_the_depth_is_refused_until_the_oldest_is_collected(team, depth):
    def body(me):
        group = me.join(Shape(2, depth=depth))
        oldest, *others, extra = (Dispatch(group, group.traffic(i)) for i in range(depth + 1))
        for dispatch in [oldest, *others]:
            dispatch.publish()
        for dispatch in reversed(others):
            dispatch.collect()
        for call in (extra.publish, extra.run):
            with fails("busy"):
                call()
        oldest.collect()
        extra.run()
        for dispatch in [oldest, *others, extra]:
            dispatch.verify()

    team(2).run(body)


def test_an_operation_is_collected_once_and_as_its_own_kind(team):
    def body(me):
        dispatch, combine = me.join(Shape(2)).prepare()
        dispatch.publish()
        with refused_by(combine.group, status=("invalid", "busy")):
            combine.run()
        combine.operation.value = dispatch.operation.value
        with fails("invalid"):
            combine.collect()
        with changed(dispatch.output, "rows", None), fails("invalid", "rows"):
            dispatch.collect()
        dispatch.collect()
        for operation in (dispatch.operation.value, 0, 12345):
            dispatch.operation.value = operation
            for call in (dispatch.collect, dispatch.verify_counts):
                with fails("invalid", "operation"):
                    call()
        dispatch.verify()
        combine.run().verify()

    team(2).run(body)


@pytest.mark.parametrize(
    ("difference", "words"),
    [
        ("operation", ("dispatch", "combine")),
        ("format", ("plain", "fp8")),
        ("scale_words", ("3 scale words", "4 scale words")),
        ("handle", ("dispatch 1", "dispatch 2")),
        ("folding", ("folded", "unfolded")),
        ("repeat", ("repeat",)),
        ("tag", ("tag 7", "tag -8")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.sanitize
def test_ranks_that_disagree_on_an_operation_both_fail(team, difference, words):
    def body(me):
        group = me.join(Shape(2))
        traffic = group.traffic(weighted=False)
        first, second = (Dispatch(group, traffic).run() for _ in range(2))
        group.wait()
        opaque = traffic.but(format="prequantised", given_words=3 + me.rank)
        operation = {
            "operation": lambda: Combine(first) if me.rank else Dispatch(group, traffic),
            "format": lambda: Dispatch(group, traffic.but(format=("plain", "fp8")[me.rank])),
            "scale_words": lambda: Dispatch(group, opaque),
            "handle": lambda: Combine((first, second)[me.rank]),
            "folding": lambda: Combine(first, unfolded=me.rank == 1),
            "repeat": lambda: Dispatch(group, traffic, repeat=first if me.rank else None),
            "tag": lambda: Combine(first),
        }[difference]()
        operation.input.tag = (7, -8)[me.rank] if difference == "tag" else 0
        with fails("mismatch", "rank 0", "rank 1", *words):
            operation.run()
            group.wait()
        operation.result()  # Whatever the outputs hold, their guards must be whole.
        with fails("mismatch"):
            first.run()

    team(2).run(body)


def test_daemon_memory_is_zeroed_and_outlives_the_group(team):
    def body(me):
        group, size = me.join(Shape(1)), 100_001
        for _ in range(2):
            address = group.alloc(size)
            assert not me.device.read([(address, size)])[0].any()
            me.device.fill(address, 7, size)
            group.free(address)
        with fails("invalid"):
            check(lib.xpd_free(address))
        for too_much in (1 << 50, 2**64 - 1):
            with fails(("no_memory", "invalid"), too_much):
                group.alloc(too_much)
        group.round()
        address = group.alloc(size)
        me.device.fill(address, 9, size)
        group.leave()
        assert (me.device.read([(address, size)])[0] == 9).all()

    team(1).run(body)


@pytest.mark.without_mps  # It cannot give `sms`.
def test_a_shorter_struct_gets_defaults_for_the_fields_that_it_lacks(team):
    def body(me):
        config = me.config(Shape(2), depth=99, timeout_ms=-1)
        config.size = Config.depth.offset
        group = me.join(Shape(2), config=config)
        info = GroupInfo(sms=-7)
        info.size = GroupInfo.sms.offset
        check(lib.xpd_group_info(group.pointer, byref(info)))
        assert (info.depth, info.sms, info.failure) == (2, -7, None)

        dispatch, combine = group.prepare(optional=False)
        dispatch.input.size, dispatch.input.repeat = DispatchIn.repeat.offset, 12345
        dispatch.output.size, dispatch.output.counts = DispatchOut.counts.offset, 1
        with changed(dispatch.input, "size", 0), refused_by(group, "size"):
            dispatch.run()
        dispatch.run().verify()
        combine.run().verify()

    team(2).run(body)


def lengthen(struct):
    """Appends 64 zero bytes, as a later header would, and returns them."""
    size = struct.size
    ctypes.resize(struct, size + 64)
    struct.size += 64
    tail = (ctypes.c_ubyte * 64).from_address(ctypes.addressof(struct) + size)
    tail[:] = [0] * 64
    return tail


def test_a_longer_struct_is_taken_unless_it_sets_an_unknown_field(team):
    def body(me):
        config = me.config(Shape(2))
        lengthen(config)
        dispatch, combine = me.join(Shape(2), config=config).prepare()
        for operation in (dispatch, combine):
            for struct in (operation.input, operation.output):
                tail = lengthen(struct)
                tail[9] = 1
                with refused_by(operation.group, status=("unsupported", "invalid")):
                    operation.run()
                tail[9] = 0
            operation.run().verify()

    team(2).run(body)
