// Block scales and zero points. The producer's warps bring them from any type and layout into
// one form, once for all the threads that use them.
#pragma once

#include "decoder.cuh"
#include "schedule.cuh"

// The values of one row of a grid, whose blocks have sides of 2^SHIFT, for the spans of a step.
template <int ROW_SHIFT, int COLUMN_SHIFT, class T, Runs RUNS>
struct GridRow {
  static constexpr int COUNT = STEP >> COLUMN_SHIFT > 1 ? STEP >> COLUMN_SHIFT : 1;

  Packed<T, COUNT> values;

  __device__ void read(const Matrix<T, RUNS>& grid, Batch batch, uint32 row, uint32 step,
                       uint32 k) {
    if constexpr (present<T>) {
      const uint32 column = step * STEP >> COLUMN_SHIFT, columns = ((k - 1) >> COLUMN_SHIFT) + 1;
      const Run run = grid.template run<COUNT>(batch, row >> ROW_SHIFT, column, columns);
      values = grid.template read<COUNT>(run);
    }
  }

  __device__ float at(int span, float otherwise) const {
    if constexpr (present<T>) return convert<float>(values[span * COUNT / SPANS]);
    return otherwise;
  }
};

using TokenScales = GridRow<A_ROW_SHIFT, A_COLUMN_SHIFT, BlockScaleA, BlockScaleARuns>;
using RowScales = GridRow<B_ROW_SHIFT, B_COLUMN_SHIFT, BlockScaleB, BlockScaleBRuns>;
using RowZeros = GridRow<ZERO_ROW_SHIFT, ZERO_COLUMN_SHIFT, ZeroB, ZeroBRuns>;

// A zero point is the nearest code, whose subtraction is exact, and a fraction. That is never
// larger than any code's distance from the zero point, so rounding it costs what one rounding does.
__device__ RowFactors row_factors(const float (&scales)[2], const float (&zeros)[2]) {
  float whole[2], fraction[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    constexpr float least = -CODE_OF_ZERO, most = least + (1 << bits_of<Weight>)-1;
    const float nearest = HAS_FRACTION ? fminf(fmaxf(rintf(zeros[i]), least), most) : zeros[i];
    whole[i] = (least - nearest) * CODE_UNIT;
    fraction[i] = (nearest - zeros[i]) * CODE_UNIT * (SCALES_WEIGHTS ? scales[i] : 1);
  }
  RowFactors factors{};
  if constexpr (SCALES_WEIGHTS) factors.words[0] = pair_of<Half>(scales[0], scales[1]);
  if constexpr (ZERO_WORD == 2) memcpy(factors.words, scales, sizeof scales);
  if constexpr (HAS_ZERO) factors.words[ZERO_WORD] = pair_of<Half>(whole[0], whole[1]);
  if constexpr (HAS_FRACTION)
    factors.words[ZERO_WORD + 1] = pair_of<Half>(fraction[0], fraction[1]);
  return factors;
}

// FP4 has so many scales that they are converted two at a time.
template <class T = BlockScaleB>
__device__ Pair byte_scales(const RowScales (&rows)[2], int span) {
  const int i = span * RowScales::COUNT / SPANS;
  const uint32 first = rows[0].values.words[i / 4], second = rows[1].values.words[i / 4];
  if constexpr (same<T, float8_e4m3fn>) {
    return dequantized_pair<Half, T>(__byte_perm(first, second, i % 4 < 2 ? 0x5140 : 0x7362),
                                     i % 2);
  } else {
    // 0 stands for a subnormal. 255 comes out infinite, which less its multiple is NaN.
    Pair exponents = __byte_perm(first, second, 0x4400 + 0x1111 * (i % 4)) << 7 & 0x7f807f80;
    asm("max.u16x2 %0, %0, %1;" : "+r"(exponents) : "r"(0x00400040));
    return exponents;
  }
}

// A lane's share of a step's factors. All reads come before the first use, so that its warp waits
// for memory once.
struct StepFactors {
  static constexpr int PAIRS = FACTOR_WORDS ? ROWS / 64 : 0;
  static constexpr int OWN_TOKENS = present<BlockScaleA> ? (TOKENS + 31) / 32 : 0;

  uint32 lane = threadIdx.x % 32;
  RowScales scales[PAIRS + 1][2];
  RowZeros zeros[PAIRS + 1][2];
  TokenScales tokens[OWN_TOKENS + 1];

  uint32 listed_rows[OWN_TOKENS + 1];

  __device__ StepFactors(const Arguments& in, const Job& job) {
#pragma unroll
    for (int i = 0; SCATTERS && i < OWN_TOKENS; ++i) listed_rows[i] = job.x_row(in, 32 * i + lane);
  }

  __device__ void read(const Arguments& in, const Job& job, uint32 step) {
    const Batch batch = job.indices(in);
#pragma unroll
    for (int i = 0; i < 2 * PAIRS; ++i) {
      if (SWAPPED && i / 2 % TILES) continue;  // a group's first rows stand for all
      const int in_stage = i / 2 * 64 + lane / 8 * 16 + i % 2 * 8 + lane % 8;
      const uint32 row = min(job.weight_row(in, in_stage), uint32(in.n) - 1);
      scales[i / 2][i % 2].read(in.block_scale_b, batch, row, step, in.k);
      zeros[i / 2][i % 2].read(in.zero_b, batch, row, step, in.k);
    }
#pragma unroll
    for (int i = 0; i < OWN_TOKENS; ++i) {
      const uint32 row = SCATTERS ? listed_rows[i] : job.x_row(in, 32 * i + lane);
      tokens[i].read(in.block_scale_a, batch, row, step, in.k);
    }
  }

