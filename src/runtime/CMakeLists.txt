file(GLOB sources CONFIGURE_DEPENDS *.cpp)
tempra_module(runtime SOURCES ${sources} USES plan device calls LIBRARIES nlohmann_json::nlohmann_json)
