# The shim's build lives in csrc/, which the gallop tool embeds.
cmake_minimum_required(VERSION 3.18)
project(gallop LANGUAGES CXX)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}")
set(GALLOP_FOLDER_BATCHES ON CACHE BOOL "This build is for working on the shim")
add_subdirectory(csrc)
