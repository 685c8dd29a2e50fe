find_package(OpenCL QUIET)
if(NOT OpenCL_FOUND)
  message(STATUS "Tempra: no OpenCL headers and loader, so no OpenCL back end")
  return()
endif()
tempra_plugin(opencl SOURCES plugin.cpp LIBRARIES OpenCL::OpenCL)
target_compile_definitions(tempra-opencl PRIVATE
  CL_TARGET_OPENCL_VERSION=120 TEMPRA_VERSION="${PROJECT_VERSION}")
