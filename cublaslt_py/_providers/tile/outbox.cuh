// The epilogue of a persistent block. When all blocks write a tile at once they wait for the L2,
// and the tensor cores idle. So the formula is applied in registers, and the results stay in shared
// memory, from where they leave bit by bit while the next tile is multiplied.
#pragma once

#include "columns.cuh"
#include "decoder.cuh"
#include "schedule.cuh"

// What a thread needs for the formula. It is asked for while the last wgmmas still run.
struct TileTerms {
  static constexpr int COLUMNS = 2 * TILES / HALVES;

  const TileFormula& formula;
  Run corner;  // the thread's first element
  Terms<1> columns[COLUMNS][HALVES];
  Packed<ScaleA, 1> token_scales[(TOKENS + 31) / 32];  // a warp's lanes hold them in turn
  uint32 tokens, out_rows[(TOKENS + 127) / 128];       // and a group's threads these

  __device__ static int column(int c) {
    const int warp = threadIdx.x % 128 / 32, row = threadIdx.x % 32 / 4;
    return row + (GATED ? 32 * c + 8 * warp : 64 * (c / 2) + 16 * warp + 8 * (c % 2));
  }

  __device__ TileTerms(const Arguments& in, const Job& job, int group) : formula(in.formula) {
    corner = {job.indices(in), job.token, job.column + group * GROUP_COLUMNS, 0, 1};
#pragma unroll
    for (int i = 0; i < COLUMNS * HALVES; ++i) {
      columns[i / HALVES][i % HALVES] = formula.terms<1>(at(in, 0, i / HALVES), i % HALVES);
    }
#pragma unroll
    for (int i = 0; i < (TOKENS + 31) / 32; ++i) {
      Run run = at(in, 0, 0);
      run.row = job.x_row(in, 32 * i + threadIdx.x % 32);
      token_scales[i] = read_term<1>(formula.scale_a, run);
    }
    tokens = job.tokens(in);
#pragma unroll
    for (int i = 0; SCATTERS && i < (TOKENS + 127) / 128; ++i) {
      out_rows[i] = job.out_row(in, 128 * i + threadIdx.x % 128);
    }
  }

  // Past the edge of out it is another element, whose result is dropped.
  __device__ Run at(const Arguments& in, uint32 token, int c) const {
    Run run = corner;
    run.row = min(uint32(corner.row) + token, uint32(in.shape.rows) - 1);
    run.column = min(uint32(corner.column) + column(c), uint32(formula.width) - 1);
    return run;
  }

  // Of the thread's column c and its sums' element i, if those and the scales start at `first`.
  __device__ Value result(const Arguments& in, const Sums<Sum>& sums, uint32 first, int c,
                          int i) const {
    const uint32 token = i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
    const auto product = [&](const Run&, int half) {
      return Values<1>{Value(sums[c * HALVES / 2][i + 2 * (GATED ? half : c % 2)]) * LEFT_OVER};
    };
    const auto terms = [&](int half) {
      Terms<1> own = columns[c][half];
#pragma unroll
      for (int word = 0; present<ScaleA> && word < own.row_scales.WORDS; ++word) {
        own.row_scales.words[word] = __shfl_sync(~0U, token_scales[i / 16].words[word], token % 32);
      }
      return own;
    };
    return formula.results<1>(in_image(in, at(in, first + token, c)), product, terms).at[0];
  }
};

// Registers cannot be indexed, so a loop over them brings the next ones to the front.
template <int COUNT, class T, int N>
__device__ void move_up(T (&values)[N]) {
#pragma unroll
  for (int i = COUNT; i < N; ++i) values[i - COUNT] = values[i];
}

class Outbox {
  // Spelled out for every sum, a long formula would take seconds to compile.
  static constexpr bool IS_LONG =
      ACTIVATION == Activation::gelu_erf || present<Addend> || present<ScaleOut> || HOST_SCALE_OUT;
  static constexpr int PART = TOKENS < 64 / TILES ? TOKENS : 64 / TILES;  // tokens in a pass
  static constexpr int RUN = 16 / sizeof(Out), LANES = PITCH / 16;  // in a thread's write; a row
  static constexpr int LINES = 128 / LANES;                         // tokens written at once
  static constexpr bool ALIGNED = OutRuns == whole_and_aligned;
  // A row that is not aligned is stored as far off a multiple of 16 bytes as it lies in out. Eight
  // tokens on, that is the same again.
  static constexpr bool SHIFTED = OutRuns == consecutive && RUN <= 8 && !SCATTERS;

  const Matrix<Out, OutRuns>& out;
  uint8* rows;
  uint32* out_rows;
  Out* corner = nullptr;
  ColumnSender by_columns;
  uint32 group, sent = 0, tokens = 0, columns = 0;

 public:
  __device__ Outbox(const Arguments& in, Shared& shared, int group)
      : out(in.formula.out),
        rows(shared.results + group * TOKENS * PITCH),
        out_rows(shared.out_rows[SCATTERS ? group : 0]),
        group(group) {}

  __device__ void fill(const Arguments& in, TileTerms& terms, Sums<Sum>& sums) {
    send(TOKENS);
    const Run& start = terms.corner;
    corner = out.data + out.index(start.batch, SCATTERS ? 0 : start.row, start.column);
    tokens = terms.tokens;
    columns = max(min(int(in.formula.width - start.column), GROUP_COLUMNS), 0);
    sent = 0;
    if (BY_COLUMNS) by_columns.aim(in, start, tokens);
    sync_threads(GROUP_BARRIER + group, 128);
#pragma unroll
    for (uint32 token = threadIdx.x % 128, i = 0; SCATTERS && 128 * i < TOKENS; ++i, token += 128) {
      if (token < TOKENS) out_rows[token] = terms.out_rows[i];
    }
    SWAPPED ? keep_swapped(terms, sums) : keep_all(in, terms, sums);
    sync_threads(GROUP_BARRIER + group, 128);
  }

