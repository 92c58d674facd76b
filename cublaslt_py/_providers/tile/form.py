"""The tile kernel's step, and what its types and scales mean for the kernel."""

from dataclasses import dataclass
from typing import NamedTuple

from ..._model.dtypes import BFLOAT16, E4M3, E5M2, FLOAT16, FP8, INT4, INT8, UINT4, DType
from ..._model.problem import GATES, Problem
from ..._model.scales import WHOLE, is_coarse, is_exact_in_16_bits
from ..._model.steps import ProviderStep, Routes
from ..._model.windows import Axis

_PTX_NAMES = {FLOAT16: "f16", BFLOAT16: "bf16", E4M3: "e4m3", E5M2: "e5m2", INT8: "s8"}
# Tensor cores keep about 14 bits of an FP8 sum, so a longer one goes on in float32. Other scaled
# sums stop here too, so that no setting changes their bits.
LONGEST_SPAN = 128
# The one setting in which the tokens can be wgmma's 64-row operand.
SWAPPED_TOKENS, SWAPPED_GROUPS, SWAPPED_TILES = 128, 2, 2


@dataclass(frozen=True, repr=False)
class Tile(ProviderStep):
    """The whole formula in one launch. Its two scales are the block ones."""

    axes: tuple[Axis, ...] = ()  # of windows: then a is (B, *pixels, C) and b (taps, N, C)

    @property
    def by_columns(self) -> bool:
        """Whether out and the addend are (B, windows, N), and out is dense along the windows."""
        return bool(self.axes and self.out.batch)

    def is_in_one_block(self, tiles: int) -> bool:
        """Of scales, for a group with so many of an expert's tiles. A gate has one in each half."""
        rows, halves = 64 * tiles, self.b.rows // self.out.columns
        aligned = halves == 1 or self.out.columns % (rows // 2) == 0
        return bool(
            self.routes and self.scale_b and self.scale_b.block[0] >= rows // halves and aligned
        )


class Form(NamedTuple):
    x: DType
    weights: DType
    span: int  # the part of K over which no scale or zero point changes
    scales_sums: bool  # each span's, in float32, rather than the weights
    scales_tokens: bool
    row_words: int  # what two weight rows' scales and zero points take for a span
    whole_zero: bool
    repeats: bool  # a stage whose weights would overflow float16, with parts of their scales
    gated: bool
    out_bytes: int
    routed: bool = False
    scatters: bool = False  # the rows of out
    gathers: bool = False  # and those of x
    may_swap: bool = False  # the roles of tokens and weights in wgmma
    windows: bool = False  # are the rows of x
    by_columns: bool = False  # out is written

    @staticmethod
    def of(step: Tile, problem: Problem) -> "Form":
        x, weights, scale, zero = step.a.dtype, step.b.dtype, step.scale_b, step.zero_b
        grids = filter(None, (step.scale_a, scale, zero and zero.array))
        result = (problem if step.routes else step).out.dtype  # of experts' sum, not its parts
        promotes = x in FP8 and problem.precision != "fast"
        whole_zero = bool(zero and zero.subtracts_exactly(weights, x))
        # A zero point's fraction, times a small scale, would underflow.
        in_float16 = scale and x is scale.values.dtype is result is FLOAT16
        in_float16 = in_float16 and (whole_zero or not zero)
        # Which weights are repeated together depends on the setting, and so would the bits.
        repeats = bool(in_float16) and weights in (INT4, UINT4)
        repeats = repeats and not (problem.batch_invariant or step.scale_a)
        may_round = repeats or is_coarse(x, result)
        scales_weights = weights.bits < x.bits and (
            may_round or is_exact_in_16_bits(step.b, scale, x, zero)
        )
        scales_sums = bool(promotes or step.scale_a or (scale and not scales_weights))
        span = min([LONGEST_SPAN if scales_sums else WHOLE, *(grid.block[1] for grid in grids)])
        words = (1 + scales_sums if scale else 0) + (2 - whole_zero if zero else 0)
        gated = step.terms.epilogue in GATES
        scaling = span, scales_sums, bool(step.scale_a), 4 if words == 3 else words, whole_zero
        routes = step.routes or Routes(0)
        routing = bool(step.routes), bool(routes.order), bool(routes.order) and not routes.copied
        is_plain = not problem.batch_invariant and x in FP8 and span == LONGEST_SPAN
        may_swap = bool(is_plain and step.scale_a and step.is_in_one_block(SWAPPED_TILES))
        out_bytes = step.out.dtype.bits // 8
        windows = bool(step.axes), step.by_columns
        return Form(x, weights, *scaling, repeats, gated, out_bytes, *routing, may_swap, *windows)

    @property
    def decodes(self) -> bool:
        return self.weights.bits < self.x.bits

    @property
    def line(self) -> int:
        """The part of K in 128 bytes of x, which the copy engine swizzles as one."""
        return 1024 // self.x.bits

    def wgmma(self, tokens: int, swapped: bool = False) -> str:
        """C++ for the instruction, which must name each of its registers."""
        count, x = tokens // 2, _PTX_NAMES[self.x]
        weights = x if self.decodes else _PTX_NAMES[self.weights]
        weights, x = (x, weights) if swapped else (weights, x)
        total, kind, options = ("s32", "r", "") if self.x is INT8 else ("f32", "f", ", 1, 1")
        if self.x.bits == 16:
            options += ", 0" if self.decodes else ", 0, 0"  # not transposed
        inputs = [f'"r"(a.pairs[{i}])' for i in range(4)] if self.decodes else ['"l"(a)']
        sums = ", ".join(f"%{i}" for i in range(count))
        a = ", ".join(f"%{count + 2 + i}" for i in range(len(inputs)))
        text = (
            f"{{ .reg .pred p; setp.ne.b32 p, %{count + 1}, 0; wgmma.mma_async.sync.aligned."
            f"m64n{tokens}k{256 // self.x.bits}.{total}.{weights}.{x} {{{sums}}}, "
            f"{f'{{{a}}}' if self.decodes else a}, %{count}, p{options}; }}"
        )
        outputs = ", ".join(f'"+{kind}"(sums[{i}])' for i in range(count))
        return (
            "template <class A>\n"
            f"__device__ void wgmma(Product (&sums)[{count}], const A& a, uint64 x, int adds) {{\n"
            f'  asm volatile("{text}" : {outputs} : "l"(x), "r"(adds), {", ".join(inputs)});\n}}'
        )
