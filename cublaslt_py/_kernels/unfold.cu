// Copies the windows of an image to rows, with zeros for its padding and past the end of K.
// Given: Source and Out; the image's AXES, with a bit for each that is PADDED; CHANNELS_FIRST, the
// order of K; the WIDTH of a thread's store; whether those lie TOGETHER, for one load; and the
// rows that it waits for AT_ONCE.
#include "memory.cuh"

static_assert(!TOGETHER || same<Source, Out>, "a wide load is not converted");

constexpr int THREADS = 256;
constexpr int LOADS = TOGETHER ? 1 : WIDTH;

struct Axis {
  int64 windows, taps, stride, dilation, before, extent, step;
};

struct Arguments {
  Matrix<Source> source;  // its rows are images, its columns channels, and its batch the groups
  Out* out;               // dense
  int64 rows, columns, k, channels;
  int64 block_rows, row_blocks, column_blocks;
  Axis axes[AXES];
};

// Of a window in the image, or of an element in a window. Before the first pixel, it wraps.
struct alignas(16) Place {
  int64 offset;
  uint32 pixel[AXES];
};

__device__ Place window_at(const Arguments& in, int64 group, uint32 row) {
  Place place{};
#pragma unroll
  for (int i = AXES - 1; i >= 0; --i) {
    const Axis& axis = in.axes[i];
    place.pixel[i] = row % uint32(axis.windows) * uint32(axis.stride) - uint32(axis.before);
    place.offset += int32(place.pixel[i]) * axis.step;
    row /= uint32(axis.windows);
  }
  place.offset += in.source.index({group}, row, 0);
  return place;
}

__device__ Place element_at(const Arguments& in, uint32 column) {
  Place place{};
  uint32 rest = CHANNELS_FIRST ? column : column / uint32(in.channels);
  const uint32 last_channel = column - rest * uint32(in.channels);
#pragma unroll
  for (int i = AXES - 1; i >= 0; --i) {
    const Axis& axis = in.axes[i];
    place.pixel[i] = rest % uint32(axis.taps) * uint32(axis.dilation);
    place.offset += place.pixel[i] * axis.step;
    rest /= uint32(axis.taps);
  }
  place.offset += in.source.index({}, 0, CHANNELS_FIRST ? rest : last_channel);
  return place;
}

__device__ bool is_inside(const Arguments& in, const Place& window, const Place& element) {
  bool inside = true;
#pragma unroll
  for (int i = 0; i < AXES; ++i) {
    if (PADDED >> i & 1) inside &= window.pixel[i] + element.pixel[i] < uint32(in.axes[i].extent);
  }
  return inside;
}

// A thread keeps its columns, so it divides once; a block shares the places of its windows.
extern "C" __global__ void __launch_bounds__(THREADS, 4) unfold(const Arguments in) {
  __shared__ Place windows[THREADS];
  const uint32 column_blocks = in.column_blocks, row_blocks = in.row_blocks;
  const uint32 group = blockIdx.x / column_blocks / row_blocks;
  const uint32 top = blockIdx.x / column_blocks % row_blocks * uint32(in.block_rows);
  const uint32 column = (blockIdx.x % column_blocks * blockDim.x + threadIdx.x) * WIDTH;
  const uint32 rows = min(uint32(in.rows) - top, uint32(in.block_rows));
  const uint32 thread = threadIdx.y * blockDim.x + threadIdx.x;
  if (thread < rows) windows[thread] = window_at(in, group, top + thread);
  Place elements[LOADS];
#pragma unroll
  for (int j = 0; j < LOADS; ++j) elements[j] = element_at(in, column + j);
  __syncthreads();
  wait_for_predecessor();
  if (column >= in.columns) return;

  const uint32 existing = max(uint32(in.k), column) - column;
  Out* const out = in.out + (group * in.rows + top) * in.columns + column;
  for (uint32 first = threadIdx.y; first < rows; first += AT_ONCE * blockDim.y) {
    Packed<Source, TOGETHER ? WIDTH : 1> loaded[AT_ONCE][LOADS] = {};
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      const Place window = windows[min(first + i * blockDim.y, rows - 1)];
#pragma unroll
      for (int j = 0; j < LOADS; ++j) {
        if (j >= existing || !is_inside(in, window, elements[j])) continue;
        const int64 offset = window.offset + elements[j].offset;
        if constexpr (TOGETHER) loaded[i][j].load(in.source.data + offset);
        if constexpr (!TOGETHER) loaded[i][j].set(0, in.source.element(offset));
      }
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      const uint32 row = first + i * blockDim.y;
      if (row >= rows) break;
      Out* const to = out + uint64{row} * uint32(in.columns);
      if constexpr (TOGETHER) loaded[i][0].store(to);
      if constexpr (!TOGETHER)
        converted<Out, WIDTH>([&](int j) { return loaded[i][j][0]; }).store(to);
    }
  }
}
