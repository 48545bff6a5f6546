find_package(OpenMP REQUIRED COMPONENTS CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

include_directories(${CMAKE_CURRENT_SOURCE_DIR})
include_directories(SYSTEM ${CUTLASS_INCLUDE_DIR} ${EIGEN_INCLUDE_DIR} ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
# -fno-trapping-math changes no result. Without it, GCC vectorises no loop that rounds or compares floats.
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-fno-trapping-math>"
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xfatbin=-compress-all;-Xcompiler=-Wall,-Wextra>")
if(DEFORMKIT_SANITIZE)
  set(sanitizers -fsanitize=address -fsanitize=undefined -fsanitize=float-cast-overflow -fno-sanitize-recover=all)
  foreach(flag ${sanitizers} -O1 -g1 -D_GLIBCXX_ASSERTIONS)
    add_compile_options($<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=>${flag})
  endforeach()
  add_compile_options($<$<COMPILE_LANGUAGE:CUDA>:-fdevice-syntax-only>)
  add_link_options(${sanitizers})
endif()

# Each folder of ops/ defines declare_<folder>(), and that puts it in the table.
file(GLOB operator_files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} ops/*/operator.cpp)
list(TRANSFORM operator_files REPLACE "ops/(.*)/operator.cpp" "declare_\\1()" OUTPUT_VARIABLE calls)
list(JOIN calls ", " CALLS)
configure_file(core/table.cpp.in table.cpp @ONLY)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS core/*.cpp core/*.cu ops/*.cpp ops/*.cu)
list(FILTER sources EXCLUDE REGEX "/matmul.cpp$")
add_library(deformkit SHARED ${sources} ${CMAKE_CURRENT_BINARY_DIR}/table.cpp)
target_link_libraries(deformkit PRIVATE OpenMP::OpenMP_CXX)
target_link_options(deformkit PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)

# Eigen picks its instructions when it is compiled, so there is a copy for each set, in a namespace of its own.
function(add_matmul variant)
  add_library(matmul_${variant} OBJECT core/conv/matmul.cpp)
  target_compile_definitions(matmul_${variant} PRIVATE DK_MATMUL=matmul_${variant} Eigen=Eigen_${variant})
  # GCC 12 warns about its own AVX-512 intrinsics.
  target_compile_options(matmul_${variant} PRIVATE ${ARGN} -Wno-uninitialized $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  set(matmul_targets ${matmul_targets} matmul_${variant} PARENT_SCOPE)
endfunction()
add_matmul(baseline)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  add_matmul(avx2 -mavx2 -mfma)
  add_matmul(avx512 -mavx512f -mavx512dq -mfma)
endif()
target_link_libraries(deformkit PRIVATE ${matmul_targets})

install(TARGETS deformkit LIBRARY DESTINATION lib)
if(NOT SKBUILD)
  install(FILES core/deformkit.h core/deformkit_trt.h DESTINATION include)
endif()

include(${PROJECT_SOURCE_DIR}/cmake/Adapters.cmake)
if(TensorRT_INCLUDE_DIR)
  add_subdirectory(tensorrt)
endif()
add_subdirectory(onnxruntime)
