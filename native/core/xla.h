// Plans as XLA's custom calls. Python binds each while JAX lowers it, so running one needs none.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "core/program.h"

namespace lt {

// XLA promises no more for a program's arguments and results.
constexpr std::size_t xla_alignment = 16;
// Its scratch buffer is this much longer than a plan needs, so that the plan's part is aligned.
constexpr std::size_t xla_scratch_slack = 256;

struct XlaCall {
  std::map<int, std::shared_ptr<const Program>> programs;  // by device
  std::vector<std::size_t> slots;  // of the custom call's operands, and then of its results
  Numbers numbers;
};

// For custom calls whose one attribute is `key`. XLA does not say when they are gone, so it stays.
void add_xla_call(std::int64_t key, const XlaCall& call);

// An XLA_FFI_Handler, or null if the build found no jaxlib.
void* xla_handler();

}  // namespace lt