  // Until so many of the tile's tokens are written, or as large a share of its columns.
  __device__ void send(uint32 until) {
    if constexpr (BY_COLUMNS) {
#pragma unroll 1
      for (; sent < min(until * GROUP_COLUMNS / TOKENS, columns); sent += by_columns.LINES) {
        by_columns.send(rows, sent, columns, out.column_stride);
        __syncwarp();
      }
      return;
    }
#pragma unroll 1
    for (; sent < min(until, tokens); sent += LINES) {
      const uint32 token = sent + threadIdx.x % 128 / LANES;
      if (token < tokens) send_row(token, threadIdx.x % LANES);
      __syncwarp();
    }
  }

 private:
  __device__ __forceinline__ void keep_all(const Arguments& in, TileTerms& terms,
                                           Sums<Sum>& sums) const {
#pragma unroll(IS_LONG ? 1 : TOKENS)
    for (uint32 first = 0; first < TOKENS; first += PART) {
      if (ROUTED && first > 0 && first >= tokens) break;
#pragma unroll
      for (int j = 0; j < PART / 8 * TileTerms::COLUMNS; ++j) {
        const int eighth = j / TileTerms::COLUMNS, c = j % TileTerms::COLUMNS;
        const auto result = [&](int i) { return terms.result(in, sums, first, c, 4 * eighth + i); };
        if (TOKENS % PART && first + 8 * eighth >= TOKENS) break;
        keep(converted<Out, 2>(result), first + 8 * eighth, TileTerms::column(c));
      }
      move_up<PART / 32>(terms.token_scales);
#pragma unroll
      for (auto& tile : sums) move_up<PART / 2>(tile);
    }
  }

  // A thread has two columns of every eight, for two of each tile's tokens.
  __device__ __forceinline__ void keep_swapped(const TileTerms& terms,
                                               const Sums<Sum>& sums) const {
    const TileFormula& formula = terms.formula;
    const uint32 first = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
#pragma unroll
    for (int j = 0; SWAPPED && j < GROUP_COLUMNS / 8 * TILES * 2; ++j) {
      const int eighth = j / (2 * TILES), t = j / 2 % TILES, lower = j % 2;
      const uint32 token = 64 * t + 8 * lower + first, column = 8 * eighth + threadIdx.x % 4 * 2;
      const Packed<Out, 2> pair = converted<Out, 2>([&](int i) {
        Run run = terms.corner;
        run.column = min(uint32(run.column) + column + i, uint32(formula.width) - 1);
        const auto product = [&](const Run&, int half) {
          return Values<1>{Value(sums[t][4 * (HALVES * eighth + half) + 2 * lower + i])};
        };
        return formula
            .results<1>(run, product, [&](int half) { return formula.terms<1>(run, half); })
            .at[0];
      });
      if (ALIGNED) pair.store(place(token, column));
      for (int i = 0; !ALIGNED && i < 2; ++i)
        *reinterpret_cast<Out*>(place(token, column + i)) = pair[i];
    }
  }

  // A warp's results for eight tokens, of which each lane has two.
  __device__ void keep(const Packed<Out, 2>& pair, uint32 token, uint32 column) const {
    const uint32 lane = threadIdx.x % 32, later = token * PITCH;
    if constexpr (BY_COLUMNS) {
      pair.store(by_columns.place(rows, token + lane % 4 * 2, column));
    } else if constexpr (ALIGNED && sizeof(Out) == 2) {
      store_transposed(place(lane % 8, column - lane / 4) + later, pair.words[0]);
    } else {
      *reinterpret_cast<Out*>(place(lane % 4 * 2, column) + later) = pair[0];
      *reinterpret_cast<Out*>(place(lane % 4 * 2 + 1, column) + later) = pair[1];
    }
  }

  __device__ Out* row_start(uint32 token) const {
    return corner + (SCATTERS ? out_rows[token] : token) * out.row_stride;
  }

  __device__ uint32 shift(uint32 token) const {
    return SHIFTED ? reinterpret_cast<uint64>(row_start(token)) % 16 / sizeof(Out) : 0;
  }

  // Each row is also turned by its own amount, which spreads a column over the banks.
  __device__ uint8* place(uint32 token, uint32 column) const {
    const uint32 turn = token % 8 * (PITCH < 128 ? PITCH : 128) / 128 * 16;
    return rows + token * PITCH + ((column + shift(token)) * sizeof(Out) + turn) % PITCH;
  }

  // The aligned runs, and then the single elements before and after them.
  __device__ void send_row(uint32 token, uint32 lane) const {
    Out* const row = row_start(token);
    const uint32 head = ALIGNED || SHIFTED ? min(-shift(token) % RUN, columns) : columns;
    const uint32 body = (columns - head) / RUN * RUN, column = head + lane * RUN;
    if (lane * RUN < body) {
      store_whole(reinterpret_cast<uint4*>(row + column),
                  *reinterpret_cast<const uint4*>(place(token, column)));
    }
#pragma unroll 1
    for (uint32 i = lane; !ALIGNED && i < columns - body; i += LANES) {
      const uint32 single = i < head ? i : i + body;
      row[single * out.step()] = *reinterpret_cast<const Out*>(place(token, single));
    }
  }
};
