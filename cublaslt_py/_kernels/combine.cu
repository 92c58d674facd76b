// Adds the results of a token's experts, each times its weight, in the order of its choices.
// Given: the names of routes.cuh; Parts, Weights and Out; Value and its Real, to compute in; and
// the WIDTH columns that a thread takes.
#include "routes.cuh"

constexpr int AT_ONCE = CHOICES < 8 ? CHOICES : 8;  // so that the waits for memory overlap

struct Arguments {
  Shape shape;  // of out
  Routes routes;
  Matrix<Parts, PartsRuns> parts;  // a row for each choice
  Matrix<Weights> weights;
  Matrix<Out, OutRuns> out;
};

// Choices from `first` on. One with no expert has no part, and its weight may be NaN.
__device__ void add_choices(Value (&sums)[WIDTH], const Arguments& in, const Run& run, int first) {
  const uint32 token = run.row;
  const uint32 lanes = __activemask();
  bool routed[AT_ONCE];
  Weights weights[AT_ONCE];
  Packed<Parts, WIDTH> parts[AT_ONCE];
#pragma unroll
  for (int i = 0; i < AT_ONCE; ++i) {
    const uint32 choice = min(first + i, CHOICES - 1);
    routed[i] = in.routes.expert_of(token * CHOICES + choice) < in.routes.experts;
    routed[i] = routed[i] && first + i < CHOICES;
    weights[i] = in.weights.data[in.weights.index({}, token, choice)];
  }
#pragma unroll
  for (int i = 0; i < AT_ONCE; ++i) {
    const Run own{{}, token * CHOICES + first + i, run.column, 0, routed[i] ? run.last : 0};
    parts[i] = in.parts.read<WIDTH>(own);
  }
  __syncwarp(lanes);  // or ptxas puts loads off until others have arrived
#pragma unroll
  for (int j = 0; j < AT_ONCE * WIDTH; ++j) {
    const Real weight = routed[j / WIDTH] ? convert<Real>(weights[j / WIDTH]) : 0;
    sums[j % WIDTH] = sums[j % WIDTH] + convert<Value>(parts[j / WIDTH][j % WIDTH]) * weight;
  }
}

extern "C" __global__ void __launch_bounds__(256, 2) combine(const Arguments in) {
  const int64 column = (int64{blockIdx.x} * blockDim.x + threadIdx.x) * WIDTH;
  wait_for_predecessor();
  if (column >= in.shape.columns) return;
  for (int64 token = blockIdx.y * blockDim.y + threadIdx.y; token < in.shape.rows;
       token += gridDim.y * blockDim.y) {
    const Run run = in.out.run<WIDTH>({}, token, column, in.shape.columns);
    Value sums[WIDTH] = {};
#pragma unroll 1
    for (int first = 0; first < CHOICES; first += AT_ONCE) add_choices(sums, in, run, first);
    in.out.write(run, converted<Out, WIDTH>([&](int j) { return sums[j]; }));
  }
}
