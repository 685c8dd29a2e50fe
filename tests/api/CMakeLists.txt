tempra_test(api SOURCES c_api_test.cpp LIBRARIES tempra)
add_dependencies(test_api tempra-cpu)
