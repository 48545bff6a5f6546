# Finds TensorRT's headers, and defines how an adapter library is made. No SDK is linked.

# Sets TensorRT_INCLUDE_DIR from TensorRT_ROOT, a CMake or environment variable, or else from the usual places.
function(find_tensorrt)
  set(header NvInferRuntime.h)
  set(suffixes include include/${CMAKE_LIBRARY_ARCHITECTURE} tensorrt/include TensorRT/include)
  set(root "${TensorRT_ROOT}")
  if(NOT root)
    set(root "$ENV{TensorRT_ROOT}")
  endif()
  if(root)
    find_path(found ${header} PATHS "${root}" PATH_SUFFIXES ${suffixes} NO_DEFAULT_PATH NO_CACHE)
    if(NOT found)
      message(FATAL_ERROR "TensorRT_ROOT is ${root}, but there is no ${header} in it or in its include folder")
    endif()
  else()
    find_path(found ${header} HINTS ENV CONDA_PREFIX PATHS /usr /usr/local /opt PATH_SUFFIXES ${suffixes} NO_CACHE)
  endif()
  # Headers that are too old count as missing: a distribution's package must not break the build.
  if(found)
    file(STRINGS "${found}/${header}" recent REGEX "class IPluginV3OneBuild")
    if(NOT recent)
      message(WARNING "The headers in ${found} are older than TensorRT 10")
      set(found "")
    endif()
  endif()
  set(TensorRT_INCLUDE_DIR "${found}" PARENT_SCOPE)
endfunction()

find_tensorrt()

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

message(STATUS "deformkit's libraries:")
message(STATUS "  libdeformkit.so and libdeformkit_ort.so: yes, for the GPUs ${CMAKE_CUDA_ARCHITECTURES}")
if(TensorRT_INCLUDE_DIR)
  message(STATUS "  libdeformkit_trt.so: yes, with the headers in ${TensorRT_INCLUDE_DIR}")
else()
  message(STATUS "  libdeformkit_trt.so: no. To build it, set TensorRT_ROOT to a folder that has include/NvInfer.h")
endif()
