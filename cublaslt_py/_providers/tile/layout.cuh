// The tile kernel's sizes, its arguments and its shared memory.
#pragma once

#include "formula.cuh"
#include "hopper.cuh"
#include "pairs.cuh"
#include "routes.cuh"

constexpr bool DECODES = bits_of<Weight> < bits_of<X>;
constexpr int DEPTH = 32 / sizeof(X);  // of K, in one wgmma
constexpr int GROUP_ROWS = 64 * TILES, ROWS = GROUPS * GROUP_ROWS;
constexpr int HALVES = GATED ? 2 : 1;               // a warpgroup takes the same rows of both
constexpr int GROUP_COLUMNS = GROUP_ROWS / HALVES;  // of out
constexpr int X_BOXES = STEP * sizeof(X) / 128, ROW_BYTES = STEP * bits_of<Weight> / 8;
// Sums that are to be scaled need a second set of registers, which a warpgroup's tiles share.
constexpr int TOGETHER = SCALES_SUMS ? 1 : TILES;
constexpr bool SCATTERS = present<Order>;  // the rows of out
constexpr bool BY_COLUMNS = COLUMN_RUN > 0;
constexpr int SPANS = STEP / SPAN, CLUSTER = SPLIT * SHARE;
// For sync_threads: one for all consumers, then one for each warpgroup.
constexpr int CONSUMERS_BARRIER = 1, GROUP_BARRIER = 2;

constexpr bool HAS_ZERO = present<ZeroB> || HOST_ZERO;
constexpr bool HAS_FRACTION = HAS_ZERO && !WHOLE_ZERO;
constexpr bool SCALES_WEIGHTS = present<BlockScaleB> && !SCALES_SUMS;
// The words that two weight rows need for a span: their scales, then their zero point's parts.
constexpr int ZERO_WORD = !present<BlockScaleB> ? 0 : SCALES_SUMS ? 2 : 1;
constexpr int USED_WORDS = ZERO_WORD + (HAS_ZERO ? WHOLE_ZERO ? 1 : 2 : 0);
constexpr int FACTOR_WORDS = USED_WORDS == 3 ? 4 : USED_WORDS;
constexpr bool HAS_FACTORS = FACTOR_WORDS > 0 || present<BlockScaleA>;

static_assert(X_BOXES >= 1 && (ROW_BYTES == 128 || (DECODES && ROW_BYTES < 128)));
static_assert(STEP % SPAN == 0 && SPAN % DEPTH == 0, "no wgmma crosses a block of scales");
static_assert(SCALES_SUMS || (!present<BlockScaleA> && (DECODES || !present<BlockScaleB>)));
static_assert(SPLIT == 1 || (SHARE == 1 && !PERSISTENT), "a cluster has one job");
static_assert(!SWAPPED || (ONE_BLOCK && SPANS == 1 && TOKENS == GROUP_ROWS && UNIT == 64));
static_assert(!ROUTED || PERSISTENT, "only the device knows how many tiles there are");
static_assert((ROUTED || UNIT == TOKENS) && (!GATHERS || SHARE == 1));
static_assert(!WINDOW_AXES || !(ROUTED || BATCHED || present<BlockScaleA> || present<BlockScaleB>));

using TileFormula = FormulaFor<sizeof(X) == 1 && !HAS_FACTORS>;

struct WindowAxis {
  int64 windows, taps, stride, dilation, before;
};

struct Arguments {
  TensorMap x, weights;
  Shape shape;  // of out
  int64 n, k;
  int64 x_batches, weight_batches;  // in the maps: 1 where all batches share the matrix
  int64 tap_steps, image_rows;
  WindowAxis axes[WINDOW_AXES ? WINDOW_AXES : 1];  // from the innermost out
  int64 token_tiles, row_tiles, band, items, prefetch_steps;
  Matrix<BlockScaleA, BlockScaleARuns> block_scale_a;
  Matrix<BlockScaleB, BlockScaleBRuns> block_scale_b;
  Matrix<ZeroB, ZeroBRuns> zero_b;
  complex128 host_zero;
  Routes routes;
  const uint8* x_start;  // with the next, for gathering
  int64 x_pitch;
  TileFormula formula;
};

// Element i of a tile is for row lane / 4 + 8 * (i / 2 % 2) of the warp's 16, and for token
// 8 * (i / 4) + 2 * (lane % 4) + i % 2. If they are SWAPPED, a tile is 64 tokens by all the group's
// weight rows, and the two change places.
template <class T>
using Sums = T[TILES][TOKENS / 2];

// STEP of K. Each row is swizzled over its own length.
struct Stage {
  uint8 x[X_BOXES][TOKENS][128];
  uint8 weights[ROWS][ROW_BYTES];
};

// For rows r and r + 8, which one thread holds.
struct alignas(FACTOR_WORDS ? 4 * FACTOR_WORDS : 4) RowFactors {
  uint32 words[FACTOR_WORDS ? FACTOR_WORDS : 1];
};

// A stage's scales and zero points, converted for use.
struct alignas(16) Factors {
  RowFactors rows[FACTOR_WORDS ? SPANS * (1 + REPEATS) : 1][FACTOR_WORDS ? ROWS / 2 : 1];
  alignas(8) float tokens[present<BlockScaleA> ? SPANS : 1][present<BlockScaleA> ? TOKENS : 1];
  uint32 rounds;  // if it REPEATS: how often the stage is multiplied
};

// A warpgroup turns its sums around here. The padding spreads a warp's writes over the banks.
using Staging = Sum[TOKENS][GROUP_ROWS + 4];
constexpr int PITCH = GROUP_COLUMNS * sizeof(Out);  // of a token's results in a group's outbox

struct Shared {
  Stage stages[STAGES];
  uint8 results[PERSISTENT ? GROUPS * TOKENS * PITCH : 16];
  uint32 out_rows[SCATTERS ? GROUPS : 1][SCATTERS ? TOKENS : 4];  // of those results
  Factors factors[STAGES];
  Barrier full[STAGES], empty[STAGES];

  // A block with only one tile has no more use for its stages.
  __device__ Staging& staging(int group) { return reinterpret_cast<Staging*>(stages)[group]; }
};

static_assert(sizeof(Stage) % 1024 == 0, "the swizzle repeats every 1024 bytes");
static_assert(PERSISTENT || GROUPS * sizeof(Staging) <= STAGES * sizeof(Stage));
static_assert(sizeof(Shared) <= SHARED_BYTES);

// A place in the ring of stages.
struct Turn {
  uint32 stage = 0, parity = 0;

  __device__ void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};
