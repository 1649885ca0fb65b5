cmake_minimum_required(VERSION 3.25)
project(DecodeStep LANGUAGES CXX)

find_package(Tenon 0.1 REQUIRED)
add_executable(decode_step decode_step.cpp)
target_link_libraries(decode_step PRIVATE Tenon::tenon)
