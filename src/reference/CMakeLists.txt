file(GLOB sources CONFIGURE_DEPENDS *.cpp)
tempra_module(reference SOURCES ${sources} USES ir calls)
# At -O2, GCC vectorizes only loops whose length it knows.
target_compile_options(tempra_reference PRIVATE $<$<CONFIG:Release>:-O3>)
