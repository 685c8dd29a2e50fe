file(GLOB sources CONFIGURE_DEPENDS *.cpp)
tempra_test(device SOURCES ${sources} LIBRARIES tempra_test_harness)
