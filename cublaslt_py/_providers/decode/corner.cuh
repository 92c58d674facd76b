// The decode kernel's arguments, and which part of out a thread block takes.
#pragma once

#include "formula.cuh"
#include "routes.cuh"

constexpr int ROWS = 16 * TILES;
constexpr int TOKENS = 8 * TOKEN_TILES;
constexpr int LANE_ROWS = 2 * TILES;              // row r of a lane is 8 * r + lane / 4
constexpr int COLUMNS = GATED ? ROWS / 2 : ROWS;  // of out; a gate's halves share the block

struct Arguments {
  int64 m, k, prefetch_bytes;
  Matrix<X, XRuns> x;  // for tensor cores, these two have their strides in bytes
  Matrix<Weight, WeightRuns> weight;
  Matrix<BlockScaleA> block_scale_a;
  Matrix<BlockScaleB> block_scale_b;
  Matrix<ZeroB> zero_b;
  complex128 host_zero;
  Routes routes;
  Formula formula;
};

// Element e of [tile][token tile] is for lane row 2 * tile + e / 2, token 2 * (lane % 4) + e % 2.
template <class T>
using SumsOf = T[TILES][TOKEN_TILES][4];

template <class T, Runs RUNS>
__device__ const uint8* row_start(const Matrix<T, RUNS>& matrix, Batch batch, uint32 row) {
  return reinterpret_cast<const uint8*>(matrix.data) + matrix.index(batch, row, 0);
}

__shared__ uint32 routed_rows[TOKENS];  // of out, for each of the block's tokens

// Neighbouring blocks take the same weights for other tokens, so that memory is read once.
struct Corner {
  uint32 expert = 0, token = 0, column = 0;
  uint32 routed = 0;   // how many tokens it has, from the place `token` in the order on
  uint32 members = 0;  // of a warp's lanes, those whose unsorted row is the block's

  __device__ explicit Corner(const Arguments& in) {
    const uint32 across = (uint32(in.formula.width) + COLUMNS - 1) / COLUMNS;
    if constexpr (present<Ids>) {
      find_unsorted<Ids>(in, blockIdx.x / across);
      column = blockIdx.x % across * COLUMNS;
    } else if constexpr (ROUTED) {
      const Band band = in.routes.band_of(blockIdx.x / across);
      if (blockIdx.x / across >= in.routes.tile_count()) return;
      const Piece piece = Routes::piece<TOKENS, 8>(band, blockIdx.x, across);
      expert = piece.expert, token = piece.first, routed = piece.rows;
      column = piece.across * COLUMNS;
    } else {
      const uint32 groups = (uint32(in.m) + TOKENS - 1) / TOKENS;
      const uint32 place = groups == 1 ? blockIdx.x : blockIdx.x / groups;
      token = (blockIdx.x - place * groups) * TOKENS;
      column = place * COLUMNS;
    }
  }

  __device__ int tokens(const Arguments& in) const {
    return ROUTED ? routed : min(uint32(in.m) - token, uint32{TOKENS});
  }

  // Past the last row, a block reads that row again and drops the result.
  __device__ uint32 weight_row(const Arguments& in, int row_in_block) const {
    const uint32 width = in.formula.width;
    return min(column + row_in_block % COLUMNS, width - 1) + row_in_block / COLUMNS * width;
  }

  __device__ void list_rows(const Arguments& in) const {
    const uint32 i = threadIdx.x;
    if constexpr (present<Ids>) {
      if (i < 32 && members >> i & 1) routed_rows[__popc(members & (1U << i) - 1)] = i;
      if (i >= routed && i < TOKENS) routed_rows[i] = __ffs(members) - 1;
    } else if (i < TOKENS) {
      routed_rows[i] = in.routes.out_row(token + min(i, routed - 1));
    }
    __syncthreads();
  }

  // Past the last token it is another, as that takes fewer registers than a condition on each load.
  __device__ uint32 x_row(const Arguments& in, uint32 token_in_block) const {
    if (ROUTED) return routed_rows[token_in_block] / SHARING;
    return min(token + token_in_block, uint32(in.m) - 1);
  }

 private:
  // Each lane takes a row. Those of one expert make tiles, and so do those that have none.
  template <class Id>
  __device__ void find_unsorted(const Arguments& in, uint32 tile) {
    const uint32 lane = threadIdx.x % 32, below = (1U << lane) - 1;
    const uint32 own = lane < in.m ? in.routes.expert_of<Id>(lane) : ~0U;
    const uint32 rank = __popc(__match_any_sync(~0U, own) & below);
    const bool leads = lane < in.m && rank % TOKENS == 0;
    const uint32 earlier = __popc(__ballot_sync(~0U, leads) & below);
    const uint32 leader = __ballot_sync(~0U, leads && earlier == tile);
    if (!leader) return;
    expert = __shfl_sync(~0U, own, __ffs(leader) - 1);
    const uint32 first = __shfl_sync(~0U, rank, __ffs(leader) - 1);
    members = __ballot_sync(~0U, own == expert && rank - first < TOKENS);
    routed = __popc(members);
  }
};
