// Lists the rows of each expert and deals them into tiles, and writes zeros where a row has none.
// Given: the names of routes.cuh, where without an Order the Ids are the ends of groups; Out, or
// Absent, of which a thread writes WIDTH columns at once; THREADS and MAX_EXPERTS.
//
// Each sorting block counts all the rows and places only its own, so none waits for another. The
// order within an expert varies from run to run, which no row's result depends on.
#include "routes.cuh"

constexpr bool GROUPED = !present<Order>;

struct Arguments {
  Routes routes;
  int64 rows, height, band_tiles;
  int64 sorters;  // the blocks after these write the zeros
  Matrix<Out, OutRuns> out;
  int64 width;
};

// Entry e + 1 is expert e's, so that entry e is where it starts.
struct Shared {
  uint32 row_ends[MAX_EXPERTS + 2], tile_ends[MAX_EXPERTS + 2], places[MAX_EXPERTS + 2];
};

__device__ uint32 group_end(const Arguments& in, uint32 expert) {
  const auto& ends = in.routes.ids;
  return max(min(int64{ends.data[expert * ends.row_stride]}, in.rows), 0LL);
}

// values[i] = operation(values[0], ..., values[i]). Each lane of the first warp takes a stretch.
template <class Operation>
__device__ void scan(uint32* values, uint32 count, Operation operation) {
  if (threadIdx.x >= 32) return;
  const uint32 length = (count + 31) / 32 | 1;  // odd, so that the lanes meet different banks
  const uint32 first = threadIdx.x * length, end = min(first + length, count);
  uint32 total = 0;
  for (uint32 i = first; i < end; ++i) total = operation(total, values[i]);
#pragma unroll
  for (uint32 distance = 1; distance < 32; distance *= 2) {
    const uint32 before = __shfl_up_sync(~0U, total, distance);
    if (threadIdx.x >= distance) total = operation(before, total);
  }
  total = __shfl_up_sync(~0U, total, 1) * (threadIdx.x > 0);
  for (uint32 i = first; i < end; ++i) values[i] = total = operation(total, values[i]);
}

// visit(row, its expert), for those from `first` to `end` that have one.
template <class Visit>
__device__ void for_routed_rows(const Routes& routes, uint32 first, uint32 end, Visit visit) {
  constexpr int AT_ONCE = THREADS < 1024 ? 4 : 8;  // so that the waits for memory overlap
  for (uint32 start = first + threadIdx.x; start < end; start += AT_ONCE * THREADS) {
    uint32 experts[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i)
      experts[i] = routes.expert_of(min(start + i * THREADS, end - 1));
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      const uint32 row = start + i * THREADS;
      if (row < end && experts[i] < uint32(routes.experts)) visit(row, experts[i]);
    }
  }
}

__device__ void write_tiles(const Arguments& in, const Shared& shared) {
  const uint32 experts = in.routes.experts, total = shared.tile_ends[experts];
  const uint32 band_tiles = in.band_tiles, band_rows = band_tiles * in.height;
  const uint32 start = blockIdx.x * THREADS + threadIdx.x;
  if (start == 0) in.routes.tiles->first_tile = total;
  for (uint32 tile = start; tile < total; tile += in.sorters * THREADS) {
    uint32 expert = 0;
    for (uint32 jump = 1U << 31 - __clz(experts); jump > 0; jump /= 2) {
      if (expert + jump < experts && shared.tile_ends[expert + jump] <= tile) expert += jump;
    }
    const uint32 band = (tile - shared.tile_ends[expert]) / band_tiles;
    const uint32 first = shared.row_ends[expert] + band * band_rows;
    in.routes.tiles[1 + tile] = {expert, first, min(shared.row_ends[expert + 1] - first, band_rows),
                                 shared.tile_ends[expert] + band * band_tiles};
  }
}

__device__ void sort_rows(const Arguments& in, Shared& shared) {
  const uint32 experts = in.routes.experts, rows = in.rows, height = in.height;
  const uint32 share = (rows + uint32(in.sorters) - 1) / uint32(in.sorters);
  const uint32 first = min(blockIdx.x * share, rows), end = min(first + share, rows);
  const auto for_experts = [&](auto visit) {
    for (uint32 expert = threadIdx.x; expert < experts; expert += THREADS) visit(expert);
  };
  const auto add = [](uint32 x, uint32 y) { return x + y; };
  if (threadIdx.x == 0) shared.row_ends[0] = shared.tile_ends[0] = 0;
  for_experts([&](uint32 e) { shared.row_ends[e + 1] = 0; });
  __syncthreads();
  wait_for_predecessor();

  if constexpr (GROUPED) {
    for_experts([&](uint32 e) { shared.row_ends[e + 1] = group_end(in, e); });
    __syncthreads();
    scan(shared.row_ends + 1, experts, [](uint32 x, uint32 y) { return max(x, y); });
  } else {
    const auto count = [&](uint32, uint32 e) { atomicAdd(&shared.row_ends[e + 1], 1); };
    for_routed_rows(in.routes, 0, first, count);
    __syncthreads();
    for_experts([&](uint32 e) { shared.places[e] = shared.row_ends[e + 1]; });
    __syncthreads();
    for_routed_rows(in.routes, first, rows, count);
    __syncthreads();
    scan(shared.row_ends + 1, experts, add);
  }
  __syncthreads();
  for_experts([&](uint32 e) {
    shared.tile_ends[e + 1] = (shared.row_ends[e + 1] - shared.row_ends[e] + height - 1) / height;
    if (!GROUPED) shared.places[e] += shared.row_ends[e];
  });
  __syncthreads();
  scan(shared.tile_ends + 1, experts, add);
  __syncthreads();
  write_tiles(in, shared);
  if constexpr (!GROUPED) {
    for_routed_rows(in.routes, first, end, [&](uint32 row, uint32 e) {
      in.routes.order[atomicAdd(&shared.places[e], 1)] = row;
    });
  }
}

// A lane looks at a row, and its whole warp writes it.
template <class T>
__device__ void write_zeros(const Arguments& in, const Matrix<T, OutRuns>& out) {
  const uint32 lane = threadIdx.x % 32, warps = (gridDim.x - in.sorters) * (THREADS / 32);
  const uint32 warp = (blockIdx.x - in.sorters) * (THREADS / 32) + threadIdx.x / 32;
  wait_for_predecessor();
  uint32 last_end = 0;
  if constexpr (GROUPED) {
    for (uint32 e = lane; e < in.routes.experts; e += 32)
      last_end = max(last_end, group_end(in, e));
    for (int mask = 1; mask < 32; mask *= 2) {
      last_end = max(last_end, __shfl_xor_sync(~0U, last_end, mask));
    }
  }
  for (uint32 start = last_end + warp; start < in.rows; start += 32 * warps) {
    const uint32 own = start + lane * warps;
    const bool unrouted =
        own < in.rows && (GROUPED || in.routes.expert_of(own) == in.routes.experts);
    for (uint32 left = __ballot_sync(~0U, unrouted); left; left &= left - 1) {
      const uint32 row = start + (__ffs(left) - 1) * warps;
      for (int64 column = lane * WIDTH; column < in.width; column += 32 * WIDTH) {
        out.write(out.template run<WIDTH>({}, row, column, in.width), Packed<T, WIDTH>{});
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) sort(const Arguments in) {
  extern __shared__ uint32 memory[];
  if (blockIdx.x < in.sorters) return sort_rows(in, *reinterpret_cast<Shared*>(memory));
  if (present<Out>) write_zeros(in, in.out);
}
