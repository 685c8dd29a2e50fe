file(GLOB sources CONFIGURE_DEPENDS *.cpp)
tempra_module(device SOURCES ${sources} USES ir LIBRARIES ${CMAKE_DL_LIBS})
