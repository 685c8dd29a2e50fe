file(GLOB sources CONFIGURE_DEPENDS *.cpp)
tempra_test(backends SOURCES ${sources} LIBRARIES tempra_reference ${CMAKE_DL_LIBS})
