"""One rank's dispatch or combine: its arrays, its calls, and its check against the reference."""

from ctypes import addressof, byref, c_int32, c_uint64

import numpy as np

from expertd import CapacityError
from expertd._native import CombineIn, CombineOut, DispatchIn, DispatchOut, check, lib
from harness.arrays import assert_same_bits, read
from harness.formats import by_row, ceil_div
from harness.reference import DTYPES, FORMATS, LAYOUTS, SCALE_ORDERS

ID_TYPES = ("int32", "int64")


class Operation:
    def __init__(self, group, traffic, memory):
        self.group, self.traffic, self.rank = group, traffic, group.rank
        self.memory, self.stream = memory, group.device.stream
        self.operation = c_uint64()
        self.outputs = {}

    def _input(self, dimensions, dtype):
        # With no guards, a sanitizer sees any read past the end.
        return self.group.array(dimensions, dtype, self.memory, guard=0)

    def _output(self, name, dimensions, dtype, memory=None):
        self.outputs[name] = self.group.array(dimensions, dtype, memory or self.memory)
        return self.outputs[name].address

    def _poison(self):
        for array in self.outputs.values():
            array.poison()

    def verify(self):
        """Waits, checks every defined output and returns them by name."""
        self.group.wait()
        result = self.result()
        try:
            self._compare(result)
        except AssertionError as error:
            raise AssertionError(f"{error}\nin {self}") from None
        return result


