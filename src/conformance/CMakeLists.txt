file(GLOB sources CONFIGURE_DEPENDS *.cpp)
tempra_module(conformance SOURCES ${sources} USES builder reference)
tempra_embed(tempra_conformance cases.ir)
