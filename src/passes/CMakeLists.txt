file(GLOB sources CONFIGURE_DEPENDS *.cpp)
tempra_module(passes SOURCES ${sources} USES ir reference)
