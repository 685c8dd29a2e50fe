file(GLOB sources CONFIGURE_DEPENDS *.cpp)
tempra_test(settings SOURCES ${sources} LIBRARIES tempra_test_harness)
target_compile_definitions(test_settings PRIVATE MANUAL="${PROJECT_SOURCE_DIR}/docs/settings.md")
