# Finds LibTorch in a pip wheel, a conda environment or a LibTorch zip. PyTorch's own CMake config
# demands a CUDA toolkit whenever PyTorch was built with one; this does not.
#
# Looks in LibTorch_ROOT, then CMAKE_PREFIX_PATH, then LibTorch_HINT, then the torch package of
# Python_EXECUTABLE (by default the python3 on the path). Defines LibTorch::LibTorch,
# LibTorch_VERSION and LibTorch_LIBRARY_DIR.

find_program(Python_EXECUTABLE NAMES python3 python)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "from importlib.util import find_spec; print(*find_spec('torch').submodule_search_locations)"
  OUTPUT_VARIABLE LibTorch_PACKAGE_DIR OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)

find_library(LibTorch_LIBRARY torch_cpu
             HINTS ${LibTorch_HINT} ${LibTorch_PACKAGE_DIR} ENV CONDA_PREFIX PATH_SUFFIXES lib)
get_filename_component(LibTorch_LIBRARY_DIR "${LibTorch_LIBRARY}" DIRECTORY)
find_path(LibTorch_INCLUDE_DIR torch/headeronly/version.h
          PATHS "${LibTorch_LIBRARY_DIR}/../include" NO_DEFAULT_PATH)

if(EXISTS "${LibTorch_INCLUDE_DIR}/torch/headeronly/version.h")
  # pip replaces one release with another in place.
  set_property(DIRECTORY APPEND PROPERTY
    CMAKE_CONFIGURE_DEPENDS "${LibTorch_INCLUDE_DIR}/torch/headeronly/version.h")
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
    "Set Python_EXECUTABLE to a Python that has torch 2.11 or later, or LibTorch_ROOT to a LibTorch.")

if(LibTorch_FOUND AND NOT TARGET LibTorch::LibTorch)
  add_library(LibTorch::LibTorch INTERFACE IMPORTED)
  target_include_directories(LibTorch::LibTorch INTERFACE
    "${LibTorch_INCLUDE_DIR}" "${LibTorch_INCLUDE_DIR}/torch/csrc/api/include")
  # libtorch.so loads the GPU's kernels if this build of PyTorch has any, so what links it runs on
  # every build of the release. Nothing names a symbol in it, so a linker would drop it.
  target_link_libraries(LibTorch::LibTorch INTERFACE
    "${LibTorch_LIBRARY}" "${LibTorch_LIBRARY_DIR}/libc10.so"
    "-Wl,--push-state,--no-as-needed,\"${LibTorch_LIBRARY_DIR}/libtorch.so\",--pop-state")
endif()
