# Programs against an installed Tempra:
#   cmake -S examples/embed -B out -DCMAKE_PREFIX_PATH=<prefix> && cmake --build out
cmake_minimum_required(VERSION 3.25)
project(Embed LANGUAGES C CXX)
find_package(Tempra 0.1 REQUIRED)

add_executable(build_and_run build_and_run.cpp)
target_link_libraries(build_and_run PRIVATE Tempra::tempra)

add_executable(build_and_run_c build_and_run.c)
target_link_libraries(build_and_run_c PRIVATE Tempra::tempra)

add_executable(deploy deploy.cpp)
target_link_libraries(deploy PRIVATE Tempra::runtime)
