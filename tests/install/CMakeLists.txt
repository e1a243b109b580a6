# A project of a user's, built against an installed Headrace. No part of Headrace's own build.
cmake_minimum_required(VERSION 3.25)
project(Outside LANGUAGES CXX)

find_package(Headrace 0.1 REQUIRED)
add_executable(main_job main_job.cpp)
target_link_libraries(main_job PRIVATE Headrace::headrace)