  __device__ void store(const Arguments& in, Factors& factors) const {
    const float host_zero = in.host_zero.re;
    float largest = 0;
#pragma unroll
    for (int i = 0; i < PAIRS * SPANS; ++i) {
      const int r = i / SPANS, span = i % SPANS;
      if (SWAPPED && r % TILES) continue;
      const RowFactors own =
          SCALES_ZERO
              ? RowFactors{byte_scales(scales[r], span)}
              : row_factors({scales[r][0].at(span, 1), scales[r][1].at(span, 1)},
                            {zeros[r][0].at(span, host_zero), zeros[r][1].at(span, host_zero)});
      factors.rows[span][32 * r + lane] = own;
      if (REPEATS) largest = fmaxf(largest, fmaxf(bounds(own).x, bounds(own).y));
    }
#pragma unroll
    for (int i = 0; i < OWN_TOKENS * SPANS; ++i) {
      const int token = i / SPANS * 32 + lane, span = i % SPANS;
      if (token < TOKENS) factors.tokens[span][token] = tokens[i / SPANS].at(span, 1);
    }
    if constexpr (REPEATS) divide_large_scales(factors, largest);
  }

 private:
  // How large the weights of two rows can be.
  __device__ static float2 bounds(const RowFactors& own) {
    const float2 scale = floats_of<Half>(own.words[0]);
    const float2 least = floats_of<Half>(HAS_ZERO ? own.words[ZERO_WORD] : 0);
    return {fabsf(scale.x) * (15 + fabsf(least.x) / CODE_UNIT),
            fabsf(scale.y) * (15 + fabsf(least.y) / CODE_UNIT)};
  }

  // No trained weight overflows float16, so those that would may be slow: their stage is multiplied
  // several times, with an equal part of their scales. The other weights count in the first round.
  __device__ void divide_large_scales(Factors& factors, float largest) const {
    constexpr float GREATEST = 65504, MOST_ROUNDS = 512;
    float rounds = 1;
#pragma unroll 1
    while (__any_sync(~0U, largest > GREATEST * rounds) && rounds < MOST_ROUNDS) rounds *= 2;
    if (lane == 0) factors.rounds = rounds;
#pragma unroll 1
    for (uint32 i = 0; rounds > 1 && i < PAIRS * SPANS; ++i) {
      RowFactors& first = factors.rows[i % SPANS][i / SPANS * 32 + lane];
      RowFactors& later = factors.rows[SPANS + i % SPANS][i / SPANS * 32 + lane] = first;
      const float2 bound = bounds(first);
      const auto part = [&](float otherwise) {
        const float share = __fdividef(1, rounds);
        return pair_of<Half>(bound.x > GREATEST ? share : otherwise,
                             bound.y > GREATEST ? share : otherwise);
      };
      later.words[0] = multiply_add<Half>(first.words[0], part(0));
      first.words[0] = multiply_add<Half>(first.words[0], part(1));
    }
  }
};

// What a thread's sums over one span and tile are multiplied by, for the first HEIGHT tokens.
struct SpanScales {
  // Where one block covers a tile's rows, or each half's, its scale joins those of the tokens.
  static constexpr bool HAS_BOTH = present<BlockScaleA> && ZERO_WORD == 2;
  static constexpr bool JOINED = HAS_BOTH && (ONE_BLOCK || (!GATED && B_ROW_SHIFT >= 6));
  // Reading a token's scale takes as much of shared memory's time as multiplying its row.
  static constexpr bool SERVES_ALL_TILES = ONE_BLOCK && SPANS == 1 && !DECODES;

  float rows[2], tokens[JOINED ? HALVES : 1][TOKENS / 4];

  template <int HEIGHT>
  __device__ void read(const Factors& factors, int span, int tile) {
    if constexpr (ZERO_WORD == 2) {
      const RowFactors own = factors.rows[span][row_pair(tile)];
      memcpy(rows, &own, sizeof rows);
    }
#pragma unroll
    for (int half = 0; present<BlockScaleA> && half < (JOINED ? HALVES : 1); ++half) {
#pragma unroll
      for (int i = 0; i < HEIGHT / 4; ++i) {
        const float2 pair =
            reinterpret_cast<const float2*>(factors.tokens[span])[i / 2 * 4 + threadIdx.x % 4];
        tokens[half][i] = (i % 2 ? pair.y : pair.x) * (JOINED ? rows[half] : 1);
      }
    }
#pragma unroll
    for (auto& half : tokens) {
      if (present<BlockScaleA>) pin(reinterpret_cast<float (&)[HEIGHT / 4]>(half));
    }
  }

  template <int HEIGHT>
  __device__ void add(Sum (&sums)[HEIGHT / 2], Product (&own)[HEIGHT / 2]) const {
    pin(own);
#pragma unroll
    for (int i = 0; i < HEIGHT / 2; ++i) {
      const int lower = i / 2 % 2;
      float scale = ZERO_WORD && !JOINED ? rows[lower] : 1;  // first, as the two may cancel
      if (present<BlockScaleA>) scale *= tokens[JOINED && GATED ? lower : 0][i / 4 * 2 + i % 2];
      sums[i] += own[i] * scale;
    }
    if (ROUTED) pin(sums);  // or these are put off until among the next tile's wgmmas
  }
};
