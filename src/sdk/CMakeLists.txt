file(GLOB sources CONFIGURE_DEPENDS *.cpp)
tempra_module(sdk SOURCES ${sources} USES ir)
tempra_embed(tempra_sdk kernels/prelude.cuh kernels/prelude.cl kernels/scalar.cuh
  kernels/sort.cuh kernels/suppress.cuh kernels/resample.cuh)
add_library(Tempra::sdk ALIAS tempra_sdk)

# For back ends that build apart from this tree. A wheel does without it.
if(NOT SKBUILD)
  include(CMakePackageConfigHelpers)
  set(version_file ${CMAKE_CURRENT_BINARY_DIR}/TempraSDKConfigVersion.cmake)
  write_basic_package_version_file(${version_file} COMPATIBILITY SameMinorVersion)
  install(TARGETS tempra_sdk tempra_ir tempra_base ARCHIVE DESTINATION ${TEMPRA_LIB_DIR}/tempra-sdk)
  install(DIRECTORY ../base ../ir ../sdk DESTINATION ${TEMPRA_INCLUDE_DIR}/tempra-sdk
    FILES_MATCHING PATTERN *.h PATTERN kernels EXCLUDE)
  install(FILES ${version_file} ../../cmake/TempraSDKConfig.cmake ../../cmake/TempraPlugin.cmake
    ../../cmake/plugin.map DESTINATION ${TEMPRA_LIB_DIR}/cmake/TempraSDK)
endif()
