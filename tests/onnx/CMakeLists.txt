tempra_test(onnx SOURCES conformance_test.cpp import_test.cpp operator_table_test.cpp
  LIBRARIES tempra_onnx tempra_passes)
target_include_directories(test_onnx SYSTEM PRIVATE ${PROTOZERO_INCLUDE_DIR})
set_source_files_properties(operator_table_test.cpp PROPERTIES
  COMPILE_DEFINITIONS OPERATORS_PAGE="${PROJECT_SOURCE_DIR}/docs/operators.md")

# ONNX's own tests come as files in its Python package. Without them, that test is skipped.
if(NOT Python_EXECUTABLE AND EXISTS ${PROJECT_SOURCE_DIR}/.venv/bin/python)
  set(Python_EXECUTABLE ${PROJECT_SOURCE_DIR}/.venv/bin/python)
endif()
find_package(Python COMPONENTS Interpreter QUIET)
if(Python_EXECUTABLE)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(u.find_spec('onnx').submodule_search_locations[0])"
    OUTPUT_VARIABLE onnx_package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
set_source_files_properties(conformance_test.cpp PROPERTIES
  COMPILE_DEFINITIONS ONNX_TEST_DATA="${onnx_package}/backend/test/data")
