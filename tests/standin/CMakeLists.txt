# The two stand-in libraries, and the real extension built with -DSANITIZER=address or thread.
cmake_minimum_required(VERSION 3.18)
project(standin LANGUAGES CXX)

add_subdirectory(../.. extension)
if(SANITIZER)
  target_compile_options(_native PRIVATE -fsanitize=${SANITIZER} -D_GLIBCXX_ASSERTIONS)
  target_link_options(_native PRIVATE -fsanitize=${SANITIZER})
endif()

add_library(cuda SHARED driver.cpp)
set_target_properties(cuda PROPERTIES SOVERSION 1)
target_compile_features(cuda PUBLIC cxx_std_17)
target_compile_options(cuda PUBLIC -O1 -Wall -Wextra)
target_include_directories(cuda SYSTEM PUBLIC
  ${cublas_include} ${runtime_include} ${nvcc_include} ${cccl_include})
target_link_libraries(cuda PRIVATE ${CMAKE_DL_LIBS})

add_library(cublasLt SHARED cublaslt.cpp)
set_target_properties(cublasLt PROPERTIES SOVERSION 12)
target_link_libraries(cublasLt PRIVATE cuda)
