find_program(FLATC flatc REQUIRED)
find_path(FLATBUFFERS_INCLUDE_DIR flatbuffers/flatbuffers.h REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)

set(generated ${CMAKE_CURRENT_BINARY_DIR}/engine_generated.h)
add_custom_command(OUTPUT ${generated} DEPENDS engine.fbs
  COMMAND ${FLATC} --cpp --scoped-enums -o ${CMAKE_CURRENT_BINARY_DIR}
          ${CMAKE_CURRENT_SOURCE_DIR}/engine.fbs)

tempra_module(plan
  SOURCES checksum.cpp file.cpp flow.cpp inspect.cpp plan.cpp ports.cpp validate.cpp ${generated}
  USES ir LIBRARIES nlohmann_json::nlohmann_json)
target_include_directories(tempra_plan SYSTEM PRIVATE
  ${CMAKE_CURRENT_BINARY_DIR} ${FLATBUFFERS_INCLUDE_DIR} ${XXHASH_INCLUDE_DIR})
# nlohmann::json takes far longer to optimize than it ever runs.
set_source_files_properties(inspect.cpp PROPERTIES COMPILE_OPTIONS -O0)