class Dispatch(Operation):
    """`strides` are those of prequantised scales. `optional` asks for the optional outputs.

    With `barred`, empty choices name experts on ranks that in_rank leaves out.
    """

    def __init__(
        self,
        group,
        traffic,
        memory=None,
        id_type="int32",
        strides=None,
        repeat=None,
        optional=True,
        barred=False,
        all_counts=False,
        in_place=False,
    ):
        super().__init__(group, traffic, memory)
        self.handle, self.strides = c_uint64(), strides
        shape, tokens = traffic.shape, traffic.tokens(self.rank)
        self.input, self.inputs = DispatchIn(), {}
        self.input.tokens, self.input.format = tokens, FORMATS.index(traffic.format)
        self.input.id_type = ID_TYPES.index(id_type)
        row_type = np.uint8 if traffic.format == "prequantised" else DTYPES[shape.dtype]
        self.inputs["rows"] = self._input((tokens, shape.hidden), row_type)
        if traffic.format == "prequantised":
            self.input.scale_words = traffic.scale_words
            self.input.scale_token_stride, self.input.scale_word_stride = strides or (0, 0)
            self.inputs["scales"] = self._input(self._scale_places().max(initial=-1) + 1, np.uint32)
        if traffic.format == "nvfp4":
            self.inputs["global_scale"] = self._input(1, np.float32)
        if traffic.extra_bytes:
            self.input.extra_bytes = traffic.extra_bytes
            self.inputs["extra"] = self._input((tokens, traffic.extra_bytes), np.uint8)
        if group.stated:
            self.input.shape = addressof(group.stated)
        if repeat:
            self.input.repeat = repeat.handle.value
        else:
            self.inputs["ids"] = self._input((tokens, shape.top_k), id_type)
            if traffic.weighted:
                self.inputs["weights"] = self._input((tokens, shape.top_k), np.float32)
            if barred:
                self.inputs["in_rank"] = self._input((tokens, shape.ranks), np.uint8)
        for name, array in self.inputs.items():
            setattr(self.input, name, array.address)
        self._make_output(optional, in_place)
        if all_counts:
            self.output.all_counts = self._output("all_counts", (shape.ranks,) * 2, np.int32)
        self.load(traffic)

    def __str__(self):
        traffic = self.traffic
        return (
            f"a {traffic.format} dispatch of {[len(ids) for ids in traffic.ids]} tokens "
            f"to {traffic.output(self.rank)}, {traffic.shape}"[:500]
        )

    def _scale_places(self):
        words, tokens = self.traffic.scale_words, self.traffic.tokens(self.rank)
        by_token, by_word = self.strides or (words, 1)
        return np.arange(tokens)[:, None] * by_token + np.arange(words) * by_word

    def _make_output(self, optional, in_place):
        traffic, shape = self.traffic, self.traffic.shape
        wanted, at = traffic.output(self.rank), traffic.arrivals(self.rank)
        out = self.output = DispatchOut()
        out.layout, out.capacity = LAYOUTS.index(wanted.layout), at.capacity
        out.alignment, out.scale_order = wanted.alignment, SCALE_ORDERS.index(wanted.scale_order)
        out.id_type, out.in_place = ID_TYPES.index(wanted.id_type), in_place
        plain, (width, words) = traffic.format == "plain", traffic.widths
        arrays = {"rows": ((at.rows, width), DTYPES[shape.dtype] if plain else np.uint8)}
        if not plain:
            tile = 128 if wanted.scale_order == "swizzled" else 1
            rows = at.rows and at.rows // at.capacity * ceil_div(at.capacity, tile) * tile
            arrays["scales"] = ((rows, words), np.uint32)
        if traffic.extra_bytes:
            arrays["extra"] = ((at.rows, traffic.extra_bytes), np.uint8)
        if optional:
            arrays["counts"] = (len(at.experts), np.int32)
            arrays["source_counts"] = (shape.ranks, np.int32)
            arrays["sources"] = (at.rows, np.int32)
            if wanted.layout == "by_token":
                arrays["weights"] = ((at.rows, shape.top_k), np.float32)
                arrays["ids"] = ((at.rows, shape.top_k), wanted.id_type)
            else:
                arrays["weights"] = (at.rows, np.float32)
                arrays["offsets"] = (len(at.experts), np.int32)
        for name, (dimensions, dtype) in arrays.items():
            memory = "area" if in_place and name == "rows" else None
            setattr(out, name, self._output(name, dimensions, dtype, memory))

    def load(self, traffic):
        """Puts traffic of the same sizes in the same arrays, and poisons the outputs."""
        self.traffic = traffic
        values = {
            "rows": traffic.rows(self.rank),
            "extra": traffic.extra(self.rank),
            "ids": traffic.ids[self.rank],
            "weights": traffic.weights[self.rank],
            "global_scale": [traffic.global_scale],
        }
        if traffic.format == "prequantised":
            values["rows"], scales = traffic.sent(self.rank)
            values["scales"] = np.zeros(self.inputs["scales"].dimensions, np.uint32)
            values["scales"][self._scale_places()] = scales
        if "in_rank" in self.inputs:
            ids, shape = values["ids"], traffic.shape
            homes = np.where(ids >= 0, shape.homes[ids], -1)
            values["in_rank"] = flags = (homes[:, :, None] == np.arange(shape.ranks)).any(1)
            others = np.random.default_rng(0).integers(shape.experts, size=ids.shape)
            goes = np.take_along_axis(flags, shape.homes[others], 1)
            values["ids"] = np.where((ids < 0) & ~goes, others, ids)
        for name, array in self.inputs.items():
            array.write(values[name])
        self._poison()

    def run(self):
        arguments = byref(self.input), byref(self.output), self.stream, byref(self.handle)
        check(lib.xpd_dispatch(self.group.pointer, *arguments))
        return self

    def publish(self):
        arguments = byref(self.input), self.stream, byref(self.handle), byref(self.operation)
        check(lib.xpd_dispatch_publish(self.group.pointer, *arguments))
        return self

    def collect(self, stream=None):
        arguments = self.operation, byref(self.output), stream or self.stream
        check(lib.xpd_dispatch_collect(self.group.pointer, *arguments))
        return self

    def verify_counts(self):
        at = self.traffic.arrivals(self.rank)
        counts, tokens = (c_int32 * (len(at.experts) + 1))(), c_int32(-7)
        counts[:] = [-7] * len(counts)
        arguments = self.operation, self.stream, counts, byref(tokens)
        check(lib.xpd_dispatch_counts(self.group.pointer, *arguments))
        assert_same_bits("the early counts and their guard", np.array(counts), [*at.counts, -7])
        assert tokens.value == at.tokens, f"{tokens.value} tokens were counted, not {at.tokens}"
        return self

    def release(self):
        check(lib.xpd_handle_release(self.group.pointer, self.handle))

    def result(self):
        """The outputs. Rows, scales and sources are listed by choice, leaving out the undefined."""
        wanted, at = self.traffic.output(self.rank), self.traffic.arrivals(self.rank)
        got = read(self.group.device, self.outputs)
        if "scales" in got and got["scales"].size:
            got["scales"] = by_row(
                got["scales"], wanted.scale_order, at.rows // at.capacity, at.capacity
            )
        listed = ["rows", "scales", "extra", "sources"] + ["weights"] * (
            wanted.layout != "by_token"
        )
        for name in got.keys() & listed:
            got[name] = got[name][at.row[at.kept]]
        return got

    def _compare(self, got):
        traffic, at = self.traffic, self.traffic.arrivals(self.rank)
        rows, scales = zip(*map(traffic.sent, range(traffic.shape.ranks)), strict=True)
        expected = {
            "source_counts": at.source_counts,
            "counts": at.kept_counts,
            "offsets": at.offsets,
            "sources": at.origin[at.kept],
            "weights": at.weight[at.kept],
            "scales": traffic.gather(scales, at)[at.kept],
            "rows": traffic.gather(rows, at)[at.kept],
        }
        if "all_counts" in got:
            columns = [traffic.arrivals(r).source_counts for r in range(traffic.shape.ranks)]
            expected["all_counts"] = np.stack(columns, 1)
        if traffic.extra_bytes:
            extras = list(map(traffic.extra, range(traffic.shape.ranks)))
            expected["extra"] = traffic.gather(extras, at)[at.kept]
        if traffic.output(self.rank).layout == "by_token":
            places = at.row[at.kept], at.choice[at.kept]
            expected["counts"] = at.counts
            expected["ids"] = np.full((at.rows, traffic.shape.top_k), -1)
            expected["ids"][places] = at.local[at.kept]
            expected["weights"] = np.zeros((at.rows, traffic.shape.top_k), np.float32)
            expected["weights"][places] = at.weight[at.kept]
        for name, values in expected.items():
            if name in got:
                assert_same_bits(name, got[name], values)


