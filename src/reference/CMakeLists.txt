file(GLOB sources CONFIGURE_DEPENDS *.cpp)
tempra_module(reference SOURCES ${sources} USES ir)
# At -O2, GCC vectorizes only loops whose length it knows.
target_compile_options(tempra_reference PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fvect-cost-model=dynamic>)
