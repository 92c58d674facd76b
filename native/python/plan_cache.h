// From a call's signature to its plan. Guarded by the GIL.
#pragma once

#include <array>
#include <cstdint>
#include <list>
#include <memory>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "core/program.h"
#include "python/producer.h"

namespace lt {

// The slots of a Python Operation: its inputs, then its outputs. Never destroyed.
struct Operation {
  py::object source;
  std::vector<std::string> slots;
  std::size_t out;  // the first output, which is the one that a caller may pass

  static const Operation& of(py::handle source);
};

using Operands = std::array<Operand, max_slots>;

// What a launch needs of all that the hook make_plan returns.
struct Plan {
  struct Result {
    py::object allocate;
    py::object wrap;  // None where the allocation is the result
  };

  Plan(const py::tuple& made, std::uint64_t made_in);

  std::uint64_t epoch;  // of the cache; 0 for a plan that serves one call
  std::shared_ptr<Program> program;
  std::vector<Result> results;  // for the slots from `out` on; empty where `out` was given
};

// All that a plan depends on: no pointer, and of a number only whether it is 0.
class Signature {
 public:
  Signature(const Operation& operation, std::int64_t options, const Operands& operands);

  [[nodiscard]] std::string_view bytes() const {
    return {reinterpret_cast<const char*>(words_.data()), size_ * sizeof(std::int64_t)};
  }

 private:
  void add(std::uint64_t word) { words_[size_++] = word; }

  std::array<std::uint64_t, 2 + (max_slots * (3 + (2 * max_rank)))> words_;
  std::size_t size_ = 0;
};

class PlanCache {
 public:
  static constexpr std::size_t capacity = 49152;  // six weights at 8192 sizes; a plan takes 3.4 KB

  // A number for a tuple of options.
  std::int64_t intern(py::handle options);
  // A plan from an earlier epoch only shows that the call is not new.
  std::shared_ptr<const Plan> find(const Signature& signature);
  void insert(const Signature& signature, std::shared_ptr<const Plan> plan);
  void outdate() { ++epoch_; }
  void clear();

  [[nodiscard]] std::uint64_t epoch() const { return epoch_; }
  [[nodiscard]] std::size_t size() const { return index_.size(); }
  std::uint64_t hits = 0;
  std::uint64_t misses = 0;

 private:
  using Recent = std::list<std::pair<std::string, std::shared_ptr<const Plan>>>;

  Recent recent_;  // most recently used first
  std::unordered_map<std::string_view, Recent::iterator> index_;
  py::dict option_ids_;
  std::int64_t next_option_id_ = 0;
  py::object latest_options_;  // which spares most calls a hash
  std::int64_t latest_id_ = 0;
  std::uint64_t epoch_ = 1;
};

}  // namespace lt
