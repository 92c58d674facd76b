#include "core/program.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace lt {
namespace {

// One call's values, as the launches of its plan ask for them.
struct Bindings {
  const Addresses& addresses;
  const Numbers& numbers;

  [[nodiscard]] CUdeviceptr address(const Reference& reference) const {
    return addresses.at(reference.first) + reference.second;
  }

  [[nodiscard]] std::complex<double> product(const Factors& factors) const {
    std::complex<double> total = 1;
    for (const std::size_t slot : factors) {
      const std::complex<double> number = numbers.at(slot);
      total = number.imag() == 0 ? total * number.real() : total * number;
    }
    return total;
  }
};

void launch_matmul(const LtLaunch& launch, Entry& entry, const Bindings& call,
                   CUdeviceptr workspace, CUstream stream) {
  LtArguments arguments{};
  const std::size_t matrices = arguments.matrices.size();
  for (std::size_t i = 0; i < launch.references.size(); ++i) {
    const auto& reference = launch.references[i];
    (i < matrices ? arguments.matrices[i] : arguments.pointers.at(i - matrices)) =
        reference ? call.address(*reference) : 0;
  }
  arguments.alpha = call.product(launch.alpha);
  arguments.beta = launch.beta ? call.product(*launch.beta) : 0;
  arguments.workspace = workspace;
  launch.matmul->run(entry, launch.algorithm, arguments, stream);
}

CUtensorMap encode(const TensorMap& map, const Bindings& call) {
  const auto& [start, pattern, extents, strides, box, walks] = map;
  void* const address = reinterpret_cast<void*>(call.address(start));
  const auto swizzle = static_cast<CUtensorMapSwizzle>(pattern);
  std::array<cuuint32_t, 5> steps{1, 1, 1, 1, 1};
  CUtensorMap encoded;
  if (walks.empty()) {
    LT_CALL(cuTensorMapEncodeTiled, &encoded, CU_TENSOR_MAP_DATA_TYPE_UINT8, extents.size(),
            address, extents.data(), strides.data(), box.data(), steps.data(),
            CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    return encoded;
  }
  std::array<int, 3> lower{};
  std::array<int, 3> upper{};
  for (std::size_t i = 0; i < walks.size(); ++i) {
    lower.at(i) = walks[i][0];
    upper.at(i) = walks[i][1];
    steps.at(i + 1) = walks[i][2];
  }
  LT_CALL(cuTensorMapEncodeIm2col, &encoded, CU_TENSOR_MAP_DATA_TYPE_UINT8, extents.size(), address,
          extents.data(), strides.data(), lower.data(), upper.data(), box.at(0), box.at(1),
          steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
          CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return encoded;
}

void launch_kernel(const KernelLaunch& launch, const Bindings& call, CUstream stream) {
  std::array<std::int64_t, KernelLaunch::max_words> words;
  std::copy(launch.words.begin(), launch.words.end(), words.begin());
  const auto set = [&](std::size_t word, const auto& value) {
    std::memcpy(&words[word], &value, sizeof value);
  };
  for (const auto& [word, reference] : launch.pointers) set(word, call.address(reference));
  for (const auto& [word, factors] : launch.numbers) set(word, call.product(factors));
  for (const auto& [word, map] : launch.tensor_maps) set(word, encode(map, call));

  std::array<CUlaunchAttribute, 2> attributes{};
  const auto& [grid, block] = std::tie(launch.grid, launch.block);
  CUlaunchConfig config{
      grid[0], grid[1],           grid[2], block[0], block[1], block[2], launch.shared_bytes,
      stream,  attributes.data(), 0};
  if (launch.overlaps_predecessor) {
    CUlaunchAttribute& overlap = attributes[config.numAttrs++];
    overlap.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    overlap.value.programmaticStreamSerializationAllowed = 1;
  }
  if (launch.cluster > 1) {
    CUlaunchAttribute& cluster = attributes[config.numAttrs++];
    cluster.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    cluster.value.clusterDim = {launch.cluster, 1, 1};
  }
  void* parameter = words.data();
  LT_CALL(cuLaunchKernelEx, &config, reinterpret_cast<CUfunction>(launch.function), &parameter,
          nullptr);
}

}  // namespace

Program::Program(std::vector<Launch> launches, std::size_t scratch_bytes)
    : launches_(std::move(launches)), scratch_bytes_(scratch_bytes) {
  for (const Launch& launch : launches_) {
    if (const auto* matmul = std::get_if<LtLaunch>(&launch)) {
      workspace_bytes_ = std::max(workspace_bytes_, matmul->algorithm.workspace_bytes);
    } else if (std::get<KernelLaunch>(launch).words.size() > KernelLaunch::max_words) {
      throw std::length_error("a kernel's arguments are too long");
    }
  }
}

void Program::run(const Device& device, const Addresses& addresses, const Numbers& numbers,
                  CUstream stream) const {
  const Bindings call{addresses, numbers};
  for (const Launch& launch : launches_) {
    if (const auto* matmul = std::get_if<LtLaunch>(&launch)) {
      launch_matmul(*matmul, Entry::of(device), call, addresses[scratch_slot] + scratch_bytes_,
                    stream);
    } else {
      launch_kernel(std::get<KernelLaunch>(launch), call, stream);
    }
  }
}

}  // namespace lt
