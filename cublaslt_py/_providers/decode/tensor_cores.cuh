// The decode kernel's products on tensor cores, for operands in aligned, dense rows.
// Given: the Half that both are dequantized to, and STAGES.
//
// Tiles of 16 weight rows and of 8 rows of x are the tensor core's two operands. The order within K
// is free as long as both agree, so in each step a lane loads 16 bytes of a row straight into
// registers and converts them there. A warp loads STAGES steps at once; a rolling pipeline was
// slower.
#pragma once

#include "corner.cuh"
#include "pairs.cuh"

constexpr int LANE_VALUES = 128 / bits_of<Weight>;  // in one load
constexpr int STEP = 4 * LANE_VALUES;               // four lanes share a row

// Blocks from 128 scale a step's sums. Smaller ones lie within a step, and scale the weights.
constexpr bool SCALES_WEIGHTS = present<BlockScaleB> && B_COLUMN_SHIFT < 7;
constexpr bool SCALES_SUMS = present<BlockScaleA> || (present<BlockScaleB> && !SCALES_WEIGHTS);
constexpr bool SCALES_TWICE = present<BlockScaleA> && present<BlockScaleB> && !SCALES_WEIGHTS;
// An e4m3 scale leaves room to carry most of FP4's exponent bias, which saves a multiplication.
constexpr bool SCALE_HAS_BIAS =
    SCALES_WEIGHTS && same<Weight, float4_e2m1fn> && same<BlockScaleB, float8_e4m3fn>;
constexpr float WEIGHT_BIAS = is_integer<Weight> ? integer_bias<Half> : SCALE_HAS_BIAS ? 128 : 1;
constexpr float LEFT_OVER = WEIGHT_BIAS * (is_integer<X> ? integer_bias<Half> : 1);
// Where scaled weights could overflow float16, float16 x is split into two bfloat16 parts.
constexpr bool SPLITS_X = same<X, float16> && same<Half, bfloat16>;
// So are scaled weights, where one part would be coarser than the result.
constexpr bool SCALES_EXACTLY = SCALE_HAS_BIAS || same<BlockScaleB, float8_e8m0fnu>;
constexpr bool IS_COARSE = same<Out, bfloat16> || sizeof(Out) == 1;
constexpr int WEIGHT_PARTS = SCALES_WEIGHTS && !SCALES_EXACTLY && !IS_COARSE ? 2 : 1;
// Left to itself, ptxas puts some loads off until others have arrived: those of 4-bit integers,
// and with routes any.
constexpr int LOADED_WORDS = STAGES * (4 * LANE_ROWS + TOKEN_TILES * LANE_VALUES / 2);
constexpr bool IS_4_BIT = bits_of<Weight> == 4;
constexpr bool LOADS_FIRST = ((ROUTED && !SCALES_WEIGHTS) || (is_integer<Weight> && IS_4_BIT)) &&
                             TILES * STAGES > 1 && LOADED_WORDS <= 128;
// Where those loads fit in 32 registers, all else nearly does, and a multiprocessor holds 32 warps.
constexpr bool IS_LEAN =
    LOADS_FIRST && IS_4_BIT && LOADED_WORDS <= 32 && TILES * TOKEN_TILES <= 2 && !SPLITS_X;
constexpr int LEAST_BLOCKS = IS_LEAN ? 32 / WARPS : 0;

static_assert(is_half<Half> && bits_of<Weight> <= bits_of<X> && bits_of<X> <= 16);
static_assert(!present<BlockScaleA> || A_COLUMN_SHIFT >= 7, "a step lies within one block of x");
static_assert(!SCALES_WEIGHTS || (B_COLUMN_SHIFT >= 4 && bits_of<Weight> <= 8),
              "blocks of 16, 32 or 64");
static_assert(!present<ZeroB> || (LANE_VALUES - 1 >> ZERO_COLUMN_SHIFT == 0 && bits_of<ZeroB> >= 8),
              "a load of weights has one zero point, with an address of its own");

