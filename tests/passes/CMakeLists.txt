add_executable(show_ir show_ir.cpp)
target_link_libraries(show_ir PRIVATE tempra_onnx tempra_passes)
