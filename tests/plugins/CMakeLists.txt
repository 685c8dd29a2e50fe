# Back ends for the tests. They lie apart from the real ones, and are never installed.
set(folder ${PROJECT_BINARY_DIR}/test-plugins)

add_library(tempra-fake MODULE fake.cpp fake_faults.cpp fake_graph.cpp)
target_link_libraries(tempra-fake PRIVATE tempra_sdk tempra_reference)
set_target_properties(tempra-fake PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${folder})
set(plugins tempra-fake)

foreach(fault new short mute)
  add_library(tempra-${fault} MODULE broken.cpp)
  target_include_directories(tempra-${fault} PRIVATE ${PROJECT_SOURCE_DIR}/include)
  string(TOUPPER ${fault} macro)
  target_compile_definitions(tempra-${fault} PRIVATE BROKEN_${macro})
  set_target_properties(tempra-${fault} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${folder}/broken)
  list(APPEND plugins tempra-${fault})
endforeach()

add_library(tempra_test_harness STATIC harness.cpp)
target_compile_options(tempra_test_harness PRIVATE -O0)
target_include_directories(tempra_test_harness PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_compile_definitions(tempra_test_harness PUBLIC
  TEST_PLUGINS="${folder}" REAL_PLUGINS="${CMAKE_LIBRARY_OUTPUT_DIRECTORY}")
target_link_libraries(tempra_test_harness PUBLIC
  tempra_builder tempra_reference GTest::gmock ${CMAKE_DL_LIBS})
add_dependencies(tempra_test_harness ${plugins} tempra-cpu)
