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
//   ONE_BLOCK            whether one block of scales covers a warpgroup's rows, or each half's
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

// An expert's tile is seldom full, so its wgmmas have code for each height from LEAST to MOST
// units. With a whole loop for each, ptxas would run out of registers.
template <int LEAST = 1, int MOST = TOKENS / UNIT>
struct Heights {
  static constexpr int HIGHEST = MOST * UNIT;

  // work(the one height that is just enough for so many tokens).
  template <class Work>
  __device__ __forceinline__ static void fit(uint32 tokens, Work work) {
    if constexpr (LEAST == MOST) {
      work(Heights{});
    } else {
      constexpr int middle = MOST - LEAST > 3 ? MOST - 3 : (LEAST + MOST) / 2;  // most are high
      if (tokens > middle * UNIT) return Heights<middle + 1, MOST>::fit(tokens, work);
      Heights<LEAST, middle>::fit(tokens, work);
    }
  }

  template <class T, int N>
  __device__ static auto& part_of(T (&sums)[N]) {
    return reinterpret_cast<T(&)[HIGHEST / 2]>(sums);
  }
};

template <class A, class B>
__device__ auto& first_if_scaling_sums(A& a, B& b) {
  if constexpr (SCALES_SUMS) {
    return a;
  } else {
    return b;
  }
}

// A group that waits for each span's wgmmas can send results and await the next stage meanwhile.
constexpr bool DOES_CHORES_EARLY = ROUTED && SCALES_SUMS;

// Multiplies one stage, for the tiles from the group's `first` on that go together. While a chunk's
// wgmmas run, the next is decoded. Unless their sums are to be scaled, the last are left running,
// and it is the stage before that is `done` with.
template <class AnyOf, class Done, class Chores>
__device__ __forceinline__ void multiply(const Stage& stage, const Factors& factors, int group,
                                         int first, uint32 round, uint32 tokens, SpanScales& scales,
                                         Product (&span_sums)[AnyOf::HIGHEST / 2], Sums<Sum>& sums,
                                         Done done, Chores chores) {
  const Descriptor x(stage.x);
  const int tile = group * TILES + first;
  Chunk<> chunk, next;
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
    AnyOf::fit(tokens, [&](auto height) {
      constexpr int HEIGHT = decltype(height)::HIGHEST;
#pragma unroll
      for (int k = start; k < start + CHUNK; k += DEPTH) {
        const bool afresh = SCALES_SUMS && k % SPAN == 0;
        const int byte = k * sizeof(X);
        if (afresh && (first == 0 || !SpanScales::SERVES_ALL_TILES)) {
          scales.read<HEIGHT>(factors, k / SPAN, tile);  // later, it would queue behind the wgmmas
        }
        if (k == start || afresh) begin_products();
#pragma unroll
        for (int t = 0; t < TOGETHER; ++t) {
          const uint64 rows = x.at(byte / 128 * sizeof stage.x[0] + byte % 128);
          auto& products = height.part_of(first_if_scaling_sums(span_sums, sums[t]));
          wgmma(products, weights[(k - start) / DEPTH][t], rows, !afresh);
        }
        if (SCALES_SUMS && (k + DEPTH) % SPAN == 0) {
          end_products();
          const bool is_last = k + DEPTH == STEP && first == TILES - 1;
          if (DOES_CHORES_EARLY && is_last) chores();
          wait_for_products<0>();
          if (is_last) done();
          scales.add<HEIGHT>(height.part_of(sums[first]), height.part_of(span_sums));
        } else if (k + DEPTH == start + CHUNK) {
          end_products();
        }
      }
    });
    if (!SCALES_SUMS || (start + CHUNK) % SPAN != 0) wait_for_products<1>();
    if (!SCALES_SUMS && start == 0) done();
  }
}

// All of a job's steps. `previous` becomes the last one's stage.
template <class AnyOf>
__device__ __forceinline__ void take_steps(const Job& job, Shared& shared, int group, Turn& turn,
                                           uint32& previous, Outbox& outbox, uint32 pace,
                                           Sums<Sum>& sums) {
  if (DOES_CHORES_EARLY) shared.full[turn.stage].wait(turn.parity);
  __builtin_assume(job.steps > 0);
#pragma unroll 1
  for (uint32 step = 0; step < job.steps; ++step, previous = turn.stage, turn.advance()) {
    if (!DOES_CHORES_EARLY) shared.full[turn.stage].wait(turn.parity);
    const Factors& factors = shared.factors[turn.stage];
    uint32 round = 0;
    const auto done = [&] {
      const bool taken = SCALES_SUMS || (step > 0 && round == 0);
      release(shared.empty[SCALES_SUMS ? turn.stage : previous], taken);
    };
    const auto chores = [&] {
      if (PERSISTENT) outbox.send((step + 1) * pace);
      Turn next = turn;
      if (step + 1 < job.steps) next.advance();
      if (DOES_CHORES_EARLY) shared.full[next.stage].wait(next.parity);
    };
    const uint32 rounds = REPEATS ? factors.rounds : 1;
    SpanScales scales;
    Product span_sums[AnyOf::HIGHEST / 2];
#pragma unroll 1
    do {
#pragma unroll
      for (int first = 0; first < TILES; first += TOGETHER) {
        multiply<AnyOf>(shared.stages[turn.stage], factors, group, first, round, job.routed_tokens,
                        scales, span_sums, sums, done, chores);
      }
    } while (REPEATS && __any_sync(~0U, ++round < rounds));
    if (!DOES_CHORES_EARLY) chores();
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
