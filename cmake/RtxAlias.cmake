# An empty library that makes libtensorrt_rtx.so.1 loadable as libtensorrt_rtx.so. It needs no TensorRT to build.
#
# TensorRT-RTX's ONNX parser opens libtensorrt_rtx.so at the first plugin node and aborts the process if that fails, but
# the wheel ships only libtensorrt_rtx.so.1. The loader matches a name against the SONAME of each loaded library before
# it searches any folder, and looks for symbols in a library's dependencies. So loading a library that has only that
# SONAME and that dependency does the job of the missing link, and nothing is written to site-packages.

set(empty_source ${CMAKE_CURRENT_BINARY_DIR}/empty.cpp)
file(CONFIGURE OUTPUT ${empty_source} CONTENT "\n")

# With no "lib" in front of its file name, ldconfig makes no link to it.
function(add_empty_library target soname)
  add_library(${target} SHARED ${empty_source})
  set_target_properties(${target} PROPERTIES PREFIX "" NO_SONAME ON SKIP_BUILD_RPATH ON)
  target_link_options(${target} PRIVATE -nostdlib LINKER:-soname,${soname} LINKER:--no-as-needed)
endfunction()

add_empty_library(rtx_placeholder libtensorrt_rtx.so.1)  # only for the linker to read its SONAME
add_empty_library(deformkit_rtx_alias libtensorrt_rtx.so)
target_link_options(deformkit_rtx_alias PRIVATE $<TARGET_FILE:rtx_placeholder>)
add_dependencies(deformkit_rtx_alias rtx_placeholder)
install(TARGETS deformkit_rtx_alias LIBRARY DESTINATION lib)
