file(GLOB cases CONFIGURE_DEPENDS cases*.cpp)
add_library(tempra_test_cases STATIC ${cases})
target_compile_options(tempra_test_cases PRIVATE -O0)
target_include_directories(tempra_test_cases PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(tempra_test_cases PUBLIC tempra_ir)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(REMOVE_ITEM sources ${cases})
tempra_test(backends SOURCES ${sources} LIBRARIES tempra_test_cases tempra_reference ${CMAKE_DL_LIBS})
