// A plan as it runs: launches whose pointers and host numbers each call fills in.
#pragma once

#include <array>
#include <complex>
#include <cstdint>
#include <memory>
#include <optional>
#include <tuple>
#include <utility>
#include <variant>
#include <vector>

#include "core/lt_matmul.h"

namespace lt {

// A slot is one of a call's inputs or outputs. Only Python knows what each means.
constexpr std::size_t max_slots = 16;
constexpr std::size_t scratch_slot = max_slots;

using Addresses = std::array<CUdeviceptr, scratch_slot + 1>;
using Numbers = std::array<std::complex<double>, max_slots>;
using Reference = std::pair<std::size_t, std::int64_t>;  // a slot and a byte offset
using Factors = std::vector<std::size_t>;                // slots whose numbers are multiplied

struct LtLaunch {
  std::shared_ptr<LtMatmul> matmul;
  Algorithm algorithm;
  std::vector<std::optional<Reference>> references;  // A, B, C, D, then the attributes' pointers
  Factors alpha;
  std::optional<Factors> beta;  // none for 0
};

// Where windows start along one axis: the first one's offset from the first pixel, the last one's
// from the last pixel, and the step between them.
using Walk = std::array<int, 3>;

// Bytes that the copy engine moves in boxes: their start, a CUtensorMapSwizzle, and from the dense
// axis outwards their extents, the strides of all axes but that one, and the extents of a box.
// A map of windows has a walk along each axis of pixels, and its box is bytes by windows.
using TensorMap = std::tuple<Reference, int, std::vector<cuuint64_t>, std::vector<cuuint64_t>,
                             std::vector<cuuint32_t>, std::vector<Walk>>;

// A kernel takes one struct of 64-bit words. The last three fields say which words a call sets.
struct KernelLaunch {
  static constexpr std::size_t max_words = 256;

  std::uintptr_t function;
  std::array<unsigned, 3> grid;
  std::array<unsigned, 3> block;
  unsigned cluster;  // blocks, along x
  unsigned shared_bytes;
  bool overlaps_predecessor;  // the kernel itself waits, with griddepcontrol.wait
  std::vector<std::int64_t> words;
  std::vector<std::pair<std::size_t, Reference>> pointers;
  std::vector<std::pair<std::size_t, Factors>> numbers;
  std::vector<std::pair<std::size_t, TensorMap>> tensor_maps;
};

class Program {
 public:
  using Launch = std::variant<LtLaunch, KernelLaunch>;

  Program(std::vector<Launch> launches, std::size_t scratch_bytes);

  // What the scratch slot must point to.
  [[nodiscard]] std::size_t memory_bytes() const { return scratch_bytes_ + workspace_bytes_; }
  // Needs a DeviceScope.
  void run(const Device& device, const Addresses& addresses, const Numbers& numbers,
           CUstream stream) const;

 private:
  std::vector<Launch> launches_;
  std::size_t scratch_bytes_;  // a multiple of 256; cuBLASLt's workspace follows it
  std::size_t workspace_bytes_ = 0;
};

}  // namespace lt
