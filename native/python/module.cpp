// The extension's bindings. cublaslt_py/_native.pyi describes them.
#include <pybind11/complex.h>
#include <pybind11/stl.h>

#include <optional>
#include <tuple>

#include "core/xla.h"
#include "python/call.h"
#include "python/constants.h"
#include "python/held.h"
#include "python/lifecycle.h"
#include "python/plan_cache.h"

namespace lt {
namespace {

using Sizes = std::vector<std::int64_t>;

// Runs `query` on this thread's entry for a device, without the GIL.
template <class Query>
auto with_entry(int ordinal, const Query& query) {
  const InCall in_call;
  const Unlocked unlocked;
  const Device& device = Device::get(ordinal);
  const DeviceScope scope(device);
  return query(Entry::of(device));
}

py::tuple to_tuple(const std::array<std::int64_t, max_rank>& values, int rank) {
  py::tuple tuple(rank);
  for (int axis = 0; axis < rank; ++axis) tuple[axis] = values[axis];
  return tuple;
}

using DType = std::tuple<std::uint8_t, std::uint8_t, std::uint16_t>;

// The same memory, read in another way.
Array reinterpreted(Array array, DType dtype, Sizes shape, Sizes strides) {
  if (shape.size() != strides.size()) throw py::value_error("shape and strides differ in rank");
  const auto [code, bits, lanes] = dtype;
  array.describe({reinterpret_cast<void*>(array.address), array.device,
                  static_cast<int>(shape.size()), DLDataType{code, bits, lanes}, shape.data(),
                  strides.data(), 0});
  return array;
}

Array byte_at(std::uintptr_t address, std::pair<int, int> device, bool read_only, py::object owner,
              py::handle framework) {
  Array array{};
  array.address = address;
  array.device = {static_cast<DLDeviceType>(device.first), device.second};
  array.dtype = {kDLUInt, 8, 1};
  array.read_only = read_only;
  array.owner = std::move(owner);
  array.producer = &Producer::of(framework);
  return array;
}

void bind_arrays(py::module_& module) {
  py::class_<Array>(module, "Array")
      .def(py::init(&byte_at))
      .def("reinterpreted", &reinterpreted)
      .def_readonly("address", &Array::address)
      .def_readonly("read_only", &Array::read_only)
      .def_property_readonly("on_gpu", &Array::on_gpu)
      .def_property_readonly("span", &Array::span)
      .def_property_readonly("framework", [](const Array& x) { return x.producer->framework; })
      .def_property_readonly("shape", [](const Array& x) { return to_tuple(x.shape, x.rank); })
      .def_property_readonly("strides", [](const Array& x) { return to_tuple(x.strides, x.rank); })
      .def_property_readonly("device",
                             [](const Array& x) {
                               return std::pair(static_cast<int>(x.device.device_type),
                                                x.device.device_id);
                             })
      .def_property_readonly(
          "dtype", [](const Array& x) { return DType(x.dtype.code, x.dtype.bits, x.dtype.lanes); })
      .def("current_stream",
           [](const Array& x) { return from_stream(x.producer->stream_on(x.device.device_id)); })
      .def("to_capsule", &Array::to_capsule);

  module.def("read", [](py::handle object, const std::string& name) {
    const InCall in_call;
    Operand operand;
    Reader().read(object, name.c_str(), Reader::kept, operand);
    return operand.to_python();
  });
}

void bind_devices(py::module_& module) {
  struct Current {
    int ordinal;
    std::optional<DeviceScope> scope;
  };
  py::class_<Current>(module, "DeviceScope")
      .def(py::init([](int ordinal) { return new Current{ordinal, std::nullopt}; }))
      .def("__enter__", [](Current& self) { self.scope.emplace(Device::get(self.ordinal)); })
      .def("__exit__", [](Current& self, const py::args&) { self.scope.reset(); });

  py::class_<Memory>(module, "Memory")
      .def(py::init([](int ordinal, std::size_t bytes) {
        const Device& device = Device::get(ordinal);
        const DeviceScope scope(device);
        return new Memory(device, bytes);
      }))
      .def_property_readonly("address", &Memory::address);

  py::class_<Event>(module, "Event")
      .def(py::init([](py::handle stream) { return Event(to_stream(stream)); }))
      .def("make_wait",
           [](const Event& self, py::handle stream) { self.make_wait(to_stream(stream)); });

  module.def("is_capturing", [](py::handle stream) { return is_capturing(to_stream(stream)); });
}

void bind_matmul(py::module_& module) {
  py::class_<Algorithm>(module, "Algorithm")
      .def_readonly("workspace_bytes", &Algorithm::workspace_bytes)
      .def_readonly("waves", &Algorithm::waves)
      .def("config", &Algorithm::config)
      .def("capability", &Algorithm::capability);

  using MatrixFields =
      std::tuple<int, std::uint64_t, std::uint64_t, std::int64_t, std::int64_t, std::uint32_t>;
  py::class_<LtMatmul, std::shared_ptr<LtMatmul>>(module, "LtMatmul")
      .def(py::init([](int compute_type, int scale_type,
                       std::vector<std::pair<int, std::int32_t>> attributes,
                       std::vector<int> pointers, const std::array<MatrixFields, 4>& fields,
                       std::int32_t batches) {
        std::array<Matrix, 4> matrices{};
        for (std::size_t i = 0; i < matrices.size(); ++i) {
          const auto [type, rows, columns, leading, batch_stride, alignment] = fields[i];
          matrices[i] = {
              static_cast<cudaDataType_t>(type), rows, columns, leading, batch_stride, alignment};
        }
        Attributes described{static_cast<cublasComputeType_t>(compute_type),
                             static_cast<cudaDataType_t>(scale_type), std::move(attributes),
                             std::move(pointers)};
        return std::make_shared<LtMatmul>(std::move(described), matrices, batches);
      }))
      .def("suggest",
           [](const LtMatmul& self, int device, int count) {
             return with_entry(device, [&](Entry& entry) { return self.suggest(entry, count); });
           })
      .def("algorithm_ids",
           [](const LtMatmul& self, int device) {
             return with_entry(device, [&](Entry& entry) { return self.algorithm_ids(entry); });
           })
      .def("blank",
           [](const LtMatmul& self, int device, int id) {
             return with_entry(device, [&](Entry& entry) { return self.blank(entry, id); });
           })
      .def("configure",
           [](const LtMatmul& self, int device, const std::vector<AlgorithmConfig>& configs) {
             return with_entry(device, [&](Entry& entry) {
               std::vector<std::optional<Algorithm>> algorithms;
               algorithms.reserve(configs.size());
               for (const auto& config : configs)
                 algorithms.push_back(self.configure(entry, config));
               return algorithms;
             });
           })
      .def("fit",
           [](const LtMatmul& self, int device, const Algorithm& algorithm) {
             return with_entry(device, [&](Entry& entry) { return self.fit(entry, algorithm); });
           })
      .def("handles", [](const LtMatmul& self) {
        const auto address = [](const void* handle) {
          return reinterpret_cast<std::uintptr_t>(handle);
        };
        return std::tuple(address(self.descriptor()), address(self.layout(0)),
                          address(self.layout(1)), address(self.layout(2)),
                          address(self.layout(3)));
      });
}

void bind_programs(py::module_& module) {
  py::class_<LtLaunch>(module, "LtLaunch")
      .def(py::init<std::shared_ptr<LtMatmul>, Algorithm, std::vector<std::optional<Reference>>,
                    Factors, std::optional<Factors>>());

  using K = KernelLaunch;
  py::class_<K>(module, "KernelLaunch")
      .def(
          py::init<std::uintptr_t, decltype(K::grid), decltype(K::block), unsigned, unsigned, bool,
                   Sizes, decltype(K::pointers), decltype(K::numbers), decltype(K::tensor_maps)>());

  py::class_<Program, std::shared_ptr<Program>>(module, "Program")
      .def(py::init<std::vector<Program::Launch>, std::size_t>())
      .def_property_readonly("memory_bytes", &Program::memory_bytes)
      .def("run", [](const Program& self, int ordinal, const Addresses& addresses,
                     py::handle stream_handle) {
        CUstream stream = to_stream(stream_handle);
        Numbers ones;
        ones.fill(1);
        with_entry(ordinal,
                   [&](Entry&) { self.run(Device::get(ordinal), addresses, ones, stream); });
      });
}

void bind_xla(py::module_& module) {
  module.attr("XLA_ALIGNMENT") = xla_alignment;
  module.attr("XLA_SCRATCH_SLACK") = xla_scratch_slack;
  module.attr("xla_handler") = py::none();
  if (void* handler = xla_handler()) module.attr("xla_handler") = py::capsule(handler);
  module.def("add_xla_call",
             [](std::int64_t key, const std::map<int, std::shared_ptr<Program>>& programs,
                std::vector<std::size_t> slots, const Numbers& numbers) {
               add_xla_call(key, {{programs.begin(), programs.end()}, std::move(slots), numbers});
             });
}

py::dict stats() {
  const Usage used = usage();
  const auto& cache = immortal<PlanCache>();
  const auto& held = immortal<Held>();
  return py::dict(
      py::arg("entries") = used.entries, py::arg("workspace_bytes") = used.workspace_bytes,
      py::arg("pool_bytes") = used.pool_bytes, py::arg("graph_bytes") = held.graph_bytes(),
      py::arg("held_arrays") = held.arrays(), py::arg("plans") = cache.size(),
      py::arg("plan_hits") = cache.hits, py::arg("plan_misses") = cache.misses);
}

std::size_t release() {
  const InCall in_call;
  immortal<Held>().drop_finished();
  const Unlocked unlocked;
  return release_idle_memory();
}

void connect(const py::kwargs& given) {
  hooks() = {given["classify"],         given["stream_handle"], given["start"],
             given["make_plan"],        given["call_on_host"],  given["call_compiled"],
             given["allocate_scratch"], given["status_error"],  given["explained"],
             given["argument_error"],   given["recorder_type"]};
}

}  // namespace
}  // namespace lt

