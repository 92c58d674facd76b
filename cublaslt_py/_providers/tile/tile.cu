// x (M, K) times weights (N, K) on Hopper, as a pipeline: a producer warpgroup fills a ring of
// stages through the copy engine, and GROUPS of consumers multiply them with wgmma. The weights are
// wgmma's operand of 64 rows, which may come from registers, so few tokens waste nothing.
//
// Given, besides the names of the formula and the routes:
//   X, Weight            the operands; a narrower Weight is decoded to Half
//   wgmma(), Product     the instruction for them, and the type in which it sums
//   BlockScaleA, BlockScaleB, ZeroB   or Absent. Their blocks' sides are 2 to the power of
//                        A_ROW_SHIFT, A_COLUMN_SHIFT, B_ROW_SHIFT, B_COLUMN_SHIFT, ZERO_ROW_SHIFT
//                        and ZERO_COLUMN_SHIFT
//   HOST_ZERO, WHOLE_ZERO   whether the zero point is a number, and whether a Half holds it
//   SPAN                 the part of K over which no scale or zero point changes
//   SCALES_SUMS, Sum     whether each span's sums are scaled, not the weights; their total's type
//   REPEATS              whether weights that could overflow a Half are multiplied in parts
//   TOKENS, GROUPS, TILES   a block's tile: TOKENS of x by GROUPS x TILES x 64 weight rows
//   STEP, STAGES, CHUNK  the part of K in a stage, their number, and the part decoded at once
//   SPLIT, SHARE         how many blocks of a cluster split K, or else share their tokens
//   PERSISTENT           whether a block takes many tiles
//   UNIT                 an expert's tile is multiplied for the multiple of this that it needs
//   GATHERS              whether x's rows are taken in the routes' order, and not as they lie
//   WINDOW_AXES          those of the image whose windows are the rows, or 0
//   COLUMN_RUN           the tokens in one store, if out is dense down its columns; or 0
//   ONE_BLOCK            whether one block of scales covers a warpgroup's rows, or each half's
//   SWAPPED              whether the tokens are the operand of 64 rows instead
//   FOLDED               whether the weights' map has a gate's halves as an axis
//   BATCHED, WIDTH       whether there are batches; the columns of out that a thread writes at once
//   BLOCKS, REGISTERS, PRODUCER_REGISTERS, SHARED_BYTES   how a multiprocessor is divided
#include "epilogue.cuh"
#include "loaders.cuh"
#include "products.cuh"

// Waiting for scales takes as long as waiting for weights, so warps take turns at them. Where the
// consumers decode, a warp gets few cycles, and the first does nothing but keep the copies going.
constexpr int COPIERS = DECODES || !HAS_FACTORS;
constexpr int CONVERTERS = !HAS_FACTORS ? 0 : STAGES < 4 - COPIERS ? STAGES : 4 - COPIERS;
constexpr int PRODUCERS = COPIERS + CONVERTERS > GATHERERS ? COPIERS + CONVERTERS : GATHERERS;

// Keeps memory busy while the kernel before this one ends. The L2 is coherent, so this reads
// nothing early: what that kernel writes later replaces what is fetched here.
__device__ void prefetch(const Arguments& in, const Job& job, int warp) {
  if (warp == 0 && is_elected()) {
    prefetch_map(GATHERS ? in.weights : in.x);
    for (uint32 i = 0; i < min(job.steps, uint32(in.prefetch_steps)); ++i) {
#pragma unroll
      for (int row = 0; row < ROWS; row += BOX_ROWS) {
        prefetch_box(in.weights, weight_box(in, job, Depth::of(in, job, job.first_step + i), row));
      }
    }
  }
  if (threadIdx.x >= ROWS) return;
  const uint32 row = min(job.weight_row(in, threadIdx.x), uint32(in.n) - 1);
  const uint32 k = min(job.first_step * STEP, uint32(in.k) - 1);
  const Batch batch = job.indices(in);
  in.block_scale_b.prefetch(batch, row >> B_ROW_SHIFT, k >> B_COLUMN_SHIFT);
  in.zero_b.prefetch(batch, row >> ZERO_ROW_SHIFT, k >> ZERO_COLUMN_SHIFT);
  in.formula.scale_b.prefetch(batch, 0, row);
  in.formula.bias.prefetch({}, 0, row);
}

