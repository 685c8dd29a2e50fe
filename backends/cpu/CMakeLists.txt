find_path(HIGHWAY_INCLUDE_DIR hwy/highway.h REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
tempra_plugin(cpu SOURCES ${sources} LIBRARIES ${CMAKE_DL_LIBS})
target_include_directories(tempra-cpu PRIVATE .)
target_link_options(tempra-cpu PRIVATE LINKER:-z,nodelete)  # Its threads outlive any dlclose.

set(TEMPRA_ONEDNN_ROOT "" CACHE PATH "A threadpool build of oneDNN 3, for further CPU tactics")
if(TEMPRA_ONEDNN_ROOT)
  if(NOT EXISTS ${TEMPRA_ONEDNN_ROOT}/include/oneapi/dnnl/dnnl_threadpool.h)
    message(FATAL_ERROR "TEMPRA_ONEDNN_ROOT is ${TEMPRA_ONEDNN_ROOT}, which holds no oneDNN")
  endif()
  target_sources(tempra-cpu PRIVATE onednn/library.cpp onednn/products.cpp)
  target_include_directories(tempra-cpu SYSTEM PRIVATE ${TEMPRA_ONEDNN_ROOT}/include)
  set_source_files_properties(onednn/library.cpp PROPERTIES COMPILE_DEFINITIONS
    TEMPRA_ONEDNN_LIBRARY="${TEMPRA_ONEDNN_ROOT}/lib/libdnnl.so.3")
else()
  target_sources(tempra-cpu PRIVATE onednn/absent.cpp)
endif()

# The vector kernels, once for each instruction set. Only Highway's headers are used, so the
# plugin needs no library of it at run time.
function(tempra_cpu_kernels name)
  add_library(tempra_cpu_${name} OBJECT simd/kernels.cpp)
  target_include_directories(tempra_cpu_${name} PRIVATE .)
  target_include_directories(tempra_cpu_${name} SYSTEM PRIVATE ${HIGHWAY_INCLUDE_DIR})
  target_compile_definitions(tempra_cpu_${name} PRIVATE
    TEMPRA_ISA=${name} HWY_COMPILE_ONLY_STATIC HWY_DISABLE_PCLMUL_AES ${ARGN})
  target_link_libraries(tempra_cpu_${name} PRIVATE tempra_ir)
  target_link_libraries(tempra-cpu PRIVATE tempra_cpu_${name})
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  tempra_cpu_kernels(avx512 HWY_BASELINE_TARGETS=HWY_AVX3)
  tempra_cpu_kernels(avx2 HWY_BASELINE_TARGETS=HWY_AVX2)
  tempra_cpu_kernels(baseline HWY_BASELINE_TARGETS=HWY_SSSE3)
else()
  tempra_cpu_kernels(baseline)
endif()