PYBIND11_MODULE(_native, module) {
  using namespace lt;
  // NOLINTNEXTLINE(performance-unnecessary-value-param): pybind11 fixes the signature
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      if (thrown) std::rethrow_exception(thrown);
    } catch (const Failure& failure) {
      set_error(to_python(failure));
    }
  });
  install_shutdown_guard();
  add_call_functions(module);
  bind_arrays(module);
  bind_devices(module);
  bind_matmul(module);
  bind_programs(module);
  bind_xla(module);

  module.attr("constants") = constants();
  module.attr("WORKSPACE_BYTES") = workspace_size;
  module.attr("MAX_RANK") = max_rank;
  module.attr("SCRATCH_SLOT") = scratch_slot;
  module.def("connect", &connect);
  module.def("load_driver", &load_driver);
  module.def("load_cublas", &load_cublas);
  module.def("start_driver", &start_driver);
  module.def("cublas_version", [] { return api.cublasLtGetVersion(); });
  module.def("forget_plans", [] { immortal<PlanCache>().clear(); });
  module.def("outdate_plans", [] { immortal<PlanCache>().outdate(); });
  module.def("plan_epoch", [] { return immortal<PlanCache>().epoch(); });
  module.def("holds_up_shutdown", &holds_up_shutdown);
  module.def("trim", [](int ordinal) { Device::get(ordinal).trim(); });
  module.def("stats", &stats);
  module.def("release", &release);
}
