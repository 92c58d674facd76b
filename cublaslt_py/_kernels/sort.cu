// Lists the rows of each expert and deals them into tiles, and writes zeros where a row has none.
// Given: the names of routes.cuh, where without an Order the Ids are the ends of groups; Out, or
// Absent, of which a thread writes WIDTH columns at once; whether it COPIES x's rows into the
// order; THREADS and MAX_EXPERTS.
//
// Each block counts all the rows and places only its share, so none waits for another. The order
// within an expert varies from run to run, which no row's result depends on.
#include "routes.cuh"

constexpr bool GROUPED = !present<Order>;
constexpr int WARPS = THREADS / 32;

struct Arguments {
  Routes routes;
  int64 rows, share, height, band_tiles;
  Matrix<Out, OutRuns> out;
  int64 width;
  const uint4* x;  // these count sixteen bytes
  uint4* copy;
  int64 x_pitch, length;
};

// Each expert's rows before this block's share, which become where its next one goes; and the rest.
__shared__ uint32 places[GROUPED ? 1 : MAX_EXPERTS], later[GROUPED ? 1 : MAX_EXPERTS];

// Of the values of the threads before this one, and of those in earlier calls, which `all` holds.
template <class T, class Operation>
__device__ T total_before(T value, T& all, Operation operation) {
  __shared__ T by_warp[WARPS];
  const uint32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const auto scanned = [&](T total, uint32 lanes) {
#pragma unroll
    for (uint32 distance = 1; distance < lanes; distance *= 2) {
      const T before = __shfl_up_sync(~0U, total, distance);
      if (lane >= distance) total = operation(before, total);
    }
    return total;
  };
  const T own = scanned(value, 32), neighbour = __shfl_up_sync(~0U, own, 1);
  if (lane == 31) by_warp[warp] = own;
  __syncthreads();
  const T warps = scanned(by_warp[lane % WARPS], WARPS),
          earlier = __shfl_sync(~0U, warps, warp - 1);
  const T total = operation(all, operation(warp ? earlier : 0, lane ? neighbour : 0));
  all = operation(all, __shfl_sync(~0U, warps, WARPS - 1));
  return total;
}

__device__ void count_rows(const Arguments& in, uint32 first) {
  constexpr int AT_ONCE = THREADS < 1024 ? 4 : 8;  // so that the waits for memory overlap
  const uint32 rows = in.rows;
#pragma unroll 1
  for (uint32 start = threadIdx.x; start < rows; start += AT_ONCE * THREADS) {
    uint32 experts[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      experts[i] = in.routes.expert_of(min(start + i * THREADS, rows - 1));
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      const uint32 row = start + i * THREADS;
      if (row >= rows || experts[i] == uint32(in.routes.experts)) continue;
      atomicAdd((row < first ? places : later) + experts[i], 1);
    }
  }
}

// Gives how many rows have an expert.
__device__ uint32 deal_tiles(const Arguments& in) {
  const uint32 experts = in.routes.experts, height = in.height, band_tiles = in.band_tiles;
  uint32 last_end = 0;
  uint64 all = 0;  // tiles in its high half, and rows
#pragma unroll 1
  for (uint32 expert = threadIdx.x; expert - threadIdx.x < experts; expert += THREADS) {
    uint32 rows = 0;
    if constexpr (GROUPED) {
      const auto& ends = in.routes.ids;
      const int64 given = expert < experts ? ends.data[expert * ends.row_stride] : 0;
      const uint32 end = max(min(given, in.rows), 0LL);
      rows =
          end - min(end, total_before(end, last_end, [](uint32 x, uint32 y) { return max(x, y); }));
    } else if (expert < experts) {
      rows = places[expert] + later[expert];
    }
    const uint32 tiles = (rows + height - 1) / height;
    const uint64 before =
        total_before(uint64{tiles} << 32 | rows, all, [](uint64 x, uint64 y) { return x + y; });
    const uint32 first_row = before, first_tile = before >> 32;
    if (!GROUPED && expert < experts) places[expert] += first_row;
#pragma unroll 1
    for (uint32 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
      const uint32 top = tile < band_tiles ? 0 : tile / band_tiles * band_tiles;
      const uint32 band_rows = min(rows - top * height, band_tiles * height);
      in.routes.tiles[1 + first_tile + tile] = {expert, first_row + top * height, band_rows,
                                                first_tile + top};
    }
    __syncthreads();
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) in.routes.tiles->first_tile = all >> 32;
  return all;
}

template <class T>
__device__ void write_zeros(const Matrix<T, OutRuns>& out, uint32 row, int64 width) {
  if constexpr (present<T>) {
#pragma unroll 1
    for (int64 column = threadIdx.x % 32 * WIDTH; column < width; column += 32 * WIDTH) {
      out.write(out.template run<WIDTH>({}, row, column, width), Packed<T, WIDTH>{});
    }
  }
}

__device__ void copy_row(const Arguments& in, uint32 row, uint32 place) {
  constexpr int AT_ONCE = 8;
  const uint4* from = in.x + row / SHARING * in.x_pitch;
  const uint32 length = in.length;
#pragma unroll 1
  for (uint32 start = threadIdx.x % 32; start < length; start += 32 * AT_ONCE) {
    uint4 held[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) held[i] = from[min(start + 32 * i, length - 1)];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      if (start + 32 * i < length)
        store_whole(in.copy + place * in.length + start + 32 * i, held[i]);
    }
  }
}

// A lane places a row, and its whole warp copies or clears it.
__device__ void place_rows(const Arguments& in, uint32 first, uint32 routed_rows) {
  const uint32 end = min(first + uint32(in.share), uint32(in.rows));
#pragma unroll 1
  for (uint32 start = first + threadIdx.x / 32; start < end; start += THREADS) {
    const uint32 row = start + threadIdx.x % 32 * WARPS;
    uint32 place = row;
    if (!GROUPED && row < end) {
      const uint32 expert = in.routes.expert_of(row);
      place = expert < uint32(in.routes.experts) ? atomicAdd(places + expert, 1) : routed_rows;
      if (place < routed_rows) in.routes.order[place] = row;
    }
    const bool has_work = row < end && (place < routed_rows ? COPIES : present<Out>);
#pragma unroll 1
    for (uint32 left = __ballot_sync(~0U, has_work); left; left &= left - 1) {
      const uint32 lane = __ffs(left) - 1, to = __shfl_sync(~0U, place, lane);
      if (to >= routed_rows) write_zeros(in.out, start + lane * WARPS, in.width);
      if (COPIES && to < routed_rows) copy_row(in, start + lane * WARPS, to);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) sort(const Arguments in) {
  const uint32 first = blockIdx.x * uint32(in.share);
  for (uint32 e = threadIdx.x; !GROUPED && e < uint32(in.routes.experts); e += THREADS) {
    places[e] = later[e] = 0;
  }
  __syncthreads();
  wait_for_predecessor();
  if (!GROUPED) count_rows(in, first);
  __syncthreads();
  place_rows(in, first, deal_tiles(in));
}
