// The loaders of a tile's rows and weights.
#pragma once

#include "schedule.cuh"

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

__device__ auto weight_box(const Arguments& in, const Job& job, uint32 step, int row) {
  const uint32 byte = step * ROW_BYTES, batch = in.weight_batches > 1 ? job.batch : 0;
  if constexpr (FOLDED) {
    return FoldedBox{byte, job.column / TURN_ROWS, batch};
  } else {
    return Box{byte, job.weight_row(in, row), batch};
  }
}

__device__ void load_weights(const Arguments& in, const Job& job, uint32 step, Stage& stage,
                             Barrier& full) {
#pragma unroll
  for (int row = 0; row < ROWS; row += BOX_ROWS) {
    copy_box(stage.weights[row], in.weights, weight_box(in, job, step, row), full);
  }
}

// Eight threads take 128 bytes of a row, and swizzle them as the copy engine would.
class Gatherer {
  static constexpr int LINES = GATHERS ? 4 * GATHERERS : TOKENS;  // rows that are copied at once
  static_assert(TOKENS % LINES == 0);

  uint32 line = threadIdx.x % 128 / 8, sixteenth = threadIdx.x % 8;
  uint32 tokens, rows[TOKENS / LINES];

 public:
  __device__ Gatherer(const Arguments& in, const Job& job) : tokens(job.tokens(in)) {
#pragma unroll
    for (int i = 0; i < TOKENS / LINES; ++i) rows[i] = job.x_row(in, i * LINES + line);
  }

  // The stage's other rows keep what they had, which reaches only results that are dropped.
  __device__ void load(const Arguments& in, uint32 step, Stage& stage, Barrier& full) const {
#pragma unroll
    for (int box = 0; box < X_BOXES; ++box) {
      const uint32 length = in.k * sizeof(X);
      const uint32 byte = (step * X_BOXES + box) * 128 + sixteenth * 16;
      const uint32 count = min(length - min(byte, length), 16U);
      const uint8* start = in.x_start + (count ? byte : 0);
#pragma unroll
      for (int i = 0; i < TOKENS / LINES; ++i) {
        const uint32 row = i * LINES + line;
        const uint32 swizzled = line * 128 + (sixteenth ^ (i * LINES % 8 + line) % 8) * 16;
        const uint32 to = shared_address(stage.x[box][i * LINES]) + swizzled;
        copy_bytes(to, start, rows[i], in.x_pitch, count, row < tokens);
      }
    }
    full.arrive_after_copies();
  }
};
