add_adapter(deformkit_ort SOURCES custom_op.cpp epilogue.cu epilogue_node.cpp node.cpp shape_inference.cpp EXPORTS RegisterCustomOps)
# onnxruntime closes the library with the session options, which a session may outlive.
target_link_options(deformkit_ort PRIVATE LINKER:-z,nodelete)