class Combine(Operation):
    """Identity experts hand over the dispatch's own output; others' rows are the reference's.

    With `extra`, that many columns of the rows go as side data too.
    """

    def __init__(
        self, dispatch, unfolded=False, biases=0, memory=None, in_place=False, extra=0, fp8=False
    ):
        super().__init__(dispatch.group, dispatch.traffic, memory)
        self.dispatch, self.unfolded, self.fp8 = dispatch, unfolded, fp8
        shape, tokens = self.traffic.shape, self.traffic.tokens(self.rank)
        dtype, size = DTYPES[shape.dtype], (tokens, shape.hidden)
        self.rows = dispatch.outputs["rows"]
        dimensions = self.rows.dimensions[0], shape.hidden
        if in_place:
            self.rows = self.group.array(dimensions, dtype, "area", guard=0)
        elif not self.traffic.identity:
            self.rows = self._input(dimensions, dtype)
        self.weights = self._input((tokens * unfolded, shape.top_k), np.float32)
        self.biases = [self._input(size, dtype) for _ in range(biases)]
        self.input, self.output = CombineIn(), CombineOut()
        self.input.rows, self.input.unfolded = self.rows.address, int(unfolded)
        self.input.in_place, self.input.format = in_place, int(fp8)
        self.output.rows = self._output("combined rows", size, dtype)
        early = shape.folded_nodes or self.rank % 2  # Either struct will do for the others.
        (self.input if early else self.output).weights = self.weights.address
        self.extra = extra and self._input((self.rows.dimensions[0], extra), np.float32)
        if extra:
            self.input.extra, self.input.extra_bytes = self.extra.address, 4 * extra
            self.output.extra = self._output("combined extra", (tokens, extra), np.float32)
        # A single bias goes first on some ranks and second on others.
        for i, bias in enumerate(self.biases):
            self.output.bias[self.rank % 2 if biases == 1 else i] = bias.address
        self.load()

    def __str__(self):
        kind = "an unfolded" if self.unfolded else "a folded"
        return f"{kind} combine with {len(self.biases)} biases, of {self.dispatch}"

    def load(self):
        """Follows the dispatch's traffic, and poisons the output."""
        traffic = self.traffic = self.dispatch.traffic
        if not traffic.identity:
            self.rows.write(traffic.expert_rows(self.rank))
        if self.extra:
            columns = traffic.expert_rows(self.rank)[:, : self.extra.dimensions[1]]
            self.extra.write(columns.astype(np.float32))
        if self.unfolded:
            self.weights.write(traffic.weights[self.rank])
        for i, values in enumerate(traffic.biases(self.rank, len(self.biases))):
            self.biases[i].write(values)
        self._poison()

    def run(self):
        self.input.handle = self.dispatch.handle.value
        arguments = byref(self.input), byref(self.output), self.stream
        check(lib.xpd_combine(self.group.pointer, *arguments))
        return self

    def run_and_hear_of_drops(self):
        """A rank must be told exactly if rows of its tokens were dropped."""
        told = False
        try:
            self.run()
            self.group.wait()
        except CapacityError:
            told = True
        assert told == self.traffic.spoilt(self.rank).any()
        return self

    def publish(self):
        self.input.handle = self.dispatch.handle.value
        arguments = byref(self.input), self.stream, byref(self.operation)
        check(lib.xpd_combine_publish(self.group.pointer, *arguments))
        return self

    def collect(self, stream=None):
        arguments = self.operation, byref(self.output), stream or self.stream
        check(lib.xpd_combine_collect(self.group.pointer, *arguments))
        return self

    def result(self):
        return read(self.group.device, self.outputs)

    def _compare(self, result):
        self._compare_sums(result["combined rows"].astype(np.float64), len(self.biases), self.fp8)
        if self.extra:
            self._compare_sums(result["combined extra"], 0)

    def _compare_sums(self, got, biases, fp8=False):
        sums = self.traffic.combined(self.rank, self.unfolded, biases, fp8)
        exact, bound = (array[:, : got.shape[1]] for array in sums)
        wrong = ~(np.abs(got - exact) <= bound)
        spoilt = self.traffic.spoilt(self.rank)
        wrong[spoilt] = ~np.isnan(got[spoilt])
        if wrong.any():
            at = tuple(np.argwhere(wrong)[0].tolist())
            raise AssertionError(
                f"{wrong.sum()} of {got.shape} sums are wrong, in {wrong.any(axis=1).sum()} "
                f"tokens, first at {at}: {got[at]}, not {exact[at]} +- {bound[at]:.3g}; "
                f"its ids are {self.traffic.ids[self.rank][at[0]]}"
            )
