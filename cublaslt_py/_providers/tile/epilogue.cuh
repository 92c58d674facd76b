// From a warpgroup's sums to out. They pass through shared memory, which turns them so that a
// thread has a run of one row, and lets the blocks of a split K add their parts in a fixed order.
#pragma once

#include "decoder.cuh"
#include "schedule.cuh"

constexpr int ACROSS = GROUP_COLUMNS / WIDTH, LINES = 128 / ACROSS;  // threads, by columns and tokens
constexpr int PASSES = (STAGED_TOKENS + LINES - 1) / LINES;
constexpr int MOST_AT_ONCE = (WIDTH == 1 ? 8 : 4) / HALVES;
constexpr int AT_ONCE = PASSES < MOST_AT_ONCE ? PASSES : MOST_AT_ONCE;  // so that waits overlap

// The STAGED_TOKENS from `first` on. Registers cannot be indexed, so each case is spelled out.
__device__ void stage_sums(Staging& staging, const Sums<Sum>& sums, int first) {
  const int lane = threadIdx.x % 32, row = threadIdx.x % 128 / 32 * 16 + lane / 4;
#pragma unroll
  for (int start = 0; start < TOKENS; start += STAGED_TOKENS) {
    if (start != first) continue;
#pragma unroll
    for (int j = 0; j < TILES * STAGED_TOKENS / 2; ++j) {
      const int t = j % TILES, i = j / TILES, token = i / 4 * 8 + lane % 4 * 2 + i % 2;
      staging[token][64 * t + i / 2 % 2 * 8 + row] = sums[t][start / 2 + i];
    }
  }
}

// A thread's runs in AT_ONCE rows of the staging, `gap` apart.
struct Staged {
  Packed<Sum, WIDTH> runs[AT_ONCE][HALVES];

  __device__ void read(const Staging& staging, int token, int gap, int tokens, uint32 rank) {
#pragma unroll
    for (int i = 0; i < AT_ONCE * HALVES; ++i) {
      const int own = token + i / HALVES * gap;
      const Sum* from = &staging[own][i % HALVES * GROUP_COLUMNS + threadIdx.x % ACROSS * WIDTH];
      Packed<Sum, WIDTH>& run = runs[i / HALVES][i % HALVES];
      run = {};
      if (own >= tokens) continue;
      if constexpr (SPLITS) read_cluster(in_block(shared_address(from), rank), run.words);
      if constexpr (!SPLITS) run.load(from);
    }
  }

  __device__ void add(const Staged& other) {
#pragma unroll
    for (int i = 0; i < AT_ONCE * HALVES * WIDTH; ++i) {
      const int r = i / WIDTH / HALVES, half = i / WIDTH % HALVES;
      const Sum total = runs[r][half][i % WIDTH] + other.runs[r][half][i % WIDTH];
      memcpy(&runs[r][half].words[i % WIDTH], &total, sizeof total);
    }
  }
};

struct Writer {
  const Formula& formula;
  Run run;
  Terms<WIDTH> terms[HALVES];  // a thread keeps its columns, so it reads their terms once

  __device__ Writer(const Arguments& in, const Job& job, int group) : formula(in.formula) {
    const uint32 column = job.column + group * GROUP_COLUMNS + threadIdx.x % ACROSS * WIDTH;
    run = formula.out.run<WIDTH>({job.batch}, job.token, column, formula.width);
#pragma unroll
    for (int half = 0; half < HALVES; ++half) terms[half] = formula.terms<WIDTH>(run, half);
  }

  // The blocks of a split take turns with the tokens.
  __device__ void write(const Staging& staging, int first, int tokens, uint32 rank, uint32 split) {
    if (run.first >= run.last) return;
    const int gap = LINES * split;
#pragma unroll 1
    for (int token = threadIdx.x % 128 / ACROSS * split + rank; token < tokens; token += AT_ONCE * gap) {
      Run runs[AT_ONCE];
      Packed<ScaleA, WIDTH> row_scales[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) {
        runs[i] = run;
        runs[i].row += first + token + i * gap;
        if (token + i * gap < tokens) row_scales[i] = read_term<WIDTH>(formula.scale_a, runs[i]);
      }
      Staged total, part;
      total.read(staging, token, gap, tokens, 0);
#pragma unroll 1
      for (uint32 other = 1; other < split; ++other) {
        part.read(staging, token, gap, tokens, other);
        total.add(part);
      }
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) {
        if (token + i * gap < tokens) write_run(runs[i], total.runs[i], row_scales[i]);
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
  const int tokens = min(uint32(in.m) - job.token, uint32{TOKENS});
#pragma unroll 1
  for (int first = 0; first < tokens; first += STAGED_TOKENS) {
    // Whoever last read this memory is done: the warpgroup, or all that read the stages.
    PERSISTENT ? sync_threads(2 + group, 128) : sync_threads(1, 128 * GROUPS);
    stage_sums(staging, sums, first);
    SPLITS ? sync_cluster<true>() : sync_threads(2 + group, 128);
    const int count = min(tokens - first, STAGED_TOKENS);
    writer.write(staging, first, count, SPLITS ? schedule.rank : 0, SPLITS ? schedule.size : 1);
    if (!PERSISTENT) break;
  }
}
