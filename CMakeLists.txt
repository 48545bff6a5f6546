cmake_minimum_required(VERSION 3.26)  # earlier ones silently compile CUDA as C++17
project(deformkit LANGUAGES CXX)

option(DEFORMKIT_SANITIZE "Build the host code alone, with ASan and UBSan. The result can't use a GPU." OFF)

if(DEFORMKIT_SANITIZE)
  set(CMAKE_BUILD_TYPE None)
  set(CMAKE_CUDA_ARCHITECTURES 80-virtual)
elseif(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "The build type" FORCE)
endif()
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  # 8.x, Hopper with its own instructions, and both kinds of Blackwell. The driver compiles the PTX for any other.
  set(CMAKE_CUDA_ARCHITECTURES "80;90a-real;100-real;120-real" CACHE STRING "The GPUs to compile for")
endif()

include(cmake/Dependencies.cmake)
enable_language(CUDA)
add_subdirectory(plugins)
include(cmake/RtxAlias.cmake)
