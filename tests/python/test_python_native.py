"""The ctypes declarations against the header."""

import ctypes
import re
import shutil
import subprocess
import sys

import pytest

import expertd
from expertd import _native, _packed
from harness.build import ROOT

HEADER = (ROOT / "include/expertd.h").read_text()
STRUCTS = {
    "xpd_config_t": _native.Config,
    "xpd_group_info_t": _native.GroupInfo,
    "xpd_call_shape_t": _native.CallShape,
    "xpd_dispatch_in_t": _native.DispatchIn,
    "xpd_dispatch_out_t": _native.DispatchOut,
    "xpd_combine_in_t": _native.CombineIn,
    "xpd_combine_out_t": _native.CombineOut,
    "xpd_all_reduce_t": _native.AllReduce,
    "xpd_transfer_t": _native.Transfer,
    "xpd_count_choices_t": _native.CountChoices,
    "xpd_exchange_t": _native.Exchange,
    "xpd_readmit_t": _native.Readmit,
    "xpd_pool_config_t": _native.PoolConfig,
    "xpd_taken_t": _native.Taken,
    "xpd_timing_t": _native.Timing,
}


@pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler")
def test_structs_and_constants_match_the_header():
    facts = [f"XPD_{k} == {v}" for k, v in vars(_native).items() if type(v) is int]
    for name, struct in STRUCTS.items():
        facts.append(f"sizeof({name}) == {ctypes.sizeof(struct)}")
        for field, kind in struct._fields_:
            facts.append(f"offsetof({name}, {field}) == {getattr(struct, field).offset}")
            facts.append(f"sizeof((({name} *)0)->{field}) == {ctypes.sizeof(kind)}")
    source = '#include "expertd.h"\n' + "".join(f'_Static_assert({f}, "{f}");\n' for f in facts)
    command = ["cc", "-fsyntax-only", f"-I{ROOT / 'include'}", "-xc", "-"]
    subprocess.run(command, input=source, text=True, check=True)


@pytest.mark.parametrize(
    "kind", ["DispatchIn", "DispatchOut", "CountChoices", "CombineIn", "CombineOut"]
)
def test_a_packer_puts_each_field_in_its_place(kind):
    struct = getattr(_native, kind)
    size, pack = _packed.packer(struct)
    values = range(1, 1 + sum(getattr(field, "_length_", 1) for _, field in struct._fields_))
    packed = struct.from_buffer_copy(pack(*values))
    fields = (getattr(packed, name) for name, _ in struct._fields_)
    assert [v for f in fields for v in (f if isinstance(f, ctypes.Array) else [f])] == [*values]
    assert size == ctypes.sizeof(struct)


def test_every_struct_of_the_header_is_compared():
    assert set(re.findall(r"^typedef struct \{.*?^\} (\w+);", HEADER, re.M | re.S)) == set(STRUCTS)


def test_every_function_is_declared_with_its_arguments():
    declared = re.findall(r"^\w[\w *]*?(xpd_\w+)\(([^)]*)\);", HEADER, re.MULTILINE)
    counts = {name: 0 if listed == "void" else listed.count(",") + 1 for name, listed in declared}
    assert counts == {name: len(types) - 1 for name, types in _native._PROTOTYPES.items()}


def test_every_status_has_its_own_public_exception():
    kinds = {type(_native.last_error(status)) for status in range(1, _native.ERR_UNANSWERED + 1)}
    assert len(kinds - {expertd.Error}) == _native.ERR_UNANSWERED
    assert all(getattr(expertd, kind.__name__) is kind for kind in kinds)


def test_torch_and_ml_dtypes_are_optional(daemon):
    code = """
import sys
import numpy as np
sys.modules["ml_dtypes"] = None
import expertd
with expertd.join("g", rank=0, ranks=1, experts=1, top_k=1, hidden=4, max_tokens=1,
                  dtype="float32", socket=sys.argv[1]) as group:
    x, ids = np.ones((1, 4), np.float32), np.zeros((1, 1), int)
    try:
        group.dispatch(x, ids, quantise="fp8")
    except expertd.UnsupportedError as error:
        print(error)
    assert group.dispatch(x, ids).rows.shape == (1, 4)
assert "torch" not in sys.modules
"""
    output = subprocess.check_output([sys.executable, "-c", code, daemon.socket], text=True)
    assert "pip install ml_dtypes" in output
