// A slow float32 product. The two blocks of a cluster each take half of K through the copy engine.
// Given: the COLUMNS of out and the DEPTH of K that a block takes.
#include "formula.cuh"

#ifndef __CUDA_ARCH_FEAT_SM90_ALL
#error "the launch asks for sm_90a"
#endif

struct Arguments {
  TensorMap a, b;
  Formula formula;
};

struct Shared {
  float b[COLUMNS][DEPTH], a[DEPTH];
  float other_half[COLUMNS];
  uint64 arrival;
};

__device__ uint32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

__device__ void copy_box(void* to, const TensorMap& map, int row, int byte, uint32 arrival) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(to)),
      "l"(&map), "r"(byte), "r"(row), "r"(arrival)
      : "memory");
}

__device__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

extern "C" __global__ void staged(const __grid_constant__ Arguments in) {
  extern __shared__ __align__(128) uint8 bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(bytes);
  const uint32 arrival = shared_address(&shared.arrival);
  const int half = blockIdx.x, first_column = blockIdx.y * COLUMNS, row = blockIdx.z;
  wait_for_predecessor();
  if (threadIdx.x == 0) {
    asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async;" ::"r"(arrival) : "memory");
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(arrival),
                 "n"(4 * (COLUMNS + 1) * DEPTH)
                 : "memory");
    copy_box(shared.a, in.a, row, 4 * DEPTH * half, arrival);
    copy_box(shared.b, in.b, first_column, 4 * DEPTH * half, arrival);
  }
  sync_cluster();
  for (uint32 done = 0; !done;) {
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], 0;"
        " selp.b32 %0, 1, 0, p; }"
        : "=r"(done)
        : "r"(arrival)
        : "memory");
  }

  float sum = 0;
  for (int k = 0; k < DEPTH; ++k) sum += shared.a[k] * shared.b[threadIdx.x][k];
  if (half == 1) {
    asm volatile(
        "{ .reg .b32 to; mapa.shared::cluster.u32 to, %0, 0;"
        " st.shared::cluster.f32 [to], %1; }" ::"r"(
            shared_address(&shared.other_half[threadIdx.x])),
        "f"(sum)
        : "memory");
  }
  sync_cluster();
  const int column = first_column + threadIdx.x;
  if (half == 1 || column >= in.formula.width) return;
  const Run run = in.formula.out.run<1>(Batch{}, row, column, in.formula.width);
  in.formula.write<1>(
      run, [&](const Run&, int) { return Values<1>{sum + shared.other_half[threadIdx.x]}; });
}
