"""What every rank must receive and get back, computed in one process from the header's rules."""

import functools
from dataclasses import dataclass, field, replace

import ml_dtypes
import numpy as np

from harness.formats import ceil_div, quantise

DTYPES = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16, "float32": np.float32}
FORMATS = (
    "plain",
    "fp8",
    "fp8_pow2",
    "fp8_ue8m0",
    "prequantised",
    "fp8_per_token",
    "nvfp4",
    "mxfp8",
    "mxfp4",
)
QUANTISED = tuple(format for format in FORMATS if format not in ("plain", "prequantised"))
SCALE_ORDERS = ("row_major", "column_major", "swizzled")
LAYOUTS = ("by_expert", "by_expert_padded", "by_token")
BLOCK = 128


@dataclass(frozen=True)
class Shape:
    """The fields of a group that all its ranks share."""

    ranks: int = 4
    experts: int = 16
    top_k: int = 4
    hidden: int = 64
    max_tokens: int = 128
    dtype: str = "bfloat16"
    placement: tuple | None = None
    depth: int = 0
    folded_only: int = 0
    folded_nodes: tuple | None = None  # Each rank's node, in a group with node folding.

    @functools.cached_property
    def homes(self):
        """Each expert's rank."""
        if self.placement is not None:
            return np.array(self.placement)
        runs = np.array_split(np.arange(self.experts), self.ranks)
        return np.repeat(np.arange(self.ranks), [len(run) for run in runs])

    def local_experts(self, rank):
        return np.flatnonzero(self.homes == rank)

    def cast(self, values):
        with np.errstate(all="ignore"):
            return np.asarray(values, np.float32).astype(DTYPES[self.dtype])


@dataclass(frozen=True)
class Output:
    """How one rank wants its rows. Without a capacity it gets what it needs, plus `spare`."""

    layout: str = "by_expert"
    capacity: int | None = None
    spare: int = 0
    alignment: int = 0
    scale_order: str = "row_major"
    id_type: str = "int32"


