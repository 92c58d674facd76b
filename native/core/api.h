// The one table through which native code calls the driver and cuBLASLt. No CUDA library is
// linked, so one binary serves cuBLAS 12 and 13, and loads where there is no driver.
#pragma once

#include <cublasLt.h>
#include <cuda.h>

#include <cstdint>
#include <exception>
#include <string>

namespace lt {

#define LT_DRIVER_FUNCTIONS(X)         \
  X(cuCtxGetCurrent)                   \
  X(cuCtxSetCurrent)                   \
  X(cuDevicePrimaryCtxRetain)          \
  X(cuEventCreate)                     \
  X(cuEventDestroy)                    \
  X(cuEventQuery)                      \
  X(cuEventRecord)                     \
  X(cuGetErrorName)                    \
  X(cuGraphRetainUserObject)           \
  X(cuInit)                            \
  X(cuLaunchKernelEx)                  \
  X(cuMemAllocFromPoolAsync)           \
  X(cuMemFreeAsync)                    \
  X(cuMemPoolCreate)                   \
  X(cuMemPoolDestroy)                  \
  X(cuMemPoolGetAttribute)             \
  X(cuMemPoolSetAttribute)             \
  X(cuMemPoolTrimTo)                   \
  X(cuStreamCreate)                    \
  X(cuStreamDestroy)                   \
  X(cuStreamGetCaptureInfo)            \
  X(cuStreamGetId)                     \
  X(cuStreamIsCapturing)               \
  X(cuStreamSynchronize)               \
  X(cuStreamWaitEvent)                 \
  X(cuTensorMapEncodeIm2col)           \
  X(cuTensorMapEncodeTiled)            \
  X(cuThreadExchangeStreamCaptureMode) \
  X(cuUserObjectCreate)                \
  X(cuUserObjectRelease)

// Opaque structs grew in cuBLAS 13.2, so descriptors come from *Create and never from *Init.
#define LT_CUBLAS_FUNCTIONS(X)            \
  X(cublasLtCreate)                       \
  X(cublasLtGetStatusName)                \
  X(cublasLtGetVersion)                   \
  X(cublasLtMatmul)                       \
  X(cublasLtMatmulAlgoCapGetAttribute)    \
  X(cublasLtMatmulAlgoCheck)              \
  X(cublasLtMatmulAlgoConfigGetAttribute) \
  X(cublasLtMatmulAlgoConfigSetAttribute) \
  X(cublasLtMatmulAlgoGetHeuristic)       \
  X(cublasLtMatmulAlgoGetIds)             \
  X(cublasLtMatmulAlgoInit)               \
  X(cublasLtMatmulDescCreate)             \
  X(cublasLtMatmulDescDestroy)            \
  X(cublasLtMatmulDescSetAttribute)       \
  X(cublasLtMatmulPreferenceCreate)       \
  X(cublasLtMatmulPreferenceDestroy)      \
  X(cublasLtMatmulPreferenceSetAttribute) \
  X(cublasLtMatrixLayoutCreate)           \
  X(cublasLtMatrixLayoutDestroy)          \
  X(cublasLtMatrixLayoutSetAttribute)

struct Api {
#define LT_DECLARE(name) decltype(&::name) name;  // NOLINT(bugprone-macro-parentheses)
  LT_DRIVER_FUNCTIONS(LT_DECLARE)
  LT_CUBLAS_FUNCTIONS(LT_DECLARE)
#undef LT_DECLARE
};

extern Api api;

// Each fills its half of the table, or throws std::runtime_error with the loader's reason.
void load_driver(const std::string& path);
void load_cublas(const std::string& path);

// Initialises the driver. From then on, a forked child cannot use the GPU.
void start_driver();
bool driver_started();
bool forked_after_start();

enum class Library : std::uint8_t { driver, cublas };

// A failing status. Python words the message.
struct Failure : std::exception {
  Failure(Library from, int code, const char* in) : library(from), status(code), function(in) {}
  [[nodiscard]] const char* what() const noexcept override;  // the status's name

  Library library;
  int status;
  const char* function;
};

inline void check(CUresult status, const char* function) {
  if (status != CUDA_SUCCESS) throw Failure(Library::driver, static_cast<int>(status), function);
}

inline void check(cublasStatus_t status, const char* function) {
  if (status != CUBLAS_STATUS_SUCCESS) {
    throw Failure(Library::cublas, static_cast<int>(status), function);
  }
}

#define LT_CALL(name, ...) ::lt::check(::lt::api.name(__VA_ARGS__), #name)

}  // namespace lt
