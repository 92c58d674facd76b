// Hopper's instructions, by name. An address of 32 bits is one in shared memory.
#pragma once

#include "memory.cuh"

__device__ inline uint32 shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// The same place in another block of the cluster.
__device__ inline uint32 in_block(uint32 address, uint32 rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// A phase ends when everyone has arrived and all the expected bytes have landed.
struct Barrier {
  uint64 state;

  __device__ void start(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals));
  }

  __device__ void expect(int bytes) {
    asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(bytes));
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Once this thread's copy_bytes so far have landed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }

  __device__ void arrive_in(uint32 rank) {
    const uint32 address = in_block(shared_address(this), rank);
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address) : "memory");
  }

  __device__ void wait(uint32 parity) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
        " @!done bra again; }" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// Shows new barriers to the copy engine and to the rest of the cluster.
__device__ inline void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void sync_threads(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// Of the cluster's threads that have not exited. It hands over only what was published.
__device__ inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// Unlike a full release, this does not wait for writes to global memory.
__device__ inline void publish_shared() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
}

// Where a box starts in its tensor map.
struct Box {
  uint32 byte, row, batch;
};

// Into the first BLOCKS blocks of the cluster. What lies outside the map arrives as zeros.
template <int BLOCKS = 1>
__device__ void copy_box(void* to, const TensorMap& map, Box box, Barrier& barrier) {
#define COPY "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define OPERANDS                                                                   \
  "r"(shared_address(to)), "l"(&map), "r"(box.byte), "r"(box.row), "r"(box.batch), \
      "r"(shared_address(&barrier)), "h"(uint16((1 << BLOCKS) - 1))
  if constexpr (BLOCKS == 1) {
    asm volatile(COPY " [%0], [%1, {%2, %3, %4}], [%5];" ::OPERANDS : "memory");
  } else {
    asm volatile(COPY ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::OPERANDS
                 : "memory");
  }
#undef COPY
#undef OPERANDS
}

__device__ inline void prefetch_box(const TensorMap& map, Box box) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map),
               "r"(box.byte), "r"(box.row), "r"(box.batch));
}

// In a map whose rows are three axes. The box starts at the first element of the inner two.
struct FoldedBox : Box {};

__device__ inline void copy_box(void* to, const TensorMap& map, FoldedBox box, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, 0, 0, %3, %4}], [%5];" ::"r"(shared_address(to)),
      "l"(&map), "r"(box.byte), "r"(box.row), "r"(box.batch), "r"(shared_address(&barrier))
      : "memory");
}

__device__ inline void prefetch_box(const TensorMap& map, FoldedBox box) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, 0, 0, %2, %3}];" ::"l"(&map),
               "r"(box.byte), "r"(box.row), "r"(box.batch));
}

// Where a tap lies in a map of windows, from the innermost axis out.
struct Pixel {
  uint32 image, corner[3], offsets[3];
};

// 128 bytes of that pixel, and of the same tap in the windows that follow, row after row and image
// after image. As in copy_box, the padding arrives as zeros.
template <int AXES, int BLOCKS>
__device__ void copy_pixels(void* to, const TensorMap& map, uint32 byte, const Pixel& pixel,
                            Barrier& barrier) {
#define COPY_TO(RANK, MULTICAST, CORNER, TAIL)                                                 \
  asm volatile("cp.async.bulk.tensor." RANK                                                    \
               ".shared::cluster.global.im2col.mbarrier::complete_tx::bytes" MULTICAST         \
               " [%0], [%1, {%3, " CORNER ", %4}], [%2], " TAIL ";" ::"r"(shared_address(to)), \
               "l"(&map), "r"(shared_address(&barrier)), "r"(byte), "r"(pixel.image),          \
               "r"(pixel.corner[0]), "r"(pixel.corner[1]), "r"(pixel.corner[2]),               \
               "h"(uint16(pixel.offsets[0])), "h"(uint16(pixel.offsets[1])),                   \
               "h"(uint16(pixel.offsets[2])), "h"(uint16((1 << BLOCKS) - 1))                   \
               : "memory")
#define COPY(COUNT, RANK, CORNER, OFFSETS)                                        \
  if constexpr (AXES == COUNT && BLOCKS == 1) COPY_TO(RANK, "", CORNER, OFFSETS); \
  if constexpr (AXES == COUNT && BLOCKS > 1)                                      \
  COPY_TO(RANK, ".multicast::cluster", CORNER, OFFSETS ", %11")
  COPY(1, "3d", "%5", "{%8}");
  COPY(2, "4d", "%5, %6", "{%8, %9}");
  COPY(3, "5d", "%5, %6, %7", "{%8, %9, %10}");
#undef COPY
#undef COPY_TO
}

// 16 bytes if they are `wanted`, which are zeros if they lie `outside` the array.
__device__ inline void copy_bytes(uint32 to, const uint8* from, bool wanted, bool outside) {
  asm volatile(
      "{ .reg .pred p, q; setp.ne.b32 p, %2, 0; setp.ne.b32 q, %3, 0;"
      " @p cp.async.cg.shared.global [%0], [%1], 16, q; }" ::"r"(to),
      "l"(from), "r"(uint32{wanted}), "r"(uint32{outside})
      : "memory");
}

__device__ inline void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// True in one lane. The compiler knows that, and keeps the lane's operands in uniform registers.
__device__ inline bool is_elected() {
  uint32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

template <int COUNT>
__device__ void give_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
__device__ void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// An operand of wgmma in shared memory: swizzled rows of 128 bytes, 1024 bytes for each eight.
struct Descriptor {
  uint32 sixteenths;  // of its address

  __device__ explicit Descriptor(const void* start)
      : sixteenths(shared_address(start) % (1 << 18) / 16) {}

  __device__ uint64 at(int bytes) const {
    return 1ULL << 62 | 64ULL << 32 | (sixteenths + bytes / 16);
  }
};

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;"); }

__device__ inline void end_products() { asm volatile("wgmma.commit_group.sync.aligned;"); }

// Until only so many groups of wgmmas are still RUNNING.
template <int RUNNING>
__device__ void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(RUNNING));
}

// The compiler does not know that a wgmma writes late, so this keeps reads after the wait.
__device__ inline void pin(float& sum) { asm volatile("" : "+f"(sum)); }
__device__ inline void pin(int& sum) { asm volatile("" : "+r"(sum)); }

template <class T, int N>
__device__ void pin(T (&sums)[N]) {
#pragma unroll
  for (T& sum : sums) pin(sum);
}

// A warp's 8 x 8 values of 16 bits, held as wgmma's sums are. Lane i < 8 says where column i goes.
__device__ inline void store_transposed(void* column, uint32 pair) {
  asm volatile("stmatrix.sync.aligned.x1.trans.m8n8.shared.b16 [%0], {%1};"
               :
               : "r"(shared_address(column)), "r"(pair));
}

template <int N>
__device__ void read_cluster(uint32 address, uint32 (&words)[N]) {
  if constexpr (N == 1) {
    asm volatile("ld.shared::cluster.b32 %0, [%1];" : "=r"(words[0]) : "r"(address));
  } else {
    asm volatile("ld.shared::cluster.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address));
  }
}
