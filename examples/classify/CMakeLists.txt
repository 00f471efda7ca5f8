# Builds a C++ program that classifies an image, with a model that `ulna export` compiles into it.
#
#     cmake -S examples/classify -B build/classify && cmake --build build/classify
#     python -c "from PIL import Image; Image.open('examples/shapes/sample.png').save('sample.ppm')"
#     build/classify/classify sample.ppm examples/shapes/labels.txt
#
# For another classifier, set MODEL, and PREPROCESS to what it expects. To cross-compile, give a
# toolchain file and set ULNA_TARGET, such as aarch64-linux.
cmake_minimum_required(VERSION 3.18)
project(classify LANGUAGES CXX)

set(MODEL "${PROJECT_SOURCE_DIR}/../shapes/shapes_int8.tflite" CACHE FILEPATH "The classifier")
set(PREPROCESS "fit=crop" CACHE STRING "KEY=VALUE pairs for --preprocess")
set(ULNA_TARGET "${CMAKE_SYSTEM_PROCESSOR}-linux" CACHE STRING "The system to export for")
find_program(ULNA ulna NO_CMAKE_FIND_ROOT_PATH REQUIRED)
find_package(Threads REQUIRED)

add_custom_command(
  OUTPUT model.o model.h
  COMMAND "${ULNA}" export "${MODEL}" --name model --target "${ULNA_TARGET}" --threads 4
          --preprocess "${PREPROCESS}" --input-shape 1..8192,2..8192,3
  DEPENDS "${MODEL}"
  VERBATIM)

add_executable(classify main.cpp model.o model.h)
target_compile_features(classify PRIVATE cxx_std_17)
target_include_directories(classify PRIVATE "${PROJECT_BINARY_DIR}")
target_link_libraries(classify PRIVATE Threads::Threads m)
