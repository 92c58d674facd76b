// The scheduler, which deals tiles to blocks.
#pragma once

#include "layout.cuh"

// The halves of a gated product take turns in a stage. An outbox needs both in one thread.
constexpr int TURN_ROWS = !GATED ? ROWS : PERSISTENT ? 8 : GROUP_COLUMNS;

// A tile of out, and the steps of K that this block takes for it.
struct Job {
  uint32 batch, token, column, first_step, steps;
  uint32 routed_tokens;  // with routes, batch is the expert, and token a place in their order

  __device__ Batch indices(const Arguments& in) const { return in.shape.batch(batch); }

  __device__ uint32 tokens(const Arguments& in) const {
    return ROUTED ? routed_tokens : min(uint32(in.shape.rows) - token, uint32{TOKENS});
  }

  // Of the tile's token i. Past the last it is another, whose result is dropped.
  __device__ uint32 out_row(const Arguments& in, uint32 i) const {
    if (ROUTED) return in.routes.out_row(token + min(i, routed_tokens - 1));
    return min(token + i, uint32(in.shape.rows) - 1);
  }

  __device__ uint32 x_row(const Arguments& in, uint32 i) const { return out_row(in, i) / SHARING; }

  // Of a row in the stage. Past the end of out it is some other row, whose result is dropped.
  __device__ uint32 weight_row(const Arguments& in, int row) const {
    if (!GATED) return column + row;
    const int turn = row / TURN_ROWS;
    return column + turn / 2 * TURN_ROWS + row % TURN_ROWS + turn % 2 * uint32(in.formula.width);
  }
};

// The blocks of a cluster take one item: parts of its K, or neighbouring weights for its tokens.
// Items go down the tokens first, or for persistent blocks down a band of them, so that those that
// run at once share most of their reads.
struct Schedule {
  uint32 rank = blockIdx.x % CLUSTER, item = blockIdx.x / CLUSTER;
  uint32 dealt = 0, helper = 0, helpers = 1;

  __device__ static uint32 items(const Arguments& in) {
    return ROUTED ? in.routes.tile_count() * uint32(in.row_tiles) : in.items;
  }

  // Where the last items would leave most blocks idle, several take each, with some of its groups.
  __device__ bool advance(const Arguments& in) {
    const uint32 clusters = gridDim.x / CLUSTER, own = blockIdx.x / CLUSTER;
    if (!PERSISTENT || (dealt += clusters) >= items(in)) return false;
    const uint32 left = items(in) - dealt;
    item = dealt + own;
    if (left >= clusters) return true;
    helpers = min(clusters / left, uint32{GROUPS});
    helper = own / left;
    item -= helper * left;
    return helper < helpers;
  }

  __device__ bool needs(uint32 group) const { return helpers == 1 || group % helpers == helper; }

  __device__ Job job(const Arguments& in) const { return ROUTED ? routed_job(in) : dense_job(in); }

  __device__ Job routed_job(const Arguments& in) const {
    const uint32 across = in.row_tiles, steps = (uint32(in.k) + STEP - 1) / STEP;
    const Piece piece = Routes::piece<TOKENS, UNIT>(in.routes.band_of(item / across), item, across);
    const uint32 row_tile = piece.across * SHARE + rank % SHARE;
    return {piece.expert, piece.first, row_tile * (ROWS / HALVES), 0, steps, piece.rows};
  }

  __device__ Job dense_job(const Arguments& in) const {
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
