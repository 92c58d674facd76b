// The decode kernel's products without tensor cores, for any type, layout, scale and card. It is
// for experts, which cuBLASLt cannot take. A lane holds the sums that a tensor core would give it.
// Given: RUN, the values of a row that a lane reads at once.
#pragma once

#include "corner.cuh"

static_assert(RUN <= 16, "no run crosses two blocks, unless each value has its own");

__device__ auto zero_sum() {
  if constexpr (same<Out, int32>) {
    return 0;
  } else {
    return Value{};
  }
}

using Sum = decltype(zero_sum());
using Sums = SumsOf<Sum>;
constexpr float LEFT_OVER = 1;
constexpr int LEAST_BLOCKS = 0;

struct Lane {
  uint32 expert, weight_rows[LANE_ROWS], x_rows[2 * TOKEN_TILES];

  __device__ Lane(const Arguments& in, const Corner& corner) : expert(corner.expert) {
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) {
      weight_rows[r] = corner.weight_row(in, 8 * r + threadIdx.x % 32 / 4);
    }
#pragma unroll
    for (int t = 0; t < 2 * TOKEN_TILES; ++t) {
      x_rows[t] = corner.x_row(in, t / 2 * 8 + threadIdx.x % 4 * 2 + t % 2);
    }
  }
};

// A run of an operand's row, on its way to its real values. Those past the end of K are 0.
struct Reals {
  Run run;
  Sum values[RUN];

  template <class T, Runs RUNS>
  __device__ Reals(const Matrix<T, RUNS>& operand, Batch batch, int64 row, int64 k, int64 end)
      : run(operand.template run<RUN>(batch, row, k, end)) {
    const Packed<T, RUN> stored = operand.template read<RUN>(run);
#pragma unroll
    for (int i = 0; i < RUN; ++i) values[i] = convert<Sum>(stored[i]);
  }

  template <class Operation>
  __device__ void change(Operation operation) {
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
      if (run.has(i)) values[i] = operation(values[i], i);
    }
  }

  template <int ROW_SHIFT, int COLUMN_SHIFT, class T>
  __device__ Real block_of(const Matrix<T>& grid, int i) const {
    const int64 column = run.column + (COLUMN_SHIFT == 0 ? i : 0) >> COLUMN_SHIFT;
    return convert<Real>(grid.element(grid.index(run.batch, run.row >> ROW_SHIFT, column)));
  }

  template <class T>
  __device__ void subtract(const Matrix<T>& zeros, complex128 host_zero) {
    if constexpr (present<T>) {
      change(
          [&](auto x, int i) { return x - block_of<ZERO_ROW_SHIFT, ZERO_COLUMN_SHIFT>(zeros, i); });
    } else if constexpr (HOST_ZERO) {
      change([&](auto x, int) { return x - Real(host_zero.re); });
    }
  }

  template <int ROW_SHIFT, int COLUMN_SHIFT, class T>
  __device__ void scale(const Matrix<T>& scales) {
    if constexpr (present<T>) {
      change([&](auto x, int i) { return x * block_of<ROW_SHIFT, COLUMN_SHIFT>(scales, i); });
    }
  }
};

__device__ __forceinline__ void add_products(Sums& sums, const Arguments& in, const Lane& lane) {
  for (int64 k = threadIdx.x / 32 * RUN; k < in.k; k += WARPS * RUN) {
    Sum x[2 * TOKEN_TILES][RUN];
#pragma unroll
    for (int t = 0; t < 2 * TOKEN_TILES; ++t) {
      Reals token(in.x, {}, lane.x_rows[t], k, in.k);
      token.scale<A_ROW_SHIFT, A_COLUMN_SHIFT>(in.block_scale_a);
#pragma unroll
      for (int i = 0; i < RUN; ++i) x[t][i] = token.values[i];  // NVRTC 13.0 gets a memcpy wrong
    }
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) {
      Reals weights(in.weight, {lane.expert}, lane.weight_rows[r], k, in.k);
      weights.subtract(in.zero_b, in.host_zero);
      weights.scale<B_ROW_SHIFT, B_COLUMN_SHIFT>(in.block_scale_b);
#pragma unroll
      for (int j = 0; j < 2 * TOKEN_TILES * RUN; ++j) {
        const int t = j / RUN, i = j % RUN;
        Sum& sum = sums[r / 2][t / 2][r % 2 * 2 + t % 2];
        sum = sum + weights.values[i] * x[t][i];
      }
    }
  }
}
