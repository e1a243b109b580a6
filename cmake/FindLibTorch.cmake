# Finds LibTorch in a pip wheel, a conda environment or a LibTorch zip. PyTorch's own CMake config
# demands a CUDA toolkit whenever PyTorch was built with one; this does not.
#
# Looks in LibTorch_ROOT, then CMAKE_PREFIX_PATH, then the torch package of Python_EXECUTABLE (by
# default the python3 on the path). Defines LibTorch::LibTorch, LibTorch_VERSION and
# LibTorch_LIBRARY_DIR.

find_program(Python_EXECUTABLE NAMES python3 python)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "from importlib.util import find_spec; print(*find_spec('torch').submodule_search_locations)"
  OUTPUT_VARIABLE LibTorch_PACKAGE_DIR OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)

find_library(LibTorch_LIBRARY torch_cpu
             HINTS ${LibTorch_PACKAGE_DIR} ENV CONDA_PREFIX PATH_SUFFIXES lib)
get_filename_component(LibTorch_LIBRARY_DIR "${LibTorch_LIBRARY}" DIRECTORY)
find_path(LibTorch_INCLUDE_DIR torch/headeronly/version.h
          PATHS "${LibTorch_LIBRARY_DIR}/../include" NO_DEFAULT_PATH)

if(LibTorch_INCLUDE_DIR)
  file(STRINGS "${LibTorch_INCLUDE_DIR}/torch/headeronly/version.h" LibTorch_VERSION
       REGEX "^#define TORCH_VERSION_(MAJOR|MINOR|PATCH) ")
  list(TRANSFORM LibTorch_VERSION REPLACE "[^0-9]" "")
  list(JOIN LibTorch_VERSION "." LibTorch_VERSION)
endif()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(LibTorch
  REQUIRED_VARS LibTorch_LIBRARY LibTorch_INCLUDE_DIR
  VERSION_VAR LibTorch_VERSION
  REASON_FAILURE_MESSAGE
    "Set Python_EXECUTABLE to a Python that has torch, or LibTorch_ROOT to an unpacked LibTorch.")

if(LibTorch_FOUND AND NOT TARGET LibTorch::LibTorch)
  add_library(LibTorch::LibTorch INTERFACE IMPORTED)
  target_include_directories(LibTorch::LibTorch INTERFACE
    "${LibTorch_INCLUDE_DIR}" "${LibTorch_INCLUDE_DIR}/torch/csrc/api/include")
  target_link_libraries(LibTorch::LibTorch INTERFACE
    "${LibTorch_LIBRARY}" "${LibTorch_LIBRARY_DIR}/libc10.so")
  if(EXISTS "${LibTorch_LIBRARY_DIR}/libtorch_cuda.so")
    # Loading it registers the CUDA kernels. Nothing names its symbols, so a linker would drop it.
    target_link_libraries(LibTorch::LibTorch INTERFACE
      "-Wl,--push-state,--no-as-needed,\"${LibTorch_LIBRARY_DIR}/libtorch_cuda.so\",--pop-state")
  endif()
endif()
