include_directories(SYSTEM ${TensorRT_INCLUDE_DIR})

# None of the three links to TensorRT, so they load in whichever one the process has.
add_adapter(deformkit_trt SOURCES errors.cpp plugin.cpp
  EXPORTS getCreators setLoggerFinder setDeformkitErrorHandler)

add_library(deformkit_trt_register SHARED register.cpp)
target_link_libraries(deformkit_trt_register PRIVATE ${CMAKE_DL_LIBS})
export_only(deformkit_trt_register)

add_library(deformkit_trt_host SHARED host.cpp)
target_link_libraries(deformkit_trt_host PRIVATE deformkit_trt)
set_target_properties(deformkit_trt_host PROPERTIES INSTALL_RPATH "$ORIGIN")
export_only(deformkit_trt_host "dk_host_*")

install(TARGETS deformkit_trt_register deformkit_trt_host LIBRARY DESTINATION lib)
