find_path(PROTOZERO_INCLUDE_DIR protozero/pbf_reader.hpp REQUIRED)
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
tempra_module(ir SOURCES ${sources} USES base)
target_include_directories(tempra_ir SYSTEM PRIVATE ${PROTOZERO_INCLUDE_DIR})
