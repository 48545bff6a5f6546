cmake_minimum_required(VERSION 3.25)
project(run_engine LANGUAGES CXX)

find_package(CUDAToolkit REQUIRED)
find_path(TensorRT_INCLUDE_DIR NvInferRuntime.h REQUIRED HINTS ${TensorRT_ROOT} ENV TensorRT_ROOT PATH_SUFFIXES include)
find_library(TensorRT_LIBRARY NAMES nvinfer tensorrt_rtx REQUIRED
  HINTS ${TensorRT_ROOT} ENV TensorRT_ROOT PATH_SUFFIXES lib)

add_executable(run_engine run_engine.cpp)
target_compile_features(run_engine PRIVATE cxx_std_17)
target_include_directories(run_engine SYSTEM PRIVATE ${TensorRT_INCLUDE_DIR})
target_link_libraries(run_engine PRIVATE ${TensorRT_LIBRARY} CUDA::cudart_static)
