#include "python/call.h"

#include <array>
#include <new>
#include <utility>

#include "python/lifecycle.h"
#include "python/submission.h"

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
      return call(hooks().call_on_host, operation_.source, options_, stream_argument_, given(),
                  py::bool_(launch));
    }
    if (!driver_started()) hooks().start();
    try {
      return perform_on_gpu(launch);
    } catch (const Failure& failure) {
      explain(to_python(failure));
    } catch (const py::error_already_set& error) {
      if (error.trace()) PyException_SetTraceback(error.value().ptr(), error.trace().ptr());
      explain(error.value());
    }
  }

 private:
  py::object perform_on_gpu(bool launch) {
    immortal<Held>().drop_finished();
    const Device& device = Device::get(first().view.device.device_id);
    const DeviceScope scope(device);
    py::object described = find_plan(launch);
    if (!launch) return described;
    allocate_results();
    Submission(device, stream_, stream_given(), operation_, operands_).run(*plan_->program);
    return results();
  }

  [[noreturn]] void explain(py::handle error) const {
    set_error(call(hooks().explained, error, operation_.source, options_, given()));
    throw py::error_already_set();
  }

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

  // The cache keeps only what a launch needs, so a caller who wants to see a plan gets a new one.
  py::object find_plan(bool launch) {
    auto& cache = immortal<PlanCache>();
    const Signature signature(operation_, cache.intern(options_), operands_);
    plan_ = cache.find(signature);
    const std::uint64_t epoch = cache.epoch();
    if (launch && plan_ && plan_->epoch == epoch) return {};
    const py::tuple made =
        call(hooks().make_plan, operation_.source, options_, given(),
             py::bool_(is_capturing(stream_)), py::bool_(launch), py::bool_(plan_ != nullptr));
    plan_ = std::make_shared<Plan>(made, epoch);
    cache.insert(signature, plan_);
    return made[0];
  }

  void allocate_results() {
    for (std::size_t i = 0; i < plan_->results.size(); ++i) {
      allocated_.at(i) = call(plan_->results[i].allocate);
      read(operation_.out + i, allocated_[i], Reader::allocated);
    }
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

bool may_be_compiled(const Operation& operation, PyObject* const* slots) {
  for (std::size_t slot = 0; slot <= operation.out; ++slot) {
    if (can_be_compiled(slots[slot], operation.slots[slot].c_str())) return true;
  }
  return false;
}

// METH_FASTCALL and not pybind11's dispatcher, which would take a third of the time to spare.
template <bool launch>
PyObject* entry_point(PyObject* /*module*/, PyObject* const* arguments, Py_ssize_t count) {
  try {
    const InCall in_call;
    const Operation* operation = count > 0 ? &Operation::of(arguments[0]) : nullptr;
    if (!operation || static_cast<std::size_t>(count) != leading_arguments + operation->out + 1) {
      throw py::type_error("expected an operation, options, a stream, each input and out");
    }
    if (py::type::handle_of(arguments[2]).is(hooks().recorder_type)) {
      return vectorcall(arguments[2], arguments, count);
    }
    if (launch && may_be_compiled(*operation, arguments + leading_arguments)) {
      py::object result = steal_or_throw(vectorcall(hooks().call_compiled.ptr(), arguments, count));
      if (result.ptr() != Py_NotImplemented) return result.release().ptr();
    }
    try {
      return Call(*operation, arguments).perform(launch).release().ptr();
    } catch (const Failure& failure) {
      set_error(to_python(failure));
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
