// Strided arrays, and wide reads and writes of them.
// Given: RANK, the number of batch axes. With each array's type, such as Out, come its OutRuns.
#pragma once

#include "types.cuh"

struct alignas(64) TensorMap {
  uint64 words[16];
};

struct Batch {
  int64 index[RANK];
};

struct Shape {
  int64 batches, rows, columns;
  int64 batch_axes[RANK];

  __device__ Batch batch(int64 flat) const {
    Batch found;
#pragma unroll
    for (int axis = RANK - 1; axis > 0; --axis) {
      found.index[axis] = flat % batch_axes[axis];
      flat /= batch_axes[axis];
    }
    found.index[0] = flat;
    return found;
  }
};

// clang-format off
template <int BYTES> struct Access;
template <> struct Access<1> { using Type = uint8; };
template <> struct Access<2> { using Type = uint16; };
template <> struct Access<4> { using Type = uint32; };
template <> struct Access<8> { using Type = uint2; };
template <> struct Access<16> { using Type = uint4; };
// clang-format on

template <class Chunk>
__device__ void store_whole(Chunk* to, Chunk chunk) {
  *to = chunk;
}

// NVRTC 13.0 often splits the plain assignment in four.
__device__ inline void store_whole(uint4* to, uint4 chunk) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(chunk.x), "r"(chunk.y),
               "r"(chunk.z), "r"(chunk.w));
}

// N elements as memory holds them. Narrow ones share registers, and a load is not waited for
// until an element is used.
template <class T, int N>
struct Packed {
  static constexpr int BYTES = (N * bits_of<T> + 7) / 8;
  static constexpr int ALIGNMENT = BYTES < 16 ? BYTES : 16;
  static constexpr int WORDS = (BYTES + 3) / 4;

  uint32 words[WORDS];

  __device__ T operator[](int i) const {
    T value;
    const uint32 shifted = words[i * bits_of<T> / 32] >> i * bits_of<T> % 32;
    memcpy(&value, sizeof(T) < 4 ? &shifted : words + i * sizeof(T) / 4, sizeof(T));
    if constexpr (bits_of<T> == 4) value.bits &= 15;
    return value;
  }

  // Of an element that is still zero.
  __device__ void set(int i, T value) {
    uint32 low = 0;
    memcpy(sizeof(T) < 4 ? &low : words + i * sizeof(T) / 4, &value, sizeof(T));
    words[i * bits_of<T> / 32] |= low << i * bits_of<T> % 32;
  }

  __device__ static bool is_aligned(const void* address) {
    return reinterpret_cast<uint64>(address) % ALIGNMENT == 0;
  }

  __device__ void load(const void* from) {
    if constexpr (BYTES == 1) words[0] = *static_cast<const uint8*>(from);
    if constexpr (BYTES == 2) words[0] = *static_cast<const uint16*>(from);
#pragma unroll
    for (int i = 0; BYTES >= 4 && i < BYTES / ALIGNMENT; ++i) {
      const Chunk chunk = static_cast<const Chunk*>(from)[i];
      memcpy(words + i * ALIGNMENT / 4, &chunk, ALIGNMENT);
    }
  }

  __device__ void store(void* to) const {
#pragma unroll
    for (int i = 0; i < BYTES / ALIGNMENT; ++i) {
      Chunk chunk;
      memcpy(&chunk, words + i * ALIGNMENT / 4, ALIGNMENT);
      store_whole(static_cast<Chunk*>(to) + i, chunk);
    }
  }

 private:
  using Chunk = typename Access<ALIGNMENT>::Type;
};

// Element i is value_at(i), converted. The hardware narrows two floats at once.
template <class T, int N, class ValueAt>
__device__ Packed<T, N> converted(ValueAt value_at) {
  constexpr bool in_pairs =
      N > 1 && (is_half<T> || is_float8<T>) && !same<T, decltype(value_at(0))>;
  Packed<T, N> result{};
#pragma unroll
  for (int i = 0; i < N; i += in_pairs ? 2 : 1) {
    if constexpr (in_pairs) {
      const float low = convert<float>(value_at(i)), high = convert<float>(value_at(i + 1));
      if constexpr (is_half<T>) result.words[i / 2] = pair_of<T>(low, high);
      if constexpr (is_float8<T>) {
        result.words[i / 4] |= uint32{float8_pair<same<T, float8_e4m3fn>>(low, high)} << i % 4 * 8;
      }
    } else {
      result.set(i, convert<T>(value_at(i)));
    }
  }
  return result;
}

