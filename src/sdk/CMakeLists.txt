file(GLOB sources CONFIGURE_DEPENDS *.cpp)
tempra_module(sdk SOURCES ${sources} USES ir)
tempra_embed(tempra_sdk kernels/prelude.cuh kernels/prelude.cl kernels/scalar.cuh
  kernels/sort.cuh kernels/suppress.cuh kernels/resample.cuh)
