// The epilogue of a block with one tile. Its sums pass through shared memory, which turns them so
// that a thread has a run of one row, and lets the blocks of a split K add them in a fixed order.
#pragma once

#include "columns.cuh"
#include "decoder.cuh"
#include "schedule.cuh"

constexpr int ACROSS = GROUP_COLUMNS / WIDTH,
              LINES = 128 / ACROSS;  // threads, by columns and tokens
constexpr int GAP = LINES * SPLIT;   // between a thread's tokens; the blocks of a split take turns
constexpr int PASSES = (TOKENS + GAP - 1) / GAP;
constexpr int MOST_AT_ONCE = (WIDTH == 1 ? 8 : 4) / HALVES;
constexpr int AT_ONCE = PASSES < MOST_AT_ONCE ? PASSES : MOST_AT_ONCE;  // so that waits overlap

__device__ void stage_sums(Staging& staging, const Sums<Sum>& sums) {
  const int lane = threadIdx.x % 32, row = threadIdx.x % 128 / 32 * 16 + lane / 4;
#pragma unroll
  for (int j = 0; j < TILES * TOKENS / 2; ++j) {
    const int t = j % TILES, i = j / TILES, token = i / 4 * 8 + lane % 4 * 2 + i % 2;
    staging[token][64 * t + i / 2 % 2 * 8 + row] = sums[t][i];
  }
}

// The total of a run's parts: this block's own, and then those of the ranks after it.
__device__ Packed<Sum, WIDTH> staged_total(const Sum* own, uint32 rank) {
  Packed<Sum, WIDTH> total;
  total.load(own);
#pragma unroll
  for (int other = 1; other < SPLIT; ++other) {
    Packed<Sum, WIDTH> part;
    read_cluster(in_block(shared_address(own), (rank + other) % SPLIT), part.words);
    total = converted<Sum, WIDTH>([&](int i) { return total[i] + part[i]; });
  }
  return total;
}

struct Writer {
  const TileFormula& formula;
  Run run;
  Terms<WIDTH> terms[HALVES];  // a thread keeps its columns, so it reads their terms once

  __device__ Writer(const Arguments& in, const Job& job, int group) : formula(in.formula) {
    const uint32 column = job.column + group * GROUP_COLUMNS + threadIdx.x % ACROSS * WIDTH;
    run = formula.out.run<WIDTH>(job.indices(in), job.token, column, formula.width);
#pragma unroll
    for (int half = 0; half < HALVES; ++half) terms[half] = formula.terms<WIDTH>(run, half);
  }

  __device__ void write(const Arguments& in, const Staging& staging, int tokens, uint32 rank) {
    if (run.first >= run.last) return;
    const int column = threadIdx.x % ACROSS * WIDTH, line = threadIdx.x % 128 / ACROSS;
#pragma unroll 1
    for (int start = line * SPLIT + rank; start < tokens; start += AT_ONCE * GAP) {
      Run runs[AT_ONCE];
      Packed<ScaleA, WIDTH> row_scales[AT_ONCE];
      Packed<Sum, WIDTH> totals[AT_ONCE][HALVES];
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) {
        const int token = start + i * GAP < tokens ? start + i * GAP : start;
        runs[i] = run;
        runs[i].row += token;
        runs[i] = in_image(in, runs[i]);
        row_scales[i] = read_term<WIDTH>(formula.scale_a, runs[i]);
#pragma unroll
        for (int half = 0; half < HALVES; ++half) {
          totals[i][half] = staged_total(&staging[token][half * GROUP_COLUMNS + column], rank);
        }
      }
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) {
        if (start + i * GAP < tokens) write_run(runs[i], totals[i], row_scales[i]);
      }
    }
  }

 private:
  __device__ void write_run(const Run& at, const Packed<Sum, WIDTH> (&sums)[HALVES],
                            const Packed<ScaleA, WIDTH>& row_scales) {
    const auto product = [&](const Run&, int half) {
      Values<WIDTH> values;
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) values.at[i] = Value(sums[half][i]) * LEFT_OVER;
      return values;
    };
    formula.write<WIDTH>(at, product, [&](int half) {
      terms[half].row_scales = row_scales;
      return terms[half];
    });
  }
};

__device__ void write_tile(const Arguments& in, const Schedule& schedule, const Job& job,
                           Shared& shared, const Sums<Sum>& sums, int group) {
  Writer writer(in, job, group);
  Staging& staging = shared.staging(group);
  sync_threads(CONSUMERS_BARRIER, 128 * GROUPS);  // all are done with the stages
  stage_sums(staging, sums);
  if (SPLIT > 1) publish_shared();
  SPLIT > 1 ? sync_cluster() : sync_threads(GROUP_BARRIER + group, 128);
  writer.write(in, staging, job.tokens(in), schedule.rank % SPLIT);
}
