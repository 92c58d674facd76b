// For a convolution whose result has its channels first: out is dense down its columns, for an
// image at a time. The tokens of a tile may come from several images.
#pragma once

#include "layout.cuh"

// The same elements of out and of the addend, whose batches are the images.
__device__ Run in_image(const Arguments& in, Run run) {
  if (!BY_COLUMNS) return run;
  run.batch.index[0] = uint32(run.row) / uint32(in.image_rows);
  run.row = uint32(run.row) % uint32(in.image_rows);
  return run;
}

// How an outbox keeps and sends such results. A thread sends one run of tokens for many columns.
class ColumnSender {
  static constexpr int RUN = BY_COLUMNS ? COLUMN_RUN : 8, RUNS = TOKENS / RUN;
  static constexpr int OWN = (RUNS + 127) / 128, ACROSS = 128 * OWN / RUNS;
  static constexpr int AT_ONCE = 4;  // so that waits for shared memory overlap

  Out* starts[OWN] = {};  // null for tokens that do not exist

  __device__ static uint32 token(int i) { return (threadIdx.x % 128 + 128 * i) % RUNS * RUN; }
  __device__ static uint32 line(int i) { return (threadIdx.x % 128 + 128 * i) / RUNS; }

 public:
  static constexpr int LINES = ACROSS * AT_ONCE;  // columns that are written at once

  // Eight tokens lie together. Each eight has its columns in another order, to spread the banks.
  __device__ static uint8* place(uint8* results, uint32 token, uint32 column) {
    const uint32 eighth = token / 8;
    return results +
           ((eighth * GROUP_COLUMNS + (column ^ eighth % 8)) * 8 + token % 8) * sizeof(Out);
  }

  __device__ void aim(const Arguments& in, const Run& corner, uint32 tokens) {
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
      const Run run = in_image(in, {corner.batch, corner.row + token(i), corner.column});
      Out* const start = in.formula.out.data + in.formula.out.index(run.batch, run.row, run.column);
      starts[i] = token(i) < tokens && line(i) < ACROSS ? start : nullptr;
    }
  }

  __device__ void send(uint8* results, uint32 first, uint32 columns, int64 column_stride) const {
    Packed<Out, RUN> values[AT_ONCE][OWN];
#pragma unroll
    for (int j = 0; j < AT_ONCE * OWN; ++j) {
      const uint32 column = min(first + j / OWN * ACROSS + line(j % OWN), GROUP_COLUMNS - 1U);
      values[j / OWN][j % OWN].load(place(results, token(j % OWN), column));
    }
#pragma unroll
    for (int j = 0; j < AT_ONCE * OWN; ++j) {
      const uint32 column = first + j / OWN * ACROSS + line(j % OWN);
      Out* const start = starts[j % OWN];
      if (start && column < columns) values[j / OWN][j % OWN].store(start + column * column_stride);
    }
  }
};
