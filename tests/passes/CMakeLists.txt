tempra_test(passes SOURCES simplify_test.cpp attention_test.cpp precision_test.cpp
            LIBRARIES tempra_passes)

add_executable(show_ir EXCLUDE_FROM_ALL show_ir.cpp)
target_link_libraries(show_ir PRIVATE tempra_onnx tempra_passes)
