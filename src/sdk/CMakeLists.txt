file(GLOB sources CONFIGURE_DEPENDS *.cpp)
tempra_module(sdk SOURCES ${sources} USES ir)
