cmake_minimum_required(VERSION 3.25)
project(speak LANGUAGES CXX)

find_package(headrace CONFIG REQUIRED)

add_executable(speak speak.cpp)
target_link_libraries(speak PRIVATE headrace::headrace)
