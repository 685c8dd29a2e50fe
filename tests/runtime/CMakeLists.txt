file(GLOB sources CONFIGURE_DEPENDS *.cpp)
tempra_test(runtime SOURCES ${sources} LIBRARIES tempra_test_harness)
