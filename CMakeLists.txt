# The shim's build lives in csrc/, which the gallop tool embeds.
cmake_minimum_required(VERSION 3.18)
project(gallop LANGUAGES CXX)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}")
add_subdirectory(csrc)
