#include "python/submission.h"

#include <algorithm>
#include <memory>
#include <utility>

namespace lt {
namespace {

// The driver refuses to give a capturing stream's id.
StreamId id_in_capture(CUstream stream) {
  thread_local char thread_marker;
  const void* unique =
      stream == CU_STREAM_PER_THREAD ? static_cast<const void*>(&thread_marker) : stream;
  return reinterpret_cast<StreamId>(unique);
}

}  // namespace

Submission::Submission(const Device& device, CUstream stream, bool stream_given,
                       const Operation& operation, const Operands& operands)
    : device_(device), stream_(stream), leader_(*operands[0].view.producer) {
  const Producer* producer = stream_given ? nullptr : &leader_;
  CUstream own = stream;
  for (std::size_t slot = 0; slot < operation.slots.size(); ++slot) {
    const Operand& operand = operands[slot];
    numbers_[slot] = operand.number;
    if (operand.kind != Operand::array) continue;
    addresses_[slot] = operand.view.address;
    if (operand.view.producer != producer) {
      producer = operand.view.producer;
      own = producer->stream_on(device.ordinal());
    }
    if (own != stream || !operand.view.stream_ordered) held_.push_back(operand.view.owner);
    if (own == stream) continue;
    if (slot >= operation.out && !stream_given) after_.push_back(own);
    if (!operand.ordered && std::count(before_.begin(), before_.end(), own) == 0) {
      before_.push_back(own);
    }
  }
  if (held_.empty() || !is_capturing(stream)) return;
  before_.clear();
  after_.clear();
}

void Submission::run(const Program& program) {
  try {
    if (!launch_in_workspace(program)) {
      borrow(program.memory_bytes());
      const Unlocked unlocked(Unlocked::in_turn);
      launch(program, loan_.address);
    }
  } catch (const Failure&) {
    keep();  // earlier steps may be in flight
    throw;
  }
  keep();
}

bool Submission::launch_in_workspace(const Program& program) {
  const Unlocked unlocked(Unlocked::in_turn);
  // Waiting for a stream that is capturing joins its capture, so this comes first.
  for (; !before_.empty(); before_.pop_back()) Event(before_.back()).make_wait(stream_);
  if (program.memory_bytes() == 0) {
    launch(program, 0);
    return true;
  }
  if (program.memory_bytes() > workspace_size || is_capturing(stream_)) return false;
  const Workspace::Use workspace(Entry::of(device_).workspace(), stream_);
  if (workspace.address() != 0) launch(program, workspace.address());
  return workspace.address() != 0;
}

void Submission::launch(const Program& program, CUdeviceptr memory) {
  for (CUstream producer : before_) Event(producer).make_wait(stream_);
  addresses_[scratch_slot] = memory;
  started_ = true;
  program.run(device_, addresses_, numbers_, stream_);
  for (CUstream consumer : after_) Event(stream_).make_wait(consumer);
  // Like a launch, recording waits while the stream's queue is full.
  if ((!holds_loan_ && held_.empty()) || is_capturing(stream_)) return;
  stream_id_ = id_of(stream_);
  finished_.emplace(stream_);
}

void Submission::borrow(std::size_t bytes) {
  auto& held = immortal<Held>();
  if (is_capturing(stream_)) graph_ = &held.graph_of(stream_);
  const Loan wanted{{}, 0, bytes, graph_ != nullptr ? id_in_capture(stream_) : id_of(stream_)};
  loan_ = held.reuse(device_, graph_, wanted);
  holds_loan_ = true;
  if (!loan_.owner) allocate(wanted);
}

void Submission::allocate(const Loan& wanted) {
  CUstream own = leader_.stream_on(device_.ordinal());
  const py::int_ ordinal(device_.ordinal());
  // A capture cannot wait for the work that used the framework's memory on another stream.
  const bool may_ask = graph_ == nullptr || own == stream_;
  const py::object made =
      may_ask ? call(hooks().allocate_scratch, leader_.framework, ordinal, py::int_(wanted.bytes))
              : py::none();
  if (made.is_none()) {
    auto memory = std::make_unique<Memory>(device_, wanted.bytes);
    const CUdeviceptr address = memory->address();
    loan_ = {py::cast(std::move(memory)), address, wanted.bytes, wanted.stream};
    return;
  }
  Operand block;
  Reader reader;
  reader.set_stream(stream_);
  reader.read(made, "scratch", Reader::allocated, block);
  loan_ = {block.view.owner, block.view.address, wanted.bytes, wanted.stream};
  if (own != stream_ && !block.ordered) before_.push_back(own);
  if (graph_ == nullptr) {
    holds_loan_ = own != stream_ || !block.view.stream_ordered;
    return;
  }
  if (!graph_->keeper) {
    const bool keeps =
        call(py::getattr(leader_.framework, "is_graph_memory"), py::int_(loan_.address))
            .cast<bool>();
    graph_->keeper = keeps ? leader_.framework : py::none();
  }
  holds_loan_ = !graph_->keeper.is(leader_.framework);
}

void Submission::keep() {
  const bool has_loan = holds_loan_ && loan_.owner;
  if (has_loan && graph_ != nullptr) graph_->loans.push_back(std::move(loan_));
  if (!finished_) {
    if (!started_ || (held_.empty() && !has_loan) || is_capturing(stream_)) return;
    const Unlocked unlocked;
    api.cuStreamSynchronize(
        stream_);  // the launch failed, and only waiting makes it safe to let go
    return;
  }
  immortal<Held>().until(std::move(*finished_), device_, stream_id_, std::move(held_),
                         has_loan ? std::move(loan_) : Loan());
}

}  // namespace lt
