file(GLOB sources CONFIGURE_DEPENDS *.cpp)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_library(LibTorch_PYTHON_LIBRARY torch_python HINTS "${LibTorch_PACKAGE_DIR}/lib" REQUIRED)

# pybind11 comes from LibTorch's include folder: objects cross only between modules that share it.
Python_add_library(headrace_python MODULE ${sources})
target_link_libraries(headrace_python PRIVATE Headrace::headrace "${LibTorch_PYTHON_LIBRARY}")
target_precompile_headers(headrace_python PRIVATE <torch/csrc/utils/pybind.h>)
set_target_properties(headrace_python PROPERTIES
  OUTPUT_NAME _C CXX_VISIBILITY_PRESET hidden UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
