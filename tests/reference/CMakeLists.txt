tempra_test(reference SOURCES reference_test.cpp LIBRARIES tempra_reference)
