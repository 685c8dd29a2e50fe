file(GLOB sources CONFIGURE_DEPENDS *.cpp)
tempra_module(onnx SOURCES ${sources} USES ir calls reference)
target_include_directories(tempra_onnx SYSTEM PRIVATE ${PROTOZERO_INCLUDE_DIR})