__device__ void produce(const Arguments& in, Schedule schedule, Job job, Shared& shared, int warp) {
  Turn turn;
  uint32 whose = 0;
  while (true) {
    Gatherer gatherer(in, job);
    WindowLoader windows(in, job, schedule.rank);
    const StepFactors unread(in, job);
    for (uint32 step = job.first_step; step < job.first_step + job.steps; ++step) {
      Barrier& full = shared.full[turn.stage];
      const auto wait_until_empty = [&] { shared.empty[turn.stage].wait(turn.parity ^ 1); };
      const bool converts = HAS_FACTORS && warp == COPIERS + whose;
      StepFactors factors = unread;
      if (GATHERS && converts) factors.read(in, job, step);  // while it waits to gather
      if (warp == (COPIERS ? 0 : whose)) {
        wait_until_empty();
        if (is_elected()) {
          full.expect(BOXED_BYTES);
          Stage& stage = shared.stages[turn.stage];
          load_weights(in, job, WINDOW_AXES ? windows.depth : Depth::of(in, job, step), stage,
                       full);
          if (WINDOW_AXES) windows.load(in, stage, full);
          if (!WINDOW_AXES && !GATHERS) load_rows(in, job, step, schedule.rank, stage, full);
          full.arrive();
        }
      }
      if (warp < GATHERERS) {
        wait_until_empty();
        gatherer.load(shared.stages[turn.stage], full);
      }
      if (converts) {
        if (!GATHERS) factors.read(in, job, step);
        wait_until_empty();
        factors.store(in, shared.factors[turn.stage]);
        full.arrive();
      }
      if (WINDOW_AXES) windows.advance(in);
      turn.advance();
      if (++whose == CONVERTERS) whose = 0;
    }
    if (!schedule.advance(in)) return;
    job = schedule.job(in);
  }
}

__device__ void consume(const Arguments& in, Schedule schedule, Job job, Shared& shared,
                        int group) {
  Turn turn;
  Outbox outbox(in, shared, group);
  const uint32 pace = (TOKENS + job.steps - 1) / job.steps;
  while (true) {
    Sums<Sum> sums = {};
    uint32 previous = 0;
    const auto take_all = [&](auto heights) {
      take_steps<decltype(heights)>(job, shared, group, turn, previous, outbox, pace, sums);
    };
    if constexpr (SCALES_SUMS) {
      Heights<>::fit(job.routed_tokens, take_all);
    } else {
      pin(sums);
      take_all(Heights<>{});
    }
    if constexpr (PERSISTENT) {
      TileTerms terms(in, job, group);
      wait_for_products<0>();
      pin(sums);
      if (!SCALES_SUMS) release(shared.empty[previous]);
      outbox.fill(in, terms, sums);
    } else {
      wait_for_products<0>();
      pin(sums);
      write_tile(in, schedule, job, shared, sums, group);
      __syncwarp();
    }
    if (!schedule.advance(in)) break;
    job = schedule.job(in);
    if (schedule.needs(group)) continue;
#pragma unroll 1
    for (uint32 step = 0; step < job.steps; ++step, turn.advance()) {
      shared.full[turn.stage].wait(turn.parity);
      release(shared.empty[turn.stage]);
      outbox.send((step + 1) * pace);
    }
    break;
  }
  if (PERSISTENT) outbox.send(TOKENS);
  if (CLUSTER > 1) sync_cluster();  // the others may still use this block's memory
}

extern "C" __global__ void __launch_bounds__(128 * (GROUPS + 1), BLOCKS)
    tile(const __grid_constant__ Arguments in) {
  extern __shared__ __align__(1024) uint8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int warp = __shfl_sync(~0U, threadIdx.x / 32, 0);  // which shows that it is uniform
  const Schedule schedule;
  Job job = schedule.dense_job(in);  // with routes, a guess that all experts have equally many
  if (warp == 4 * GROUPS && threadIdx.x % 32 < STAGES) {
    shared.full[threadIdx.x % 32].start(1 + 32 * (HAS_FACTORS + GATHERERS));
    shared.empty[threadIdx.x % 32].start((EVERY_LANE_RELEASES ? 128 : 4) * GROUPS * SHARE);
    publish_barriers();
  }
  if (!ROUTED || job.batch < in.routes.experts) prefetch(in, job, warp);
  SHARE > 1 ? sync_cluster() : __syncthreads();
  wait_for_predecessor();
  if (ROUTED) job = schedule.job(in);  // which is in bounds, and is read along with the count
  if (ROUTED && schedule.item >= Schedule::items(in)) return;
  if (warp >= 4 * GROUPS) {
    give_registers<PRODUCER_REGISTERS>();
    if (warp % 4 < PRODUCERS) produce(in, schedule, job, shared, warp % 4);
  } else {
    take_registers<REGISTERS>();
    consume(in, schedule, job, shared, warp / 4);
  }
}