// Consecutive elements of a row from `column` on, of which those in [first, last) exist.
struct Run {
  Batch batch;
  int64 row, column;
  int first, last;

  __device__ bool has(int i) const { return i >= first && i < last; }
};

// Keeps the compiler from working out a rare path's addresses ahead, which costs registers.
__device__ inline int64 opaque(int64 value) {
  asm volatile("" : "+l"(value));
  return value;
}

template <class T, Runs RUNS = unknown>
struct Matrix {
  T* data;
  int64 row_stride, column_stride;
  int64 batch_strides[RANK];

  __device__ int64 step() const { return RUNS == unknown ? column_stride : RUNS != repeated; }

  template <int N>
  __device__ static Run run(Batch batch, int64 row, int64 column, int64 columns) {
    if (RUNS == whole_and_aligned) return {batch, row, column, 0, column < columns ? N : 0};
    return {batch, row, column, column < 0 ? int(-column) : 0,
            int(max(0LL, min(columns - column, int64{N})))};
  }

  __device__ int64 index(const Batch& batch, int64 row, int64 column) const {
    int64 sum = row * row_stride + column * step();
#pragma unroll
    for (int axis = 0; axis < RANK; ++axis) sum += batch.index[axis] * batch_strides[axis];
    return sum;
  }

  __device__ T element(int64 index) const {
    if constexpr (bits_of<T> == 4) {
      return {uint8(data[index >> 1].bits >> 4 * (index & 1) & 15)};
    } else {
      return data[index];
    }
  }

  __device__ void prefetch(const Batch& batch, int64 row, int64 column) const {
    if constexpr (present<T> && bits_of<T> >= 8) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(data + index(batch, row, column)));
    }
  }

  __device__ Matrix transposed() const {
    Matrix swapped = *this;
    swapped.row_stride = column_stride;
    swapped.column_stride = row_stride;
    return swapped;
  }

  // Elements that do not exist come back as zero bits.
  template <int N>
  __device__ Packed<T, N> read(const Run& run) const {
    Packed<T, N> values{};
    const int64 start = index(run.batch, run.row, run.column);
    const T* address = data + (bits_of<T> == 4 ? start >> 1 : start);
    const bool on_a_byte = bits_of<T> != 4 || start % 2 == 0;
    if (RUNS == whole_and_aligned) {
      if (run.first < run.last) values.load(address);
    } else if (N == 1 || RUNS == repeated) {
      const T value = run.first < run.last ? element(start) : T{};
#pragma unroll
      for (int i = 0; i < N; ++i) values.set(i, run.has(i) ? value : T{});
    } else if (RUNS == unknown && is_dense<N>(run, address) && on_a_byte) {
      values.load(address);
    } else {
      const int64 stride = RUNS == unknown ? opaque(column_stride) : 1;
#pragma unroll
      for (int i = 0; i < N; ++i) values.set(i, run.has(i) ? element(start + i * stride) : T{});
    }
    return values;
  }

  template <int N>
  __device__ void write(const Run& run, const Packed<T, N>& values) const {
    T* start = data + index(run.batch, run.row, run.column);
    if (RUNS == whole_and_aligned || (N > 1 && is_dense<N>(run, start))) return values.store(start);
    const int64 stride = RUNS == unknown ? opaque(column_stride) : step();
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (run.has(i)) start[i * stride] = values[i];
    }
  }

 private:
  template <int N>
  __device__ bool is_dense(const Run& run, const T* start) const {
    return run.first == 0 && run.last == N && step() == 1 && Packed<T, N>::is_aligned(start);
  }
};

// A kernel may start while the one before it still runs. It touches no array before this returns,
// and only then lets the next one start, so that at most two overlap.
__device__ inline void wait_for_predecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
