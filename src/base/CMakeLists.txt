file(GLOB sources CONFIGURE_DEPENDS *.cpp)
tempra_module(base SOURCES ${sources})
target_link_libraries(tempra_base PUBLIC fmt::fmt Threads::Threads ${CMAKE_DL_LIBS})
