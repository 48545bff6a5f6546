# Finds the CUDA compiler, CUTLASS and Eigen. Each may come from the machine or from a Python package.

find_package(Python COMPONENTS Interpreter)
set(python_paths "")
if(Python_FOUND)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import sys; print(*filter(None, sys.path), sep=';', end='')"
    OUTPUT_VARIABLE python_paths COMMAND_ERROR_IS_FATAL ANY)
endif()

if(NOT DEFINED CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  # A build environment holds the packaged compiler only when the machine has no usable one.
  find_program(packaged_nvcc nvcc PATHS ${python_paths} PATH_SUFFIXES nvidia/cu13/bin NO_DEFAULT_PATH NO_CACHE)
  if(packaged_nvcc)
    set(CMAKE_CUDA_COMPILER "${packaged_nvcc}" CACHE FILEPATH "The CUDA compiler")
    # The package keeps its libraries in lib, and nvcc looks for them in lib64.
    cmake_path(SET packaged_libraries NORMALIZE "${packaged_nvcc}/../../lib")
    set(CMAKE_CUDA_FLAGS_INIT "-L\"${packaged_libraries}\"")
  endif()
endif()

find_path(CUTLASS_INCLUDE_DIR cute/tensor.hpp REQUIRED
  HINTS ${CUTLASS_ROOT} ${python_paths} PATH_SUFFIXES include cutlass_library/source/include)
find_path(EIGEN_INCLUDE_DIR Eigen/Core REQUIRED
  HINTS ${python_paths} PATH_SUFFIXES eigen3 cmeel.prefix/include/eigen3)