using Sum = float;
using Sums = SumsOf<Sum>;

template <class T>
__device__ float value_or(T value, float if_absent) {
  if constexpr (present<T>) return convert<float>(value);
  return if_absent;
}

// Where the scales or the zero points of a lane's weight rows start.
template <class T, int ROW_SHIFT, int COLUMN_SHIFT>
struct Grid {
  static constexpr bool COVERS_STEP = COLUMN_SHIFT >= 7;
  // The four lanes that share rows each load for one row in four, which leaves registers for zeros.
  static constexpr bool SHARED = COVERS_STEP && (IS_4_BIT || present<ZeroB> || ROUTED);
  static constexpr int HELD = SHARED ? (LANE_ROWS + 3) / 4 : LANE_ROWS;
  static constexpr int PER_LOAD = present<T> && LANE_VALUES >> COLUMN_SHIFT > 1 ? 2 : 1;
  using Held = Packed<T, PER_LOAD>[HELD];

  const T* starts[HELD];

  __device__ Grid(const Arguments& in, const Corner& corner, const Matrix<T>& matrix) {
#pragma unroll
    for (int h = 0; h < HELD; ++h) {
      const int r = SHARED ? (4 * h + threadIdx.x % 4) % LANE_ROWS : h;
      const uint32 row = corner.weight_row(in, 8 * r + threadIdx.x % 32 / 4);
      starts[h] = matrix.data + matrix.index({corner.expert}, row >> ROW_SHIFT, 0);
    }
  }

  __device__ void load(Held& held, int h, const Matrix<T>& matrix, uint32 k, int ahead) const {
    if constexpr (PER_LOAD == 2) {
      held[h].load(starts[h] + (k >> COLUMN_SHIFT) + (ahead >> COLUMN_SHIFT));
    } else if constexpr (present<T>) {
      held[h].load(starts[h] + ((k + ahead) >> COLUMN_SHIFT) * matrix.column_stride);
    }
  }

  // The other lanes need these even from one that is past the end of K.
  __device__ void load_shared(Held& held, const Matrix<T>& matrix, uint32 step) const {
#pragma unroll
    for (int h = 0; SHARED && h < HELD; ++h) load(held, h, matrix, step, 0);
  }

  // prepare(the value for lane row r). The whole warp must ask.
  template <class Prepare>
  __device__ static auto of_row(const Held& held, int r, Prepare prepare) {
    const auto own = prepare(held[SHARED ? r / 4 : r][0]);
    // A row's first lane is never past the end of K.
    return COVERS_STEP ? __shfl_sync(~0U, own, SHARED ? r % 4 : 0, 4) : own;
  }
};
using Scales = Grid<BlockScaleB, B_ROW_SHIFT, B_COLUMN_SHIFT>;
using Zeros = Grid<ZeroB, ZERO_ROW_SHIFT, ZERO_COLUMN_SHIFT>;

// Where a lane's rows start.
struct Lane {
  const uint8* weights[LANE_ROWS];
  Scales scales;
  Zeros zeros;
  const uint8* x[TOKEN_TILES];
  Corner corner;

  __device__ Lane(const Arguments& in, const Corner& corner)
      : scales(in, corner, in.block_scale_b), zeros(in, corner, in.zero_b), corner(corner) {
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) {
      const uint32 row = corner.weight_row(in, 8 * r + threadIdx.x % 32 / 4);
      weights[r] = row_start(in.weight, {corner.expert}, row);
    }
#pragma unroll
    for (int t = 0; t < TOKEN_TILES; ++t) {
      x[t] = row_start(in.x, {}, corner.x_row(in, 8 * t + threadIdx.x % 32 / 4));
    }
  }
};

// What a lane holds of one step.
struct Stage {
  Packed<uint32, 4> weights[LANE_ROWS];
  Scales::Held scales;
  Zeros::Held zeros;
  Packed<X, LANE_VALUES> x[TOKEN_TILES];
  BlockScaleA token_scales[TOKEN_TILES][2];  // with routes, where they are read with the rest

