file(GLOB sources CONFIGURE_DEPENDS *.cpp)
tempra_test(plan SOURCES ${sources} LIBRARIES tempra_test_harness)
