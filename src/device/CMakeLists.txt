tempra_module(device SOURCES allocator.cpp device.cpp pinned.cpp registry.cpp stream.cpp timer.cpp
  USES base LIBRARIES ${CMAKE_DL_LIBS})
