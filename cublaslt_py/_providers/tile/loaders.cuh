// The loaders of a tile's rows and weights.
#pragma once

#include "windows.cuh"

// In a FOLDED map, one box has all the turns of a gate's halves.
constexpr int BOX_ROWS = FOLDED ? ROWS : TURN_ROWS;
// The copy engine cannot gather, so the producer's first warps do.
constexpr int GATHERERS = !GATHERS ? 0 : TOKENS <= 16 ? 1 : TOKENS <= 32 ? 2 : 4;
constexpr int BOXED_BYTES = GATHERS ? sizeof(Stage::weights) : sizeof(Stage);

// Blocks that SHARE tokens each fetch some of them for all.
__device__ void load_rows(const Arguments& in, const Job& job, uint32 step, uint32 rank,
                          Stage& stage, Barrier& full) {
  const uint32 first = rank % SHARE * (TOKENS / SHARE), batch = in.x_batches > 1 ? job.batch : 0;
#pragma unroll
  for (int i = 0; i < X_BOXES; ++i) {
    const Box box{(step * X_BOXES + i) * 128, job.token + first, batch};
    copy_box<SHARE>(stage.x[i][first], in.x, box, full);
  }
}

__device__ auto weight_box(const Arguments& in, const Job& job, Depth depth, int row) {
  const uint32 byte = depth.step * ROW_BYTES, batch = in.weight_batches > 1 ? depth.batch : 0;
  if constexpr (FOLDED) {
    return FoldedBox{byte, job.column / TURN_ROWS, batch};
  } else {
    return Box{byte, job.weight_row(in, row), batch};
  }
}

__device__ void load_weights(const Arguments& in, const Job& job, Depth depth, Stage& stage,
                             Barrier& full) {
#pragma unroll
  for (int row = 0; row < ROWS; row += BOX_ROWS) {
    copy_box(stage.weights[row], in.weights, weight_box(in, job, depth, row), full);
  }
}

// One that stays in its own pair of registers through a loop. ptxas parts an integer's halves, and
// joins them in one pair for every copy, so that each waits for the one before to leave its queue.
// Below 2^52 a double's bits are a subnormal number, which adds as the integer does.
struct Address {
  double bits;

  __device__ void operator=(const uint8* to) { bits = __longlong_as_double(int64(to)); }
  __device__ void advance(int64 bytes) { bits += __longlong_as_double(bytes); }
  __device__ const uint8* pointer() const { return (const uint8*)__double_as_longlong(bits); }
};

// Eight threads take 128 bytes of a row, and swizzle them as the copy engine would.
class Gatherer {
  static constexpr int LINES = GATHERS ? 4 * GATHERERS : TOKENS;  // rows that are copied at once
  static_assert(TOKENS % LINES == 0);

  uint32 line = threadIdx.x % 128 / 8, sixteenth = threadIdx.x % 8;
  int rows_left, bytes_left;
  Address rows[TOKENS / LINES];

 public:
  __device__ Gatherer(const Arguments& in, const Job& job)
      : rows_left(job.tokens(in) - line), bytes_left(in.k * sizeof(X) - sixteenth * 16) {
#pragma unroll
    for (int i = 0; i < TOKENS / LINES; ++i) {
      rows[i] = in.x_start + job.x_row(in, i * LINES + line) * in.x_pitch + sixteenth * 16;
    }
  }

  // The next step. The stage's other rows keep what they had, for results that are dropped.
  __device__ void load(Stage& stage, Barrier& full) {
    const uint32 first = shared_address(stage.x) + line * 128 + (sixteenth ^ line % 8) * 16;
#pragma unroll
    for (int j = 0; j < X_BOXES * TOKENS / LINES; ++j) {
      const int box = j % X_BOXES, i = j / X_BOXES;
      const uint32 to = (first ^ i * LINES % 8 * 16) + (box * TOKENS + i * LINES) * 128;
      copy_bytes(to, rows[i].pointer() + box * 128, i * LINES < rows_left, box * 128 >= bytes_left);
    }
    full.arrive_after_copies();
    bytes_left -= X_BOXES * 128;
#pragma unroll
    for (Address& row : rows) row.advance(X_BOXES * 128);
  }
};
