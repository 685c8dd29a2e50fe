find_package(PkgConfig REQUIRED)
pkg_check_modules(RE2 REQUIRED IMPORTED_TARGET re2)
tempra_module(calls SOURCES builtins.cpp custom.cpp function.cpp settings.cpp
  USES ir LIBRARIES PkgConfig::RE2 ${CMAKE_DL_LIBS})
target_include_directories(tempra_calls SYSTEM PRIVATE ${PROTOZERO_INCLUDE_DIR})
