tempra_test(ir SOURCES ir_test.cpp LIBRARIES tempra_ir)
