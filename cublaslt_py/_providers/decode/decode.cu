// x (M, K) times weights (N, K) for small M, where the time goes into reading the weights. With
// routes, each row has its expert's weights, and M may be large.
// Given: X and Weight; BlockScaleA and BlockScaleB, or Absent, whose blocks have sides
// 2^A_ROW_SHIFT, A_COLUMN_SHIFT, B_ROW_SHIFT and B_COLUMN_SHIFT; a zero point, which is a ZeroB,
// likewise by ZERO_ROW_SHIFT and ZERO_COLUMN_SHIFT, or a HOST_ZERO; the settings TILES, TOKEN_TILES
// and WARPS; and tensor_cores.cuh or plain.cuh, for a Lane and its add_products.
//
// A thread block takes TILES tiles of 16 weight rows and TOKEN_TILES tiles of 8 rows of x, and its
// WARPS split K. Their sums are added in a fixed order, so every run gives the same bits.
#include "corner.cuh"

static_assert(WARPS * TOKENS * ROWS * sizeof(Sum) + ROUTED * sizeof routed_rows <= 48 << 10,
              "the warps' sums fit in shared memory");
static_assert(ROWS <= 32 * WARPS, "each weight row has a thread to prefetch it");

// Keeps memory busy while the kernel before this one ends. The L2 is coherent, so this reads
// nothing early: what that kernel writes later replaces what is fetched here.
__device__ void prefetch(const Arguments& in, const Corner& corner) {
  if (threadIdx.x >= ROWS || corner.token > 0) return;
  const uint32 row = corner.weight_row(in, threadIdx.x);
#if __CUDA_ARCH__ >= 900
  const uint32 bytes = min(in.prefetch_bytes, in.k * bits_of<Weight> / 8);
  const uint8* start = row_start(in.weight, {}, row);
  if (bytes > 0)
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
#endif
  in.block_scale_b.prefetch({}, row >> B_ROW_SHIFT, 0);
  in.zero_b.prefetch({}, row >> ZERO_ROW_SHIFT, 0);
  in.formula.scale_b.prefetch({}, 0, row);
  in.formula.bias.prefetch({}, 0, row);
}

// visit(the token and the column in the block, and their run of out), for each of its results.
template <class Visit>
__device__ void for_results(const Arguments& in, const Corner& corner, Visit visit) {
  for (int i = threadIdx.x; i < corner.tokens(in) * COLUMNS; i += 32 * WARPS) {
    const int token = i / COLUMNS, column = i % COLUMNS;
    const uint32 row = ROUTED ? routed_rows[token] : corner.token + token;
    const Run run{{corner.expert}, row, corner.column + column, 0, 1};
    if (run.column < in.formula.width) visit(token, column, run);
  }
}

__device__ __forceinline__ void write_sums(const Arguments& in, const Corner& corner,
                                           const Sums& sums) {
  __shared__ Sum by_warp[WARPS][TOKENS][ROWS];
  const auto part = [&](int warp, int token, int row) -> Sum& {
    return by_warp[warp][token][row ^ token % 4 / 2 * 8];  // spreads a warp over the banks
  };
#pragma unroll
  for (int i = 0; i < TILES * TOKEN_TILES * 4; ++i) {
    const int tile = i / 4 / TOKEN_TILES, t = i / 4 % TOKEN_TILES, e = i % 4;
    const int token = 8 * t + threadIdx.x % 4 * 2 + e % 2;
    part(threadIdx.x / 32, token, 16 * tile + e / 2 * 8 + threadIdx.x % 32 / 4) = sums[tile][t][e];
  }
  __syncthreads();

  for_results(in, corner, [&](int token, int column, const Run& run) {
    const auto product = [&](const Run&, int half) {
      Sum total{};
#pragma unroll
      for (int warp = 0; warp < WARPS; ++warp) {
        total = total + part(warp, token, half * COLUMNS + column);
      }
      return Values<1>{{convert<Value>(total) * Real(LEFT_OVER)}};
    };
    Run in_x = run;  // for scale_a; no other term of a routed product has rows
    in_x.row /= SHARING;
    in.formula.write<1>(run, product, [&](int half) { return in.formula.terms<1>(in_x, half); });
  });
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, LEAST_BLOCKS) decode(const Arguments in) {
  if (ROUTED) wait_for_predecessor();
  const Corner corner(in);
  if (ROUTED && corner.routed == 0) return;
  if (ROUTED) corner.list_rows(in);
  if (present<Ids> && corner.expert == in.routes.experts) {
    const auto& out = in.formula.out;
    return for_results(in, corner, [&](int, int, const Run& run) { out.write<1>(run, {}); });
  }
  const Lane lane(in, corner);
  if (!ROUTED) prefetch(in, corner);
  if (!ROUTED) wait_for_predecessor();
  Sums sums = {};
  add_products(sums, in, lane);
  write_sums(in, corner, sums);
}
