// Reading a Python argument: a per-type cache in front of cublaslt_py._producers.
#pragma once

#include <complex>
#include <cstdint>

#include "python/array.h"

namespace lt {

// The fields of a Python Framework that the warm path needs. Never destroyed.
struct Producer {
  py::object framework;
  std::int64_t id;
  const DLPackExchangeAPI* exchange;
  py::object export_array;
  py::object current_stream;
  py::object grad_enabled;
  py::object check;
  py::object resolve;
  bool takes_stream;
  bool compiles;

  static const Producer& of(py::handle framework);
  [[nodiscard]] CUstream stream_on(int device) const;
};

struct Operand {
  enum Kind : std::uint8_t { absent, real, complex, array };

  Kind kind = absent;
  bool ordered = false;  // the producer itself made the launch stream wait for it
  std::complex<double> number;
  Array view;

  [[nodiscard]] py::object to_python() const;
};

// Reads the arguments of one call.
class Reader {
 public:
  enum Use : std::uint8_t {
    input,
    output,
    allocated,  // just made, so neither lazy nor in need of a gradient
    kept,       // outlives the call, so it must own the memory and not only the Python object
  };

  // What producers that order their own work are told to order it before.
  void set_stream(CUstream stream) { stream_ = stream; }
  void read(py::handle object, const char* name, Use use, Operand& operand);

 private:
  void read_array(py::handle object, const Producer& producer, Use use, Operand& operand);
  void refuse_gradient(py::handle object, const Producer& producer);
  [[nodiscard]] py::object dlpack_stream() const;

  CUstream stream_ = nullptr;
  const Producer* without_gradients_ = nullptr;  // known to have grad mode off
};

// Whether it is an array of a framework that can compile calls into its own programs.
bool can_be_compiled(py::handle object, const char* name);

CUstream to_stream(py::handle handle);
py::object from_stream(CUstream stream);

}  // namespace lt
