#include "python/producer.h"

#include <deque>
#include <stdexcept>
#include <string>
#include <unordered_map>

#include "core/device.h"

namespace lt {
namespace {

constexpr std::size_t max_cached_types = 1024;
// CUDA puts device memory above this. If it did not, calls would only be slower.
constexpr std::uintptr_t lowest_gpu_address = std::uintptr_t{1} << 33U;

struct Classified {
  Operand::Kind kind;
  const Producer* producer;
};

struct Types {
  std::unordered_map<PyTypeObject*, Classified> known;
  std::pair<PyTypeObject*, Classified> latest;  // one of those
  py::list alive;                               // so that no address in `known` is reused
  py::str requires_grad{
      py::reinterpret_steal<py::str>(PyUnicode_InternFromString("requires_grad"))};
};

Classified classify(py::handle object, const char* name) {
  auto& types = immortal<Types>();
  if (Py_TYPE(object.ptr()) == types.latest.first) return types.latest.second;
  const auto found = types.known.find(Py_TYPE(object.ptr()));
  if (found != types.known.end()) return (types.latest = *found).second;

  const py::object answer = hooks().classify(object, name);
  Classified made{Operand::array, nullptr};
  if (answer.ptr() == reinterpret_cast<PyObject*>(&PyFloat_Type)) {
    made.kind = Operand::real;
  } else if (answer.ptr() == reinterpret_cast<PyObject*>(&PyComplex_Type)) {
    made.kind = Operand::complex;
  } else {
    made.producer = &Producer::of(answer);
  }
  if (types.known.size() >= max_cached_types) {
    types.known.clear();
    types.latest = {};
    types.alive = py::list();
  }
  types.alive.append(py::type::handle_of(object));
  types.known.emplace(Py_TYPE(object.ptr()), made);
  return made;
}

const DLPackExchangeAPI* exchange_api(py::handle capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) return nullptr;
  const auto* header = static_cast<const DLPackExchangeAPIHeader*>(
      PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  while (header != nullptr && header->version.major != DLPACK_MAJOR_VERSION) {
    header = header->prev_api;
  }
  return reinterpret_cast<const DLPackExchangeAPI*>(header);
}

// torch conjugates and negates lazily, and DLPack drops both marks. Asking costs time, so only
// what could be marked is asked: a complex tensor, or its imaginary part, which has no dense axis.
bool may_be_lazy(const Array& array) {
  if (array.dtype.code == kDLComplex) return true;
  if (array.dtype.code != kDLFloat) return false;
  for (int axis = 0; axis < array.rank; ++axis) {
    if (array.shape[axis] > 1 && array.strides[axis] == 1) return false;
  }
  return true;
}

void exchange(py::handle object, const DLPackExchangeAPI& api, bool owning, Array& array) {
  if (owning || api.dltensor_from_py_object_no_sync == nullptr) {
    DLManagedTensorVersioned* managed = nullptr;
    if (api.managed_tensor_from_py_object_no_sync(object.ptr(), &managed) != 0) {
      throw py::error_already_set();
    }
    array.adopt(managed);
    return;
  }
  DLTensor tensor;
  if (api.dltensor_from_py_object_no_sync(object.ptr(), &tensor) != 0)
    throw py::error_already_set();
  array.describe(tensor);
  array.owner = py::reinterpret_borrow<py::object>(object);
}

}  // namespace

const Producer& Producer::of(py::handle framework) {
  auto& known = immortal<std::deque<Producer>>();
  for (const Producer& producer : known) {
    if (producer.framework.is(framework)) return producer;
  }
  Producer made{py::reinterpret_borrow<py::object>(framework),
                0,
                exchange_api(py::getattr(framework, "exchange_api")),
                framework.attr("export"),
                framework.attr("current_stream"),
                framework.attr("grad_enabled"),
                framework.attr("check"),
                framework.attr("resolve"),
                framework.attr("takes_stream").cast<bool>(),
                framework.attr("compiles").cast<bool>()};
  made.id = static_cast<std::int64_t>(known.size());
  return known.emplace_back(std::move(made));
}

CUstream Producer::stream_on(int device) const {
  if (exchange != nullptr) {
    void* stream = nullptr;
    if (exchange->current_work_stream(kDLCUDA, device, &stream) != 0) throw py::error_already_set();
    return canonical(static_cast<CUstream>(stream));
  }
  return current_stream.is_none() ? nullptr : to_stream(call(current_stream, py::int_(device)));
}

py::object Operand::to_python() const {
  switch (kind) {
    case real:
      return py::float_(number.real());
    case complex:
      return steal_or_throw(PyComplex_FromDoubles(number.real(), number.imag()));
    case array:
      return py::cast(view, py::return_value_policy::copy);
    default:
      return py::none();
  }
}

void Reader::read(py::handle object, const char* name, Use use, Operand& operand) {
  if (object.is_none()) return;
  const Classified type = classify(object, name);
  operand.kind = type.kind;
  // dlpack_stream() will ask the driver. A failure to start is not the argument's fault.
  if (stream_ != nullptr && type.kind == Operand::array && type.producer->takes_stream &&
      !driver_started()) {
    hooks().start();
  }
  try {
    if (type.kind == Operand::array) {
      read_array(object, *type.producer, use, operand);
      return;
    }
    const Py_complex number = PyComplex_AsCComplex(object.ptr());
    if (PyErr_Occurred() != nullptr) throw py::error_already_set();
    operand.number = {number.real, number.imag};
  } catch (const std::invalid_argument& reason) {
    refuse(std::string(name) + " " + reason.what() + ".");
  } catch (py::error_already_set& error) {
    if (!error.matches(PyExc_Exception) || error.matches(PyExc_MemoryError)) throw;
    const std::string reason = py::str(error.value());
    // torch appends a C++ stack trace.
    const std::string message =
        std::string(name) + " cannot be read: " + reason.substr(0, reason.find('\n'));
    py::raise_from(error, hooks().argument_error.ptr(), message.c_str());
    throw py::error_already_set();
  }
}

void Reader::read_array(py::handle object, const Producer& producer, Use use, Operand& operand) {
  Array& array = operand.view;
  array.producer = &producer;
  if (use != allocated) refuse_gradient(object, producer);

  if (producer.exchange != nullptr) {
    exchange(object, *producer.exchange, use == kept, array);
  } else {
    operand.ordered = producer.takes_stream;
    const py::object exported =
        call(producer.export_array, object, producer.takes_stream ? dlpack_stream() : py::none());
    if (!PyCapsule_CheckExact(exported.ptr()) && py::isinstance<Array>(exported)) {
      array = exported.cast<const Array&>();
      if (array.producer != &producer) return;
    } else {
      array.consume(exported);
    }
  }
  array.stream_ordered = producer.exchange != nullptr || !producer.current_stream.is_none();
  if (use == allocated) return;

  // A view of no memory has its offset for an address. Only the fast path must trust the others.
  const bool trusted =
      producer.exchange != nullptr && array.on_gpu() && array.address >= lowest_gpu_address;
  if (!trusted && !producer.check.is_none()) call(producer.check, object);
  if (producer.resolve.is_none() || (trusted && !may_be_lazy(array))) return;
  const py::object resolved = call(producer.resolve, object);
  if (resolved.is(object)) return;
  if (use != input) {
    throw std::invalid_argument(
        "is a lazily conjugated or negated view; call .resolve_conj().resolve_neg() on it");
  }
  read_array(resolved, producer, allocated, operand);
}

void Reader::refuse_gradient(py::handle object, const Producer& producer) {
  if (producer.grad_enabled.is_none() || &producer == without_gradients_) return;
  const py::str& name = immortal<Types>().requires_grad;
  if (steal_or_throw(PyObject_GetAttr(object.ptr(), name.ptr())).ptr() != Py_True) return;
  if (call(producer.grad_enabled).ptr() == Py_True) {
    throw std::invalid_argument(
        "requires grad, and this call records no gradient. Call it under torch.no_grad() or "
        "torch.inference_mode(), or use cublaslt_py.torch.linear");
  }
  without_gradients_ = &producer;
}

// In DLPack's terms the legacy stream is 1, and -1 asks for no ordering.
py::object Reader::dlpack_stream() const {
  if (stream_ == nullptr) return py::int_(1);
  return !forked_after_start() && is_capturing(stream_) ? py::int_(-1) : from_stream(stream_);
}

bool can_be_compiled(py::handle object, const char* name) {
  if (object.is_none()) return false;
  const Producer* producer = classify(object, name).producer;
  return producer != nullptr && producer->compiles;
}

CUstream to_stream(py::handle handle) {
  return canonical(reinterpret_cast<CUstream>(handle.cast<std::uintptr_t>()));
}

py::object from_stream(CUstream stream) {
  return py::int_(reinterpret_cast<std::uintptr_t>(stream));
}

}  // namespace lt
