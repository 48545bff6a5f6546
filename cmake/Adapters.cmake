# Finds the headers of TensorRT and onnxruntime, and defines how an adapter library is made. Neither SDK is linked.

# Sets <sdk>_INCLUDE_DIR from <sdk>_ROOT, a CMake or environment variable, or else from the usual places.
# `marker` is text that the header has held since the release `oldest`.
function(find_sdk sdk header oldest marker)
  set(suffixes include include/${CMAKE_LIBRARY_ARCHITECTURE} ${ARGN})
  set(root "${${sdk}_ROOT}")
  if(NOT root)
    set(root "$ENV{${sdk}_ROOT}")
  endif()
  if(root)
    find_path(found ${header} PATHS "${root}" PATH_SUFFIXES ${suffixes} NO_DEFAULT_PATH NO_CACHE)
    if(NOT found)
      message(FATAL_ERROR "${sdk}_ROOT is ${root}, but there is no ${header} in it or in its include folder")
    endif()
  else()
    find_path(found ${header} HINTS ENV CONDA_PREFIX PATHS /usr /usr/local /opt PATH_SUFFIXES ${suffixes} NO_CACHE)
  endif()
  # Headers that are too old count as missing: a distribution's package must not break the build.
  if(found)
    file(STRINGS "${found}/${header}" recent REGEX "${marker}")
    if(NOT recent)
      message(WARNING "The headers in ${found} are older than ${oldest}")
      set(found "")
    endif()
  endif()
  set(${sdk}_INCLUDE_DIR "${found}" PARENT_SCOPE)
endfunction()

find_sdk(TensorRT NvInferRuntime.h "TensorRT 10" "class IPluginV3OneBuild" tensorrt/include TensorRT/include)
find_sdk(ONNXRUNTIME onnxruntime_c_api.h "onnxruntime 1.17" KernelContext_ParallelFor
  include/onnxruntime include/onnxruntime/core/session onnxruntime/include)

function(export_only target)
  set(script ${CMAKE_CURRENT_BINARY_DIR}/${target}.map)
  if(ARGN)
    set(exports "global: ${ARGN};")
  endif()
  file(CONFIGURE OUTPUT ${script} CONTENT "{ @exports@ local: *; };\n" @ONLY)
  target_link_options(${target} PRIVATE LINKER:--version-script=${script} LINKER:--no-undefined)
  set_property(TARGET ${target} PROPERTY LINK_DEPENDS ${script})
endfunction()

# A library that deploys alone. It holds the objects that were compiled for libdeformkit.so, except that its thread
# pool is compiled without OpenMP, which no adapter uses.
function(add_adapter target)
  cmake_parse_arguments(PARSE_ARGV 1 adapter "" "" "SOURCES;EXPORTS")
  set(pool ${PROJECT_SOURCE_DIR}/plugins/core/cpu.cpp)
  set_source_files_properties(${pool} PROPERTIES COMPILE_OPTIONS -Wno-unknown-pragmas)
  add_library(${target} SHARED ${adapter_SOURCES} ${pool}
    "$<FILTER:$<TARGET_OBJECTS:deformkit>,EXCLUDE,/core/cpu\\.cpp\\.o$>")
  add_dependencies(${target} deformkit)
  target_link_libraries(${target} PRIVATE ${matmul_targets})
  set_property(TARGET ${target} PROPERTY LINKER_LANGUAGE CUDA)  # which brings the static CUDA runtime
  export_only(${target} ${adapter_EXPORTS})
  install(TARGETS ${target} LIBRARY DESTINATION lib)
endfunction()

function(summarize library include_dir remedy)
  if(include_dir)
    message(STATUS "  ${library}: yes, with the headers in ${include_dir}")
  else()
    message(STATUS "  ${library}: no. To build it, set ${remedy}")
  endif()
endfunction()

message(STATUS "deformkit's libraries:")
message(STATUS "  libdeformkit.so: yes, for the GPUs ${CMAKE_CUDA_ARCHITECTURES}")
summarize(libdeformkit_trt.so "${TensorRT_INCLUDE_DIR}"
  "TensorRT_ROOT to a folder that has TensorRT's include/NvInfer.h")
summarize(libdeformkit_ort.so "${ONNXRUNTIME_INCLUDE_DIR}"
  "ONNXRUNTIME_ROOT to an onnxruntime release for C++ (conda-forge's onnxruntime-cpp is one)")
