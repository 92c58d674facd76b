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
//   FOLDED               whether the weights' map has a gate's halves as an axis
//   BATCHED, WIDTH       whether there are batches; the columns of out that a thread writes at once
//   BLOCKS, REGISTERS, PRODUCER_REGISTERS, SHARED_BYTES   how a multiprocessor is divided
#include "epilogue.cuh"
#include "factors.cuh"
#include "loaders.cuh"
#include "outbox.cuh"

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
        prefetch_box(in.weights, weight_box(in, job, job.first_step + i, row));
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
          load_weights(in, job, step, shared.stages[turn.stage], full);
          if (!GATHERS) load_rows(in, job, step, schedule.rank, shared.stages[turn.stage], full);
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
      turn.advance();
      if (++whose == CONVERTERS) whose = 0;
    }
    if (!schedule.advance(in)) return;
    job = schedule.job(in);
  }
}

// racecheck does not see that one lane releases a stage for its whole warp. Set this to run it.
constexpr bool EVERY_LANE_RELEASES = false;

// With the condition around it, the __syncwarp would make ptxas serialize the wgmmas.
__device__ void release(Barrier& empty, bool taken = true) {
  const uint32 lane = threadIdx.x % 32;
  __syncwarp();
  if (SHARE == 1 && (lane == 0 || EVERY_LANE_RELEASES) && taken) empty.arrive();
  for (int i = 0; SHARE > 1 && i < (EVERY_LANE_RELEASES ? SHARE : 1); ++i) {
    if ((lane < SHARE || EVERY_LANE_RELEASES) && taken) empty.arrive_in((lane + i) % SHARE);
  }
}

template <int HEIGHT>
struct Height {
  static constexpr int TOKENS = HEIGHT;

  template <class T, int N>
  __device__ static auto& first_of(T (&sums)[N]) {
    return reinterpret_cast<T(&)[HEIGHT / 2]>(sums);
  }
};

// work(the least Height, in units from LEAST to MOST, that has so many tokens). An expert's tile
// is seldom full. With a whole loop for each height, ptxas would run out of registers.
template <int LEAST = 1, int MOST = TOKENS / UNIT, class Work>
__device__ __forceinline__ void at_height(uint32 tokens, Work work) {
  if constexpr (LEAST == MOST) {
    work(Height<MOST * UNIT>{});
  } else {
    constexpr int middle = MOST - LEAST > 3 ? MOST - 3 : (LEAST + MOST) / 2;  // the high are common
    if (tokens > middle * UNIT) return at_height<middle + 1, MOST>(tokens, work);
    at_height<LEAST, middle>(tokens, work);
  }
}

// Multiplies one stage, for the tiles from the group's `first` on that go together. While a chunk's
// wgmmas run, the next is decoded. Unless their sums are to be scaled, the last are left running,
// and it is the stage before that is `done` with.
template <class Done>
__device__ __forceinline__ void multiply(const Stage& stage, const Factors& factors, int group,
                                         int first, uint32 round, uint32 tokens,
                                         Sums<Product, TOGETHER>& products, Sums<Sum>& sums,
                                         Done done) {
  const Descriptor x(stage.x);
  const int tile = group * TILES + first;
  Chunk<> chunk, next;
  SpanScales scales;
  next.load(stage, factors, round, tile, 0);
#pragma unroll
  for (int start = 0; start < STEP; start += CHUNK) {
    chunk = next;
    if (start + CHUNK < STEP) next.load(stage, factors, round, tile, start + CHUNK);
    Chunk<>::Operand weights[CHUNK / DEPTH][TOGETHER];
#pragma unroll
    for (int i = 0; i < CHUNK / DEPTH * TOGETHER; ++i) {
      weights[i / TOGETHER][i % TOGETHER] = chunk.operand(i % TOGETHER, i / TOGETHER * DEPTH);
    }
    at_height(tokens, [&](auto height) {
      constexpr int HEIGHT = decltype(height)::TOKENS;
      Product brief[HEIGHT / 2];  // for spans that end in this chunk, and so need not outlive it
      const auto products_of = [&](int t) -> auto& {
        return SCALES_SUMS && UNIT < TOKENS && SPAN <= CHUNK ? brief : height.first_of(products[t]);
      };
#pragma unroll
      for (int k = start; k < start + CHUNK; k += DEPTH) {
        const bool afresh = SCALES_SUMS && k % SPAN == 0;
        const int byte = k * sizeof(X);
        // Later, it would queue behind the wgmmas.
        if (afresh) scales.read<HEIGHT>(factors, k / SPAN, tile);
        if (k == start || afresh) begin_products();
#pragma unroll
        for (int t = 0; t < TOGETHER; ++t) {
          const uint64 rows = x.at(byte / 128 * sizeof stage.x[0] + byte % 128);
          wgmma(products_of(t), weights[(k - start) / DEPTH][t], rows, !afresh);
        }
        if (SCALES_SUMS && (k + DEPTH) % SPAN == 0) {
          end_products();
          wait_for_products<0>();
          if (k + DEPTH == STEP && first == TILES - 1) done();
          scales.add<HEIGHT>(height.first_of(sums[first]), products_of(0));
        } else if (k + DEPTH == start + CHUNK) {
          end_products();
        }
      }
    });
    if (!SCALES_SUMS || (start + CHUNK) % SPAN != 0) wait_for_products<1>();
    if (!SCALES_SUMS && start == 0) done();
  }
}

template <class A, class B>
__device__ auto& first_if_scaling_sums(A& a, B& b) {
  if constexpr (SCALES_SUMS) {
    return a;
  } else {
    return b;
  }
}

__device__ void consume(const Arguments& in, Schedule schedule, Job job, Shared& shared,
                        int group) {
  Turn turn;
  Outbox outbox(in, shared, group);
  const uint32 pace = (TOKENS + job.steps - 1) / job.steps;
  while (true) {
    Sums<Sum> sums = {};
    Sums<Product, TOGETHER> span_sums = {};
    uint32 previous = 0;
    if (!SCALES_SUMS) pin(sums);
    __builtin_assume(job.steps > 0);
#pragma unroll 1
    for (uint32 step = 0; step < job.steps; ++step, previous = turn.stage, turn.advance()) {
      shared.full[turn.stage].wait(turn.parity);
      const Factors& factors = shared.factors[turn.stage];
      uint32 round = 0;
      const auto done = [&] {
        const bool taken = SCALES_SUMS || (step > 0 && round == 0);
        release(shared.empty[SCALES_SUMS ? turn.stage : previous], taken);
      };
      const uint32 rounds = REPEATS ? factors.rounds : 1;
#pragma unroll 1
      do {
#pragma unroll
        for (int first = 0; first < TILES; first += TOGETHER) {
          multiply(shared.stages[turn.stage], factors, group, first, round, job.routed_tokens,
                   first_if_scaling_sums(span_sums, sums), sums, done);
        }
      } while (REPEATS && __any_sync(~0U, ++round < rounds));
      if (PERSISTENT) outbox.send((step + 1) * pace);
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
