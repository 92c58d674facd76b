// What a peer's products need around them to make a layer of experts: a sort, the rows' way into
// and between the products, and the weighted sum. A pair is one choice of one token.
#include <cuda_bf16.h>
#include <cuda_fp8.h>

#include <algorithm>
#include <cstddef>

// Pairs in the order of their experts, with each expert's padded to whole tiles.
struct Sorted {
  int* pairs;    // in each place; padding holds the number of pairs
  int* places;   // of each pair
  int* experts;  // of each tile
  int* starts;   // of each expert, and then the end of the last
  int tile;
};

// Where rows go: as bf16, or if there are scales, as FP8 with one for each 128 values.
struct Rows {
  void* values;
  float* scales;
  int row_stride;  // of the scales, like the next
  int group_stride;
};

namespace {

constexpr int threads = 256;
constexpr int most_threads = 1024;
constexpr int most_experts = 1024;
constexpr int width = 8;  // a thread's values: 16 bytes of bf16
constexpr int group = 128;
constexpr float largest_fp8 = 448;

struct alignas(16) Chunk {
  __nv_bfloat16 values[width];
};

struct alignas(8) Fp8Chunk {
  __nv_fp8x2_e4m3 values[width / 2];
};

// Waits for the last kernel's results, and lets the next one start up meanwhile.
__device__ void take_turn() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

template <class Visit>
__device__ void for_each_pair(const int* ids, int count, Visit visit) {
  constexpr int batch = 8;  // loads in flight
  const int step = blockDim.x;
  for (int first = threadIdx.x; first < count; first += batch * step) {
    int loaded[batch];
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      loaded[i] = first + i * step < count ? ids[first + i * step] : -1;
    }
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      if (loaded[i] >= 0) visit(first + i * step, loaded[i]);
    }
  }
}

// A block for each expert and tile size. Each counts all the pairs, so none waits for another.
__global__ void __launch_bounds__(most_threads, 2)
    sort_kernel(const int* ids, int count, const __grid_constant__ Sorted first,
                const __grid_constant__ Sorted second) {
  __shared__ int counts[most_experts], start, placed;
  const Sorted& out = blockIdx.y ? second : first;
  const int own = blockIdx.x, experts = gridDim.x, lane = threadIdx.x, step = blockDim.x;
  const auto padded = [&](int expert) {
    return (counts[expert] + out.tile - 1) / out.tile * out.tile;
  };
  for (int expert = lane; expert < experts; expert += step) counts[expert] = 0;
  if (lane == 0) start = placed = 0;
  take_turn();
  __syncthreads();
  for_each_pair(ids, count, [&](int, int expert) { atomicAdd(&counts[expert], 1); });
  __syncthreads();
  for (int expert = lane; expert < own; expert += step) atomicAdd(&start, padded(expert));
  __syncthreads();
  for_each_pair(ids, count, [&](int pair, int expert) {
    if (expert != own) return;
    const int place = start + atomicAdd(&placed, 1);
    out.pairs[place] = pair;
    out.places[pair] = place;
  });
  const int end = start + padded(own);
  for (int i = start + counts[own] + lane; i < end; i += step) out.pairs[i] = count;
  for (int i = start / out.tile + lane; i < end / out.tile; i += step) out.experts[i] = own;
  if (lane == 0) out.starts[own + 1] = end;
  if (lane == 0 && own == 0) out.starts[0] = 0;
}

