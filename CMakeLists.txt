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

foreach(module base ir calls reference onnx passes sdk device plan runtime builder precision
               conformance api)
  add_subdirectory(src/${module})
endforeach()
foreach(backend cpu cuda opencl)
  add_subdirectory(backends/${backend})
endforeach()
add_subdirectory(server)
add_subdirectory(cli)

if(TEMPRA_BUILD_PYTHON)
  add_subdirectory(python)
endif()
if(TEMPRA_BUILD_TESTS)
  enable_testing()
  find_package(GTest REQUIRED)
  add_subdirectory(tests)
endif()
