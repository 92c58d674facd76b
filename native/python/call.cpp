#include "python/call.h"

#include <algorithm>
#include <array>
#include <new>
#include <utility>
#include <vector>

#include "python/held.h"
#include "python/lifecycle.h"
#include "python/plan_cache.h"

namespace lt {
namespace {

constexpr std::size_t leading_arguments = 3;

class Call {
 public:
  Call(const Operation& operation, PyObject* const* arguments)
      : operation_(operation),
        options_(arguments[1]),
        stream_argument_(arguments[2]),
        arguments_(arguments + leading_arguments) {}

  py::object perform(bool launch) {
    if (!read_arguments()) {
      return hooks().call_on_host(operation_.source, options_, stream_argument_, given(), launch);
    }
    if (!driver_started()) hooks().start();
    immortal<HeldArrays>().drop_finished();
    const Device& device = Device::get(first().view.device.device_id);
    const DeviceScope scope(device);
    find_plan();
    if (!launch) return plan_->source;
    allocate_results();
    run(device);
    return results();
  }

  [[nodiscard]] py::object problem() const {
    return plan_ ? py::object(plan_->source.attr("problem")) : py::none();
  }

 private:
  [[nodiscard]] bool stream_given() const { return !stream_argument_.is_none(); }

  // The input that gives a call its device, its stream and its framework.
  [[nodiscard]] const Operand& first() const { return operands_[0]; }

  void read(std::size_t slot, py::handle object, Reader::Use use) {
    reader_.read(object, operation_.slots[slot].c_str(), use, operands_[slot]);
  }

  // False unless the first input and every other array are on a GPU.
  bool read_arguments() {
    if (stream_given()) {
      stream_ = to_stream(call(hooks().stream_handle, stream_argument_));
      reader_.set_stream(stream_);
    }
    read(0, arguments_[0], Reader::input);
    bool on_gpu = first().kind == Operand::array && first().view.on_gpu();
    if (on_gpu && !stream_given()) {
      stream_ = first().view.producer->stream_on(first().view.device.device_id);
      reader_.set_stream(stream_);
    }
    for (std::size_t slot = 1; slot <= operation_.out; ++slot) {
      read(slot, arguments_[slot], slot == operation_.out ? Reader::output : Reader::input);
      if (operands_[slot].kind == Operand::array && !operands_[slot].view.on_gpu()) on_gpu = false;
    }
    return on_gpu;
  }

  [[nodiscard]] py::dict given() const {
    py::dict by_name;
    for (std::size_t slot = 0; slot <= operation_.out; ++slot) {
      if (operands_[slot].kind == Operand::absent) continue;
      by_name[operation_.slots[slot].c_str()] = operands_[slot].to_python();
    }
    return by_name;
  }

  void find_plan() {
    auto& cache = immortal<PlanCache>();
    const Signature signature(operation_, cache.intern(options_), operands_);
    plan_ = cache.find(signature);
    if (plan_) return;
    plan_ = std::make_shared<Plan>(
        hooks().make_plan(operation_.source, options_, given(), is_capturing(stream_)));
    if (plan_->reusable) cache.insert(signature, plan_);
  }

  void allocate_results() {
    for (std::size_t i = 0; i < plan_->results.size(); ++i) {
      allocated_.at(i) = call(plan_->results[i].allocate);
      read(operation_.out + i, allocated_[i], Reader::allocated);
    }
  }

  // What the arrays' own streams need from this launch. Usually nothing.
  struct Ordering {
    std::vector<CUstream> before;
    std::vector<CUstream> after;
    std::vector<py::object> held;
  };

  [[nodiscard]] Ordering ordering(const Device& device) const {
    Ordering needs;
    const Producer* producer = stream_given() ? nullptr : first().view.producer;
    CUstream own = stream_;
    for (std::size_t index = 0; index < operation_.slots.size(); ++index) {
      const Operand& operand = operands_[index];
      if (operand.kind != Operand::array) continue;
      if (operand.view.producer != producer) {
        producer = operand.view.producer;
        own = producer->stream_on(device.ordinal());
      }
      if (own != stream_ || !operand.view.stream_ordered) needs.held.push_back(operand.view.owner);
      if (own == stream_) continue;
      if (index >= operation_.out && !stream_given()) needs.after.push_back(own);
      if (!operand.ordered && std::count(needs.before.begin(), needs.before.end(), own) == 0) {
        needs.before.push_back(own);
      }
    }
    return needs.held.empty() || is_capturing(stream_) ? Ordering() : std::move(needs);
  }

  void run(const Device& device) {
    Addresses addresses{};
    Numbers numbers;
    for (std::size_t slot = 0; slot < operation_.slots.size(); ++slot) {
      addresses[slot] = operands_[slot].view.address;
      numbers[slot] = operands_[slot].number;
    }
    Ordering needs = ordering(device);
    const auto hold = [&] {
      if (needs.held.empty()) return;
      // Waiting for a stream that is capturing joins its capture, where no event can be queried.
      if (!needs.before.empty() && is_capturing(stream_)) return;
      immortal<HeldArrays>().hold(device, stream_, std::move(needs.held));
    };
    try {
      const py::gil_scoped_release unlocked;
      for (CUstream producer : needs.before) Event(producer).make_wait(stream_);
      plan_->program->run(device, addresses, numbers, stream_);
      for (CUstream consumer : needs.after) Event(stream_).make_wait(consumer);
    } catch (const Failure&) {
      hold();  // earlier steps may be in flight
      throw;
    }
    hold();
  }

  [[nodiscard]] py::object result(std::size_t i) const {
    const py::object& wrap = plan_->results[i].wrap;
    if (wrap.is_none()) return allocated_[i];
    return wrap(operands_[operation_.out + i].to_python(),
                stream_given() ? from_stream(stream_) : py::none());
  }

  [[nodiscard]] py::object results() const {
    if (plan_->results.empty())
      return py::reinterpret_borrow<py::object>(arguments_[operation_.out]);
    if (plan_->results.size() == 1) return result(0);
    py::tuple all(plan_->results.size());
    for (std::size_t i = 0; i < all.size(); ++i) all[i] = result(i);
    return all;
  }

  const Operation& operation_;
  py::handle options_;
  py::handle stream_argument_;
  PyObject* const* arguments_;
  Reader reader_;
  CUstream stream_ = nullptr;
  Operands operands_;
  std::shared_ptr<const Plan> plan_;
  std::array<py::object, max_slots> allocated_;
};

// METH_FASTCALL and not pybind11's dispatcher, which would take a third of the time to spare.
template <bool launch>
PyObject* entry_point(PyObject* /*module*/, PyObject* const* arguments, Py_ssize_t count) {
  try {
    const InCall in_call;
    const Operation* operation = count > 0 ? &Operation::of(arguments[0]) : nullptr;
    if (!operation || static_cast<std::size_t>(count) != leading_arguments + operation->out + 1) {
      throw py::type_error("expected an operation, options, a stream, each input and out");
    }
    Call call(*operation, arguments);
    try {
      return call.perform(launch).release().ptr();
    } catch (const Failure& failure) {
      set_error(failure, call.problem());
    }
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const py::builtin_exception& error) {
    error.set_error();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

template <bool launch>
PyMethodDef method(const char* name) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(entry_point<launch>)),
          METH_FASTCALL, nullptr};
}

}  // namespace

void add_call_functions(py::module_& module) {
  static std::array<PyMethodDef, 3> methods{method<true>("run"), method<false>("prepare"), {}};
  if (PyModule_AddFunctions(module.ptr(), methods.data()) != 0) throw py::error_already_set();
}

}  // namespace lt
