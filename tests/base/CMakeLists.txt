tempra_test(base SOURCES base_test.cpp LIBRARIES tempra_base)
