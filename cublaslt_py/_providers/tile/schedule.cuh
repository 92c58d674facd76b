// The scheduler, which deals tiles to blocks, and the loaders of a tile's rows and weights.
#pragma once

#include "layout.cuh"

// The halves of a gated product take turns in a stage. An outbox needs both in one thread.
constexpr int BOX_ROWS = !GATED ? ROWS : PERSISTENT ? 8 : GROUP_COLUMNS;

// A tile of out, and the steps of K that this block takes for it.
struct Job {
  uint32 batch, token, column, first_step, steps;

  __device__ Batch indices(const Arguments& in) const { return in.shape.batch(batch); }

  // Of a row in the stage. Past the end of out it is some other row, whose result is dropped.
  __device__ uint32 weight_row(const Arguments& in, int row) const {
    if (!GATED) return column + row;
    const int box = row / BOX_ROWS;
    return column + box / 2 * BOX_ROWS + row % BOX_ROWS + box % 2 * uint32(in.formula.width);
  }
};

// The blocks of a cluster take one item: parts of its K, or neighbouring weights for its tokens.
// Items go down the tokens first, or for persistent blocks down a band of them, so that those that
// run at once share most of their reads.
struct Schedule {
  uint32 rank = blockIdx.x % CLUSTER, item = blockIdx.x / CLUSTER;
  uint32 dealt = 0, helper = 0, helpers = 1;

  // Where the last items would leave most blocks idle, several take each, with some of its groups.
  __device__ bool advance(const Arguments& in) {
    const uint32 clusters = gridDim.x / CLUSTER, own = blockIdx.x / CLUSTER;
    if (!PERSISTENT || (dealt += clusters) >= uint32(in.items)) return false;
    const uint32 left = in.items - dealt;
    item = dealt + own;
    if (left >= clusters) return true;
    helpers = min(clusters / left, uint32{GROUPS});
    helper = own / left;
    item -= helper * left;
    return helper < helpers;
  }

  __device__ bool needs(uint32 group) const { return helpers == 1 || group % helpers == helper; }

  __device__ Job job(const Arguments& in) const {
    const uint32 down = in.token_tiles, across = in.row_tiles, band = in.band;
    const uint32 batch = BATCHED ? item / (down * across) : 0, place = item - batch * down * across;
    const uint32 top = PERSISTENT ? place / (band * across) * band : 0;
    const uint32 height = PERSISTENT ? min(band, down - top) : down, within = place - top * across;
    const uint32 row_tile = within / height * SHARE + rank % SHARE;
    const uint32 steps = (uint32(in.k) + STEP - 1) / STEP;
    const uint32 part = rank % SPLIT, first = steps * part / SPLIT,
                 end = steps * (part + 1) / SPLIT;
    return {batch, (top + within % height) * TOKENS, row_tile * (ROWS / HALVES), first,
            end - first};
  }
};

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

__device__ Box weight_box(const Arguments& in, const Job& job, uint32 step, int row) {
  return {step * ROW_BYTES, job.weight_row(in, row), in.weight_batches > 1 ? job.batch : 0};
}

__device__ void load_weights(const Arguments& in, const Job& job, uint32 step, Stage& stage,
                             Barrier& full) {
#pragma unroll
  for (int row = 0; row < ROWS; row += BOX_ROWS) {
    copy_box(stage.weights[row], in.weights, weight_box(in, job, step, row), full);
  }
}
