"""The way through cuBLASLt: pack what it cannot read, and finish what it cannot fuse."""

from dataclasses import replace

from ..._errors import NotSupportedError
from ..._model import dtypes
from ..._model.card import Card
from ..._model.dtypes import BFLOAT16, FLOAT32, FP8, HALVES, INT8, DType
from ..._model.problem import LONGEST_INT8_SUM, Problem, Terms
from ..._model.scales import Scale, Zero, is_coarse, is_exact_in_16_bits
from ..._model.steps import Finish, Pack, Recipe
from ..._model.strided import VECTOR_BYTES, Strided, ceil_div, round_up
from . import fp8, guards
from .layout import Gemm, accumulator, is_row_major

# Hopper, 16-bit types: what an unaligned kernel loses, and what it costs to align.
_SECONDS_LOST_PER_MULTIPLY = 16e-15
_SECONDS_PER_BYTE_COPIED = 0.6e-12
_SECONDS_PER_LAUNCH = 1.5e-6


class Route:
    def __init__(
        self,
        problem: Problem,
        card: Card,
        recipe: Recipe,
        *,
        fuses: bool = True,
        aligns: bool = False,
    ) -> None:
        self.problem, self.card, self.recipe, self.fuses = problem, card, recipe, fuses
        self.blocks = problem.block_scales
        if problem.batch_invariant and self.blocks[0] and 1 < self.blocks[0].block[0] < problem.m:
            raise NotSupportedError(
                "batch_invariant=True cannot be kept when a block of scale_a spans "
                f"{self.blocks[0].block[0]} rows. Give each row its own scales."
            )
        self.native_blocks = any(self.blocks) and fuses and fp8.takes_block_scales(problem, card)
        self.precision = problem.precision
        self.dequantized = self._dequantized_type()
        self.dtype = self.dequantized or problem.a.dtype
        self.is_8_bit = self.dtype.bits == 8  # these need K-major operands and padded sizes
        must_align = self.is_8_bit or aligns or problem.batch_invariant
        self.alignment = VECTOR_BYTES if must_align or self._aligning_pays() else 1
        self.m_may_be_dense = not (
            self.is_8_bit
            or problem.batch_invariant
            or problem.m * self.dtype.itemsize % self.alignment
        )

    def add_steps(self) -> None:
        problem, recipe = self.problem, self.recipe
        dtype, fused, rest = self._split_formula()
        m, n, k = self._extents(dtype)
        scales = (None, None) if self.native_blocks else self.blocks
        # b's copy comes first, so that it stays in one place while rows are taken in parts.
        b = self._operand(problem.b, scales[1], (n, k), self.is_8_bit, problem.zero_b)
        a = self._operand(problem.a, scales[0], (m, k), not self.m_may_be_dense)
        a, b = (self._unshared(x) for x in (a, b))
        bias = fused.bias and self._bias(fused.bias, dtype, n)
        reason = "the product" if fused == Terms() else "the product, with what cuBLASLt can fuse"
        gemm = Gemm(reason, a, b, problem.out, replace(fused, bias=bias), precision=self.precision)
        if self.dtype in FP8:
            gemm = fp8.with_scales(gemm, problem, self.native_blocks, recipe)

        complete = rest == Terms() and dtype is problem.out.dtype
        if complete and (m, n) == (problem.m, problem.n) and (direct := self._writing_out(gemm)):
            recipe.steps += self._launches(direct)
            return
        product = recipe.temporary(dtype, (*a.batch, m, n))
        recipe.steps += self._launches(replace(gemm, out=product))
        recipe.steps.append(Finish(self._why_finish(dtype, rest), product, problem.out, rest))

    def fuses_everything(self) -> bool:
        """Whether one of the fast kernels writes the result, with no pass after it."""
        out, (dtype, fused, rest) = self.problem.out, self._split_formula()
        writable = is_row_major if fused.bias or fused.addend else _is_dense
        aligned = writable(out, VECTOR_BYTES) and out.columns * dtype.itemsize % VECTOR_BYTES == 0
        return aligned and rest == Terms() and dtype is out.dtype

    def _dequantized_type(self) -> DType | None:
        """What the operands become, where cuBLASLt cannot multiply them as they are."""
        problem = self.problem
        a, b, out = problem.a.dtype, problem.b.dtype, problem.final or problem.out.dtype
        if a in FP8:
            multiplies = self.card.has_fp8 and not (a is b is dtypes.E5M2)
        elif a is INT8:
            multiplies = problem.k <= LONGEST_INT8_SUM or out is dtypes.INT32
            multiplies = multiplies and not guards.misreads_int8(self.card)
        else:
            multiplies = a is b and a.bits > 4 and (a is not BFLOAT16 or self.card.has_bfloat16)
        if multiplies and (self.native_blocks or not any(self.blocks)):
            return None
        if a.bits >= 32:
            return a
        if out is dtypes.INT32:
            return dtypes.FLOAT64
        half = a if a in HALVES else BFLOAT16
        if half is BFLOAT16 and not self.card.has_bfloat16:
            self.precision = "default"
            return FLOAT32
        operands = zip((problem.a, problem.b), self.blocks, (None, problem.zero_b), strict=True)
        if all(is_exact_in_16_bits(x, scale, half, zero) for x, scale, zero in operands):
            return half
        if is_coarse(half, out):
            return BFLOAT16
        self.precision = "tf32" if out.bits <= 16 else "default"
        return FLOAT32

    def _aligning_pays(self) -> bool:
        problem, itemsize = self.problem, self.dtype.itemsize
        if self.dtype not in HALVES and (self.dtype, self.precision) != (FLOAT32, "tf32"):
            return False
        odd_n, odd_k = (extent * itemsize % VECTOR_BYTES for extent in (problem.n, problem.k))
        m, per_element = problem.typical_m, problem.batches * itemsize * _SECONDS_PER_BYTE_COPIED
        padded = (
            (problem.a, m, odd_k),
            (problem.b, problem.n, odd_n or odd_k),
            (problem.out, m, odd_n),
        )
        cost = sum(
            _SECONDS_PER_LAUNCH + rows * array.columns * per_element
            for array, rows, odd in padded
            if odd or not _is_dense(array, VECTOR_BYTES)
        )
        return cost < problem.batches * m * problem.n * problem.k * _SECONDS_LOST_PER_MULTIPLY

    def _extents(self, out: DType) -> tuple[int, int, int]:
        """The fast kernels need more than aligned rows: the dense axes' lengths must align too."""
        problem = self.problem
        narrowest = out if self.is_8_bit else self.dtype  # b may be dense along N
        return (
            round_up(problem.m, 4 if self.native_blocks else 1),
            round_up(problem.n, ceil_div(self.alignment, narrowest.itemsize)),
            round_up(problem.k, ceil_div(self.alignment, self.dtype.itemsize)),
        )

    def _split_formula(self) -> tuple[DType, Terms, Terms]:
        """The type that cuBLASLt writes, the terms that it applies, and those left to finish."""
        out, terms = self.problem.out.dtype, self.problem.terms
        if self.native_blocks:
            terms = replace(terms, scale_a=None, scale_b=None)
        if self._fuses_linear_part(terms, out):
            if self._fuses_tail(terms, out):
                return out, terms, Terms()
            # bfloat16 has float32's range, so a product too large for it is so for any route.
            if out is BFLOAT16:
                linear = replace(terms, epilogue=None, scale_out=None, host_scale_out=())
                return out, linear, terms.tail
        return accumulator(self.dtype), Terms(), terms

    def _fuses_linear_part(self, terms: Terms, out: DType) -> bool:
        problem = self.problem
        device_scales = terms.scale_a or terms.scale_b or terms.dq_scale
        # At M = 1 a row's scale looks like a tensor's, and a broadcast addend like a dense one.
        if not self.fuses or (problem.batch_invariant and (device_scales or terms.addend)):
            return False
        if self.dtype in FP8:
            if not fp8.fuses_scales(problem, self.card, out, self.native_blocks):
                return False
        elif device_scales or out not in (self.dtype, accumulator(self.dtype)) or out is INT8:
            return False
        if terms.bias and (
            terms.bias.batch
            or guards.misadds_bias(problem, self.card)
            or not self._bias_type(terms.bias, out)
        ):
            return False
        return terms.addend is None or (
            terms.addend.dtype is out
            and out not in FP8
            and self._extents(out)[:2] == (problem.m, problem.n)
            and is_row_major(terms.addend, self.alignment)
            and all(terms.addend.strides[:-2])
        )

    def _fuses_tail(self, terms: Terms, out: DType) -> bool:
        if (terms.scale_out or terms.host_scale_out) and out not in FP8:
            return False
        if terms.epilogue == "gelu":
            return out.bits < 64  # cuBLASLt's GELU has single precision at best
        return terms.epilogue in (None, "relu")

    def _bias_type(self, bias: Strided, out: DType) -> DType | None:
        """The type in which cuBLASLt takes this bias, if there is one that loses nothing."""
        wanted = out
        if self.dtype in FP8 and out not in HALVES:
            keeps_float16 = (bias.dtype, out) == (dtypes.FLOAT16, dtypes.E4M3)
            wanted = bias.dtype if keeps_float16 else BFLOAT16
        widens = wanted.bits >= 32 and bias.dtype.bits < wanted.bits
        return wanted if not out.is_complex and (bias.dtype is wanted or widens) else None

    def _bias(self, bias: Strided, out: DType, n: int) -> Strided:
        dtype = self._bias_type(bias, out) or out
        if bias.dtype is dtype and bias.columns == n and is_row_major(bias, VECTOR_BYTES):
            return bias
        reason = f"cuBLASLt takes bias as {n} dense, aligned {dtype} values"
        return self.recipe.packed(reason, bias, dtype, (1, n))

    def _operand(
        self,
        operand: Strided,
        scale: Scale | None,
        extents: tuple[int, int],
        k_major: bool,
        zero: Zero | None = None,
    ) -> Strided:
        name, dtype = operand.slot, self.dequantized or operand.dtype
        readable = is_row_major if k_major else _is_dense
        if scale or dtype is not operand.dtype:
            stored = f"{operand.dtype}{' with block scales' if scale else ''}"
            reason = f"cuBLASLt cannot take {name} as {stored} here: dequantized to {dtype}"
        elif extents != operand.shape[-2:]:
            reason = f"{name} is padded to {extents}, as the fast {dtype} kernels need"
        elif not readable(operand, 1):
            reason = f"cuBLASLt cannot read {name} with these strides"
        elif not readable(operand, self.alignment):
            reason = f"the fast kernels need {name}'s rows aligned to 16 bytes"
        else:
            return operand
        if k_major or operand.strides[-2] != 1 or operand.strides[-1] <= 1:
            return self.recipe.packed(reason, operand, dtype, extents, scale, zero)
        # Keeping the dense axis spares a transposition.
        scale, zero = scale and scale.transposed(), zero and zero.transposed()
        flipped = operand.transposed(), dtype, extents[::-1], scale, zero
        copy = self.recipe.packed(reason, *flipped, columns_are_m=operand is self.problem.a)
        return copy.transposed()

    def _unshared(self, operand: Strided) -> Strided:
        if not guards.reads_past(operand, self.card):
            return operand
        flipped = operand.strides[-1] > 1
        source = operand.transposed() if flipped else operand
        out = self.recipe.temporary(source.dtype, source.shape)
        reason = "this cuBLAS reads past a small matrix that batches share, so each gets a copy"
        self.recipe.steps.append(Pack(reason, source, out, columns_are_m=flipped))
        return out.transposed() if flipped else out

    def _writing_out(self, gemm: Gemm) -> Gemm | None:
        """The gemm that writes `out` in place, if cuBLASLt can."""
        if is_row_major(gemm.out, self.alignment):
            return gemm
        symmetric = self.m_may_be_dense and not (gemm.terms.bias or gemm.terms.addend)
        if symmetric and is_row_major(gemm.out.transposed(), self.alignment):
            return replace(gemm, a=gemm.b, b=gemm.a, out=gemm.out.transposed())
        return None

    def _launches(self, gemm: Gemm) -> list[Gemm]:
        return fp8.per_batch(gemm) if self.native_blocks else [gemm]

    def _why_finish(self, dtype: DType, rest: Terms) -> str:
        names = {"host_factor": "alpha", "host_scale_out": "scale_out", "epilogue": rest.epilogue}
        left = [
            names.get(name) or name for name, value in vars(replace(rest, beta=())).items() if value
        ]
        if dtype is not self.problem.out.dtype:
            left.append(f"the cast to {self.problem.out.dtype}")
        if left:
            return f"not fused by cuBLASLt on this route: {', '.join(left)}"
        return "cuBLASLt writes padded, aligned rows, which are copied to out"


def _is_dense(array: Strided, alignment: int) -> bool:
    return is_row_major(array, alignment) or is_row_major(array.transposed(), alignment)
