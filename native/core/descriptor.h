// What a matmul descriptor holds. It has no sizes, so one descriptor serves many shapes.
#pragma once

#include <cstdint>
#include <tuple>
#include <utility>
#include <vector>

#include "core/owned.h"

namespace lt {

struct Attributes {
  cublasComputeType_t compute_type;
  cudaDataType_t scale_type;
  std::vector<std::pair<int, std::int32_t>> values;  // cublasLtMatmulDescAttributes_t, value
  std::vector<int> pointers;                         // the attributes that each call sets

  bool operator<(const Attributes& other) const {
    return std::tie(compute_type, scale_type, values, pointers) <
           std::tie(other.compute_type, other.scale_type, other.values, other.pointers);
  }
};

template <class Value>
void set_attribute(cublasLtMatmulDesc_t descriptor, int attribute, Value value) {
  LT_CALL(cublasLtMatmulDescSetAttribute, descriptor,
          static_cast<cublasLtMatmulDescAttributes_t>(attribute), &value, sizeof value);
}

inline Descriptor make_descriptor(const Attributes& attributes) {
  cublasLtMatmulDesc_t created = nullptr;
  LT_CALL(cublasLtMatmulDescCreate, &created, attributes.compute_type, attributes.scale_type);
  Descriptor descriptor(created);
  for (const auto& [attribute, value] : attributes.values) {
    if (attribute == CUBLASLT_MATMUL_DESC_FAST_ACCUM) {
      set_attribute(created, attribute, static_cast<std::int8_t>(value));
    } else {
      set_attribute(created, attribute, value);
    }
  }
  // The heuristic looks at whether these are set and aligned. Plans promise 16 bytes.
  for (const int attribute : attributes.pointers)
    set_attribute(created, attribute, CUdeviceptr{16});
  return descriptor;
}

}  // namespace lt
