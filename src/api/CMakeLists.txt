# Part of the public API is defined in base, so all of its objects go in.
add_library(tempra SHARED check.cpp devices.cpp engine.cpp memory.cpp plans.cpp ports.cpp
  settings.cpp tempra.cpp tracking.cpp $<TARGET_OBJECTS:tempra_base>)
target_include_directories(tempra PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_compile_definitions(tempra PRIVATE TEMPRA_VERSION="${PROJECT_VERSION}")
target_link_libraries(tempra PRIVATE tempra_precision tempra_conformance tempra_onnx
  nlohmann_json::nlohmann_json)
# nodelete: plugins keep pointers into the library for the life of the process.
target_link_options(tempra PRIVATE LINKER:--no-undefined LINKER:-z,nodelete
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(tempra PROPERTIES INSTALL_RPATH $ORIGIN)

install(TARGETS tempra LIBRARY DESTINATION ${TEMPRA_LIB_DIR})
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/tempra DESTINATION ${TEMPRA_INCLUDE_DIR})