  // The values from k + ahead on. A constant `ahead` becomes part of each load's instruction.
  __device__ void load(const Arguments& in, const Lane& lane, uint32 k, int ahead) {
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) {
      uint32(&words)[4] = weights[r].words;
      asm volatile("ld.global.L1::no_allocate.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                   : "l"(lane.weights[r] + k / LANE_VALUES * 16 + ahead / LANE_VALUES * 16));
      if constexpr (!Scales::SHARED) lane.scales.load(scales, r, in.block_scale_b, k, ahead);
      if constexpr (!Zeros::SHARED) lane.zeros.load(zeros, r, in.zero_b, k, ahead);
    }
#pragma unroll
    for (int t = 0; t < TOKEN_TILES; ++t) x[t].load(lane.x[t] + k * sizeof(X) + ahead * sizeof(X));
  }

  __device__ void load_shared(const Arguments& in, const Lane& lane, uint32 step) {
    lane.scales.load_shared(scales, in.block_scale_b, step);
    lane.zeros.load_shared(zeros, in.zero_b, step);
#pragma unroll
    for (int i = 0; ROUTED && present<BlockScaleA> && i < 2 * TOKEN_TILES; ++i) {
      token_scales[i / 2][i % 2] = token_scale(in, lane, step, i / 2, i % 2);
    }
  }

  __device__ void add_to(Sums& sums, const Arguments& in, const Lane& lane, uint32 step) const {
    Pair addends[LANE_ROWS];
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) {
      addends[r] = Zeros::of_row(zeros, r, [&](ZeroB zero) {
        return zero_addend<Half, Weight>(value_or(zero, HOST_ZERO ? float(in.host_zero.re) : 0));
      });
    }
    Sums own = {};
#pragma unroll
    for (int i = 0; i < LANE_VALUES / 2; i += 2) {
#pragma unroll
      for (int j = 0; j < TILES * WEIGHT_PARTS; ++j) {
        const int r = j / WEIGHT_PARTS * 2, part = j % WEIGHT_PARTS;
        const auto pair = [&](int row, int index) {
          return weight_pair(row, index, part, addends[row]);
        };
        const Pair tile[4] = {pair(r, i), pair(r + 1, i), pair(r, i + 1), pair(r + 1, i + 1)};
#pragma unroll
        for (int t = 0; t < TOKEN_TILES; ++t) {
          multiply((SCALES_SUMS ? own : sums)[r / 2][t], tile, x_pair(t, i), x_pair(t, i + 1));
        }
      }
    }
    if constexpr (SCALES_SUMS) add_scaled(sums, own, in, lane, step);
  }

 private:
  __device__ static BlockScaleA token_scale(const Arguments& in, const Lane& lane, uint32 step,
                                            int t, int e) {
    const uint32 token = lane.corner.x_row(in, 8 * t + threadIdx.x % 4 * 2 + e);
    return in.block_scale_a
        .data[in.block_scale_a.index({}, token >> A_ROW_SHIFT, step >> A_COLUMN_SHIFT)];
  }

  __device__ Pair unscaled_pair(int r, int i, Pair addend) const {
    constexpr int per_word = 16 / bits_of<Weight>;
    const uint32 word = weights[r][i / per_word];
    if constexpr (is_integer<Weight>) {
      return biased_integer_pair<Half, Weight>(word, i % per_word, addend);
    } else if constexpr (SCALE_HAS_BIAS) {
      return biased_fp4_pair<Half>(word, i % per_word);
    } else {
      return dequantized_pair<Half, Weight>(word, i % per_word);
    }
  }

  __device__ Pair weight_pair(int r, int i, int part, Pair addend) const {
    const Pair pair = unscaled_pair(r, i, addend);
    if constexpr (!SCALES_WEIGHTS) return pair;
    float scale = value_or(scales[r][i * 2 * Scales::PER_LOAD / LANE_VALUES], 1);
    if constexpr (SCALE_HAS_BIAS) scale *= fp4_bias<Half> / WEIGHT_BIAS;
    const Pair rounded_scale = pair_of<Half>(scale, scale);
    const Pair high = multiply_add<Half>(pair, rounded_scale);
    if (part == 0) return high;
    const float rest = scale - floats_of<Half>(rounded_scale).x;
    const Pair lost = multiply_add<Half>(pair, rounded_scale, high ^ 0x80008000);
    return multiply_add<Half>(pair, pair_of<Half>(rest, rest), lost);
  }

  // The pair of x that meets pair i of the weights, in x's own type if that has 16 bits.
  __device__ Pair x_pair(int t, int i) const {
    const uint32* words = x[t].words;
    if constexpr (is_integer<X>) {
      return biased_integer_pair<Half, X>(words[i / 2], i % 2, zero_addend<Half, X>(0));
    }
    if constexpr (is_float8<X>) return dequantized_pair<Half, X>(words[i / 2], i % 2);
    if constexpr (bits_of<Weight> != 4) return words[i];
    const int first = i / 4 * 4 + i % 4 / 2;
    return __byte_perm(words[first], words[first + 2], i % 2 == 0 ? 0x5410 : 0x7632);
  }

  __device__ static void multiply(float (&sums)[4], const Pair (&tile)[4], Pair x0, Pair x1) {
    if constexpr (SPLITS_X) {
      const auto [high0, low0] = split_float16(x0);
      const auto [high1, low1] = split_float16(x1);
      multiply_tiles<Half>(sums, tile, low0, low1);
      multiply_tiles<Half>(sums, tile, high0, high1);
    } else {
      multiply_tiles<Half>(sums, tile, x0, x1);
    }
  }

  __device__ void add_scaled(Sums& sums, const Sums& own, const Arguments& in, const Lane& lane,
                             uint32 step) const {
    float step_scales[LANE_ROWS];
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) {
      step_scales[r] = Scales::of_row(scales, r, [](BlockScaleB x) { return value_or(x, 1); });
    }