class Arrivals:
    """The choices that reach one rank, by source, token and choice, and the row of each."""

    def __init__(self, traffic, rank):
        shape, output = traffic.shape, traffic.output(rank)
        self.experts = shape.local_experts(rank)
        ids, tokens = np.concatenate(traffic.ids), list(map(len, traffic.ids))
        found = among_all, self.choice = np.nonzero(np.isin(ids, self.experts))
        self.source = np.repeat(np.arange(shape.ranks), tokens)[among_all]
        self.token = among_all - (np.cumsum(tokens) - tokens)[self.source]
        self.expert, self.weight = ids[found], np.concatenate(traffic.weights)[found]
        if not traffic.weighted:
            self.weight = np.ones_like(self.weight)
        self.local = np.searchsorted(self.experts, self.expert)
        self.origin = self.source * shape.max_tokens + self.token
        origins, token_row = np.unique(self.origin, return_inverse=True)
        self.tokens = len(origins)
        self.source_counts = np.bincount(origins // shape.max_tokens, minlength=shape.ranks)
        self.counts = np.bincount(self.local, minlength=len(self.experts))

        order = np.argsort(self.local, kind="stable")
        number = np.empty_like(order)
        number[order] = np.arange(len(order))
        number -= (np.cumsum(self.counts) - self.counts)[self.local]
        alignment = max(output.alignment, 1)
        lengths = ceil_div(self.counts, alignment) * alignment
        starts = np.cumsum(lengths) - lengths
        place = {
            "by_expert": starts[self.local] + number,
            "by_expert_padded": number,
            "by_token": token_row,
        }[output.layout]

        self.needed = int(place.max(initial=-1)) + 1
        self.capacity = self.needed + output.spare if output.capacity is None else output.capacity
        self.kept = place < self.capacity
        self.kept_counts = np.bincount(self.local[self.kept], minlength=len(self.experts))
        if output.layout == "by_expert_padded":
            self.offsets = np.arange(len(self.experts)) * self.capacity
            self.row = self.offsets[self.local] + place
            self.rows = len(self.experts) * self.capacity
        else:
            self.offsets = np.minimum(starts, self.capacity)
            self.row = place
            self.rows = self.capacity


@dataclass
class Traffic:
    """One dispatch, as all ranks make it. Each rank derives the others' inputs from the seed."""

    shape: Shape
    seed: int
    ids: list
    weights: list
    weighted: bool = True  # Whether the dispatch takes the weights; an unfolded combine needs not.
    format: str = "plain"
    given_words: int = 1  # Scale words of prequantised rows.
    extra_bytes: int = 0
    outputs: tuple = (Output(),)  # Repeated over the ranks.
    values: object = None  # (rng, dimensions) -> floats, in place of the default rows.
    identity: bool = False  # Experts return their rows unchanged.
    _cache: dict = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def random(cls, shape, seed=0, tokens=8, empty=0.1, pool=None, **fields):
        """Choices are drawn from `pool` (default: all experts); a share `empty` of them is -1."""
        rng = np.random.default_rng([seed, 0])
        ids, weights = [], []
        for count in np.broadcast_to(tokens, shape.ranks):
            size = (count, shape.top_k)
            ids.append(rng.choice(shape.experts if pool is None else pool, size).astype(np.int64))
            weights.append(rng.uniform(-1, 1, size).astype(np.float32))
            unused = rng.random(size) < empty
            ids[-1][unused] = -1
            weights[-1][unused] = np.nan
        return cls(shape, seed, ids, weights, **fields)

    def but(self, **fields):
        return replace(self, **fields)

    def _once(self, key, compute):
        if key not in self._cache:
            self._cache[key] = compute()
        return self._cache[key]

    def tokens(self, rank):
        return len(self.ids[rank])

    def output(self, rank):
        return self.outputs[rank % len(self.outputs)]

    def arrivals(self, rank):
        return self._once(("arrivals", rank), lambda: Arrivals(self, rank))

    def _draw(self, rank, purpose):
        rng = np.random.default_rng([self.seed, purpose, rank])
        size = (self.tokens(rank), self.shape.hidden)
        if self.values:
            return self.shape.cast(self.values(rng, size))
        # Some blocks are zero, and some are below the floor of the FP8 scale.
        blocks = (size[0], ceil_div(size[1], BLOCK))
        scales = rng.choice([0, 1e-5, 0.03, 0.7, 1, 3], blocks, p=[0.03, 0.03] + [0.235] * 4)
        scales = np.repeat(scales.astype(np.float32), BLOCK, axis=1)[:, : size[1]]
        return self.shape.cast(rng.standard_normal(size, np.float32) * scales)

    def rows(self, rank):
        return self._once(("rows", rank), lambda: self._draw(rank, 1))

    def biases(self, rank, count):
        return [self._draw(rank, 2 + i) for i in range(count)]

    @property
    def global_scale(self):
        """For nvfp4. Some make scales saturate, and others underflow."""
        return np.float32([1, 211.7, 0.3, 5000][self.seed % 4])

    @property
    def widths(self):
        """The elements of a row as it arrives, and its scale words."""
        if self.format in ("plain", "prequantised"):
            return self.shape.hidden, self.given_words * (self.format != "plain")
        return tuple(a.shape[1] for a in quantise(np.zeros((0, self.shape.hidden)), self.format))

    @property
    def scale_words(self):
        return self.widths[1]

    def sent(self, rank):
        """The rows and scale words of a rank's tokens, as they must arrive."""
        tokens = self.tokens(rank)
        if self.format == "plain":
            return self.rows(rank), np.zeros((tokens, 0), np.uint32)
        if self.format != "prequantised":
            return self._once(
                ("sent", rank), lambda: quantise(self.rows(rank), self.format, self.global_scale)
            )
        rng = np.random.default_rng([self.seed, 4, rank])
        return (
            rng.integers(0, 2**8, (tokens, self.shape.hidden), np.uint8),
            rng.integers(0, 2**32, (tokens, self.given_words), np.uint32),
        )

    def extra(self, rank):
        rng = np.random.default_rng([self.seed, 5, rank])
        return rng.integers(0, 2**8, (self.tokens(rank), self.extra_bytes), np.uint8)

    def gather(self, by_rank, arrivals):
        """For each choice that arrives, its token's entry in arrays that are listed by source."""
        firsts = np.cumsum([0] + [len(array) for array in by_rank])
        return np.concatenate(by_rank)[firsts[arrivals.source] + arrivals.token]

    def expert(self, experts, rows):
        """Expert e multiplies by e + 1, wrapped so that float16 sums stay finite."""
        if self.identity:
            return rows
        with np.errstate(all="ignore"):
            factors = (experts % 19 + 1).astype(np.float32)
            return self.shape.cast(rows.astype(np.float32) * factors[:, None])

    def expert_rows(self, rank):
        """A rank's input to combine. Rows that no count covers are NaN."""
        at = self.arrivals(rank)
        inputs = self.gather([self.rows(s) for s in range(self.shape.ranks)], at)
        results, row = self.expert(at.expert, inputs)[at.kept], at.row[at.kept]
        rows = np.full((at.rows, self.shape.hidden), self.shape.cast(np.nan))
        if self.output(rank).layout != "by_token":
            rows[row] = results
            return rows
        sums = np.zeros((min(at.tokens, at.rows), self.shape.hidden))
        with np.errstate(all="ignore"):
            terms = results.astype(np.float64) * at.weight[at.kept, None]
            for k in range(self.shape.top_k):
                chosen = at.choice[at.kept] == k
                sums[row[chosen]] += terms[chosen]
        rows[: len(sums)] = self.shape.cast(sums)
        return rows

    def spoilt(self, rank):
        """For each of a rank's tokens, whether it has a bad id or a row that was dropped."""
        ids = self.ids[rank]
        spoilt = ((ids < -1) | (ids >= self.shape.experts)).any(axis=1)
        for at in map(self.arrivals, range(self.shape.ranks)):
            spoilt[at.token[(at.source == rank) & ~at.kept]] = True
        return spoilt

    def combined(self, rank, unfolded=False, biases=0, fp8=False):
        """
        A rank's combine in float64, and how far a correct result can be from it.

        With A the sum of the terms' magnitudes, each float32 addition errs by at most 2^-24 A, and
        a term passes through at most 2 top_k + 2 of them. Each rounding to the dtype errs by its
        unit roundoff times the value, or by half a subnormal step. A folded combine rounds once on
        each expert's rank, node folding once more on each node, and every combine at the end.
        With `fp8`, all but the last of those round again, as do an unfolded combine's rows.
        """
        shape, rows = self.shape, self.rows(rank)
        info = ml_dtypes.finfo(DTYPES[shape.dtype])
        unit, step = float(info.eps) / 2, float(info.smallest_subnormal)
        total, magnitude, bound = np.zeros((3, *rows.shape))
        nodes, node_sums, node_errors = shape.folded_nodes, {}, {}
        folds = not unfolded or nodes

        def packing(sums, error=0):
            """E4M3 errs by a sixteenth, or by half of its least step under the block's scale."""
            most = np.abs(sums) + error
            blocks = np.maximum.reduceat(most, range(0, shape.hidden, BLOCK), axis=1)
            scales = 2 * np.maximum(blocks, 1e-4).repeat(BLOCK, 1)[:, : shape.hidden] / 448
            return most / 16 + scales * 2.0**-10 + step / 2

        for bias in self.biases(rank, biases):
            total += bias.astype(np.float64)
            magnitude += np.abs(bias.astype(np.float64))
        for home in np.unique(
            shape.homes[self.ids[rank][np.isin(self.ids[rank], range(shape.experts))]]
        ):
            at, partial = self.arrivals(home), np.zeros(rows.shape)
            for k in range(shape.top_k):
                chosen = (at.source == rank) & (at.choice == k) & at.kept
                token = at.token[chosen]
                weight = self.weights[rank][token, k] if unfolded else at.weight[chosen]
                terms = self.expert(at.expert[chosen], rows[token]).astype(np.float64)
                if fp8 and not folds:
                    bound[token] += packing(terms) * np.abs(weight[:, None])
                terms *= weight[:, None]
                partial[token] += terms
                magnitude[token] += np.abs(terms)
            total += partial
            error = unit * np.abs(partial) + step / 2 if folds else 0
            error += packing(partial, error) if fp8 and folds else 0
            bound += error
            if nodes:
                node_sums[nodes[home]] = node_sums.get(nodes[home], 0) + partial
                node_errors[nodes[home]] = node_errors.get(nodes[home], 0) + error
        for node, node_sum in node_sums.items():
            error = unit * np.abs(node_sum) + step / 2
            bound += error + (packing(node_sum, error + node_errors[node]) if fp8 else 0)
        bound += (2 * shape.top_k + 3) * 2.0**-24 * magnitude
        bound += unit * np.abs(total) + step / 2
        # The factor covers the rounding of the errors themselves.
        return total, np.where(magnitude == 0, 0, bound * (1 + 4 * unit))
