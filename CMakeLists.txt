cmake_minimum_required(VERSION 3.25)
project(Tempra VERSION 0.1.0 LANGUAGES C CXX)

option(TEMPRA_BUILD_TESTS "Build the C++ tests" OFF)
option(TEMPRA_BUILD_PYTHON "Build the Python extension" OFF)
option(TEMPRA_WERROR "Treat warnings as errors" OFF)

list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/cmake)
include(TempraTargets)

find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)

if(TEMPRA_BUILD_TESTS)
  enable_testing()
  find_package(GTest REQUIRED)
endif()

foreach(part
    src/base src/ir src/reference src/onnx src/passes src/sdk src/device src/plan src/runtime
    src/builder src/api backends/cpu backends/cuda backends/opencl cli python tests)
  if(EXISTS ${PROJECT_SOURCE_DIR}/${part}/CMakeLists.txt)
    if(part STREQUAL "python" AND NOT TEMPRA_BUILD_PYTHON)
    elseif(part STREQUAL "tests" AND NOT TEMPRA_BUILD_TESTS)
    else()
      add_subdirectory(${part})
    endif()
  endif()
endforeach()
