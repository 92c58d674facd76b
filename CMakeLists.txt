cmake_minimum_required(VERSION 3.18)
project(cublaslt_py LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
option(CUBLASLT_PY_WERROR "Treat compiler warnings as errors" OFF)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import sys; print(*filter(None, sys.path), sep=';', end='')"
  OUTPUT_VARIABLE python_path)
find_package(pybind11 CONFIG REQUIRED HINTS ${python_path})

# Every header comes from a build requirement in pyproject.toml, never from a CUDA toolkit.
# They are looked up on each run, as pip's isolated environments do not last.
function(find_packaged_header variable header)
  unset(${variable} CACHE)
  find_path(${variable} ${header} PATHS ${python_path} PATH_SUFFIXES ${ARGN} NO_DEFAULT_PATH REQUIRED)
endfunction()
find_packaged_header(cublas_include cublasLt.h nvidia/cublas/include)
find_packaged_header(runtime_include cuda.h nvidia/cuda_runtime/include)
find_packaged_header(nvcc_include crt/host_defines.h nvidia/cuda_nvcc/include)
find_packaged_header(cccl_include nv/target nvidia/cuda_cccl/include)
find_packaged_header(dlpack_include dlpack/dlpack.h tvm_ffi/include tvm_ffi/3rdparty/dlpack/include)

# Hundreds of enumerators, whose names are the only record of each tile's and cluster's size.
file(STRINGS "${cublas_include}/cublasLt.h" lines
     REGEX "^ +CUBLASLT_(MATMUL_TILE|MATMUL_STAGES|CLUSTER_SHAPE)_[0-9]+x[0-9A-Zx]+ +=")
list(TRANSFORM lines REPLACE "^ +([A-Za-z0-9_]+) .*" "LT_ADD(\\1)")
list(JOIN lines "\n" enumerators)
file(CONFIGURE OUTPUT generated/algorithm_enumerators.inc CONTENT "${enumerators}\n")

pybind11_add_module(_native)
# Each folder as one file, so that pybind11 is compiled once. Together, their private names clash.
option(CUBLASLT_PY_UNITY "Compile each folder of native/ as one file" ON)
set_target_properties(_native PROPERTIES UNITY_BUILD ${CUBLASLT_PY_UNITY} UNITY_BUILD_MODE GROUP)
foreach(folder core python)
  file(GLOB sources CONFIGURE_DEPENDS native/${folder}/*.cpp)
  target_sources(_native PRIVATE ${sources})
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${folder})
endforeach()
target_include_directories(_native PRIVATE native)
target_include_directories(_native SYSTEM PRIVATE ${cublas_include} ${runtime_include}
  ${nvcc_include} ${cccl_include} ${dlpack_include} "${CMAKE_CURRENT_BINARY_DIR}/generated")
# Without XLA's header, all works but calls inside jax.jit on a GPU.
unset(xla_include CACHE)
find_path(xla_include xla/ffi/api/c_api.h PATHS ${python_path} PATH_SUFFIXES jaxlib/include NO_DEFAULT_PATH)
if(xla_include)
  target_include_directories(_native SYSTEM PRIVATE ${xla_include})
  target_compile_definitions(_native PRIVATE LT_HAS_XLA)
endif()
target_compile_options(_native PRIVATE -Wall -Wextra -Wshadow $<$<BOOL:${CUBLASLT_PY_WERROR}>:-Werror>)
target_link_libraries(_native PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS _native DESTINATION cublaslt_py)