#pragma unroll
    for (int i = 0; i < TOKEN_TILES * 4; ++i) {
      const int t = i / 4, e = i % 4;
      const float scale_a =
          value_or(ROUTED ? token_scales[t][e % 2] : token_scale(in, lane, step, t, e % 2), 1);
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) {
        const float scale_b = SCALES_WEIGHTS ? 1 : step_scales[2 * tile + e / 2];
        const auto both = Factor<float>::of(scale_a) * Factor<float>::of(scale_b);
        const float sum = own[tile][t][e];
        sums[tile][t][e] += SCALES_TWICE ? both.times(sum) : sum * scale_a * scale_b;
      }
    }
  }
};

// STAGES steps from `start` on. Unless they are known to be WHOLE, they may pass the end of K.
template <bool WHOLE>
__device__ __forceinline__ void take_steps(Sums& sums, const Arguments& in, const Lane& lane,
                                           uint32 start) {
  const uint32 k = start + threadIdx.x % 4 * LANE_VALUES, end = in.k;
  Stage stages[STAGES] = {};
#pragma unroll
  for (int s = 0; s < STAGES; ++s) {
    if (WHOLE || k + s * STEP < end) stages[s].load(in, lane, k, s * STEP);
    if (WHOLE || start + s * STEP < end) stages[s].load_shared(in, lane, start + s * STEP);
  }
  if constexpr (LOADS_FIRST) __syncwarp();  // no load moves past this
#pragma unroll
  for (int s = 0; s < STAGES; ++s) {
    if (WHOLE || start + s * STEP < end) stages[s].add_to(sums, in, lane, start + s * STEP);
  }
}

__device__ __forceinline__ void add_products(Sums& sums, const Arguments& in, const Lane& lane) {
  constexpr uint32 span = STAGES * STEP;
  uint32 start = threadIdx.x / 32 * span;
  for (; start + span <= uint32(in.k); start += WARPS * span)
    take_steps<true>(sums, in, lane, start);
  if (start < uint32(in.k)) take_steps<false>(sums, in, lane, start);
}
