// A consumer warpgroup's loop over the stages of one tile.
#pragma once

#include "factors.cuh"
#include "outbox.cuh"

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
// units. Where wgmmas outlast a step, a whole loop for each would take ptxas too many registers.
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

// With the tokens as wgmma's 64 rows, a thread needs two of their scales and not dozens, which
// leaves registers for a larger tile. The price is that heights go by 64.
template <int HEIGHT, class Done, class Chores>
__device__ __forceinline__ void multiply_swapped(const Stage& stage, const Factors& factors,
                                                 int group, Sums<Sum>& sums, Done done,
                                                 Chores chores) {
  const Descriptor x(stage.x), weights(stage.weights[group * GROUP_ROWS]);
  const uint32 token = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
  float halves[2];
  memcpy(halves, &factors.rows[0][group * GROUP_ROWS / 2], sizeof halves);
  Product own[TOKENS / 2];
#pragma unroll
  for (int t = 0; t < HEIGHT / 64; ++t) {
    const float tokens[2] = {factors.tokens[0][64 * t + token],
                             factors.tokens[0][64 * t + token + 8]};
    begin_products();
#pragma unroll
    for (int k = 0; k < STEP; k += DEPTH) wgmma(own, x.at(t * 64 * 128 + k), weights.at(k), k > 0);
    end_products();
    if (t == HEIGHT / 64 - 1) chores();
    wait_for_products<0>();
    if (t == HEIGHT / 64 - 1) done();
    pin(own);
#pragma unroll
    for (int i = 0; i < TOKENS / 2; ++i) {
      sums[t][i] += own[i] * (tokens[i / 2 % 2] * halves[GATED ? i / 4 % 2 : 0]);
    }
    pin(sums[t]);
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
    const Stage& stage = shared.stages[turn.stage];
    if constexpr (SWAPPED) {
      multiply_swapped<AnyOf::HIGHEST>(stage, factors, group, sums, done, chores);
    } else {
      const uint32 rounds = REPEATS ? factors.rounds : 1;
      SpanScales scales;
      Product span_sums[AnyOf::HIGHEST / 2];
#pragma unroll 1
      do {
#pragma unroll
        for (int first = 0; first < TILES; first += TOGETHER) {
          multiply<AnyOf>(stage, factors, group, first, round, job.routed_tokens, scales, span_sums,
                          sums, done, chores);
        }
      } while (REPEATS && __any_sync(~0U, ++round < rounds));
    }
    if (!DOES_CHORES_EARLY) chores();
  }
}
