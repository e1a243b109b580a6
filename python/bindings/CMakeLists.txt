file(GLOB sources CONFIGURE_DEPENDS *.cpp)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_library(LibTorch_PYTHON_LIBRARY torch_python HINTS "${LibTorch_PACKAGE_DIR}/lib" REQUIRED)

# The whole version, which tells one nightly or source build from the next.
file(STRINGS "${LibTorch_PACKAGE_DIR}/version.py" torch_version REGEX "^__version__")
string(REGEX MATCH "[0-9][^'\"]*" torch_version "${torch_version}")
if(NOT torch_version MATCHES "^${LibTorch_VERSION}")
  message(FATAL_ERROR
    "${Python_EXECUTABLE} has PyTorch ${torch_version}, but CMake found ${LibTorch_VERSION} in "
    "${LibTorch_LIBRARY_DIR}. In a new build folder, set LibTorch_ROOT to ${LibTorch_PACKAGE_DIR}.")
endif()

# pybind11 comes from LibTorch's include folder: objects cross only between modules that share it.
Python_add_library(headrace_python MODULE ${sources})
target_link_libraries(headrace_python PRIVATE Headrace::headrace "${LibTorch_PYTHON_LIBRARY}")
target_precompile_headers(headrace_python PRIVATE <torch/csrc/utils/pybind.h>)
set_target_properties(headrace_python PROPERTIES
  OUTPUT_NAME _C CXX_VISIBILITY_PRESET hidden UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

# The package reads it before it loads the extension.
add_custom_command(TARGET headrace_python POST_BUILD VERBATIM
  COMMAND "${CMAKE_COMMAND}" -E echo "${torch_version}" > torch_version.txt)