// Reads each row once, and writes it to its `copies` places, or with no places, to its own.
template <bool gated, bool quantized>
__global__ void rows_kernel(const Chunk* source, unsigned rows, unsigned chunks, const int* places,
                            int copies, Rows out) {
  const unsigned index = blockIdx.x * threads + threadIdx.x;
  const std::size_t row = index / chunks, column = index % chunks;
  take_turn();
  if (row >= rows) return;
  Chunk chunk = source[row * chunks * (gated ? 2 : 1) + column];
  if constexpr (gated) {
    const Chunk up = source[(row * 2 + 1) * chunks + column];
#pragma unroll
    for (int i = 0; i < width; ++i) {
      const float gate = chunk.values[i];
      chunk.values[i] = __fdividef(gate, 1 + __expf(-gate)) * float(up.values[i]);
    }
  }
  constexpr int team = group / width;
  float scale = 0;
  Fp8Chunk narrow;
  if constexpr (quantized) {
    float peak = 1e-10F;
#pragma unroll
    for (int i = 0; i < width; ++i) peak = fmaxf(peak, fabsf(chunk.values[i]));
    const unsigned lanes = 0xFFFFU << (threadIdx.x & team);
#pragma unroll
    for (int i = 1; i < team; i *= 2) peak = fmaxf(peak, __shfl_xor_sync(lanes, peak, i));
    scale = peak / largest_fp8;
    const float inverse = largest_fp8 / peak;
#pragma unroll
    for (int i = 0; i < width; i += 2) {
      narrow.values[i / 2] = __nv_fp8x2_e4m3(
          float2{float(chunk.values[i]) * inverse, float(chunk.values[i + 1]) * inverse});
    }
  }
  for (int copy = 0; copy < copies; ++copy) {
    const std::size_t place = places ? places[row * copies + copy] : row;
    if constexpr (quantized) {
      static_cast<Fp8Chunk*>(out.values)[place * chunks + column] = narrow;
      if (column % team == 0) {
        out.scales[place * out.row_stride + column / team * out.group_stride] = scale;
      }
    } else {
      static_cast<Chunk*>(out.values)[place * chunks + column] = chunk;
    }
  }
}

template <int choices>
__global__ void sum_kernel(const Chunk* source, unsigned tokens, unsigned chunks, const int* places,
                           const float* weights, Chunk* out) {
  const unsigned index = blockIdx.x * threads + threadIdx.x;
  const std::size_t token = index / chunks, column = index % chunks;
  take_turn();
  if (token >= tokens) return;
  // All the places first, so that no row's load waits behind the next place's.
  std::size_t rows[choices];
  Chunk loaded[choices];
#pragma unroll
  for (int i = 0; i < choices; ++i) rows[i] = token * choices + i;
  if (places) {
#pragma unroll
    for (int i = 0; i < choices; ++i) rows[i] = places[rows[i]];
  }
#pragma unroll
  for (int i = 0; i < choices; ++i) loaded[i] = source[rows[i] * chunks + column];
  Chunk result;
#pragma unroll
  for (int i = 0; i < width; ++i) {
    float sum = 0;
#pragma unroll
    for (int choice = 0; choice < choices; ++choice) {
      sum += weights[token * choices + choice] * float(loaded[choice].values[i]);
    }
    result.values[i] = sum;
  }
  out[index] = result;
}

template <class Kernel, class... Arguments>
int launch(Kernel kernel, dim3 grid, int block, bool overlap, cudaStream_t stream,
           Arguments... arguments) {
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{grid, dim3(block), 0, stream, &early, overlap ? 1U : 0U};
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

dim3 grid_over(int rows, int columns) { return (rows * (columns / width) + threads - 1) / threads; }

}  // namespace

extern "C" int sort_pairs(const int* ids, int count, int experts, const Sorted* sorted, int sorts,
                          bool overlap, cudaStream_t stream) {
  if (experts > most_experts || sorts > 2) return cudaErrorInvalidValue;
  const int block = std::clamp((count + 31) / 32 * 32, 128, most_threads);
  return launch(sort_kernel, dim3(experts, sorts), block, overlap, stream, ids, count, sorted[0],
                sorted[sorts - 1]);
}

extern "C" int move_rows(const void* source, int rows, int columns, bool gated, const int* places,
                         int copies, const Rows* out, bool overlap, cudaStream_t stream) {
  if (columns % (out->scales ? group : width)) return cudaErrorInvalidValue;
  const auto plain = gated ? rows_kernel<true, false> : rows_kernel<false, false>;
  const auto quantized = gated ? rows_kernel<true, true> : rows_kernel<false, true>;
  return launch(out->scales ? quantized : plain, grid_over(rows, columns), threads, overlap, stream,
                static_cast<const Chunk*>(source), rows, columns / width, places, copies, *out);
}

extern "C" int weighted_sum(const void* source, int tokens, int choices, int columns,
                            const int* places, const float* weights, void* out, bool overlap,
                            cudaStream_t stream) {
  if (columns % width || (choices != 2 && choices != 4 && choices != 8)) {
    return cudaErrorInvalidValue;
  }
  const auto kernel = choices == 2 ? sum_kernel<2> : choices == 4 ? sum_kernel<4> : sum_kernel<8>;
  return launch(kernel, grid_over(tokens, columns), threads, overlap, stream,
                static_cast<const Chunk*>(source), tokens, columns / width, places, weights,
                static_cast<Chunk*>(out));
}
