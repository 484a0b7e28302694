# cmake -S . -B build && cmake --build build && build/example
cmake_minimum_required(VERSION 3.16)
project(@NAME@_example CXX)
find_package(Threads REQUIRED)

add_library(firesteel_@NAME@ INTERFACE)
# If the system has a header of the model's name, only #include "..." may find this one.
include(CheckIncludeFileCXX)
check_include_file_cxx(@NAME@.h firesteel_@NAME@_is_taken)
if(firesteel_@NAME@_is_taken)
    target_compile_options(firesteel_@NAME@ INTERFACE "-iquote${CMAKE_CURRENT_LIST_DIR}")
else()
    target_include_directories(firesteel_@NAME@ INTERFACE "${CMAKE_CURRENT_LIST_DIR}")
endif()
target_link_libraries(firesteel_@NAME@ INTERFACE
    "${CMAKE_CURRENT_LIST_DIR}/@BINARY@" Threads::Threads m ${CMAKE_DL_LIBS}@LIBRARIES@)
target_compile_features(firesteel_@NAME@ INTERFACE cxx_std_17)

add_executable(example example.cpp)
target_link_libraries(example PRIVATE firesteel_@NAME@)
