set(generated "${PROJECT_BINARY_DIR}/generated")
configure_file(base/version.h.in "${generated}/headrace/base/version.h" @ONLY)

# The layers without LibTorch. The command line and their own tests link them directly.
add_library(headrace_core OBJECT)
headrace_add_folders(headrace_core base schedule layout codegen linalg)
target_include_directories(headrace_core PUBLIC "${PROJECT_SOURCE_DIR}" "${generated}")
target_link_libraries(headrace_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
# Headers only, and in no public header of ours, so an installed Headrace does not need it.
target_link_libraries(headrace_core PRIVATE nlohmann_json::nlohmann_json)

# These are the only hot loops that are built here. Each is entered only on a processor that has it.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  set_source_files_properties(linalg/x86/avx2.cpp PROPERTIES
    COMPILE_OPTIONS "-O2;-ffp-contract=fast;-mavx2;-mfma" SKIP_UNITY_BUILD_INCLUSION ON)
  set_source_files_properties(linalg/x86/avx512.cpp PROPERTIES
    COMPILE_OPTIONS "-O2;-ffp-contract=fast;-mavx512f;-mfma" SKIP_UNITY_BUILD_INCLUSION ON)
else()
  set_source_files_properties(linalg/x86/avx2.cpp linalg/x86/avx512.cpp PROPERTIES
    HEADER_FILE_ONLY ON)
endif()

add_library(headrace SHARED)
add_library(Headrace::headrace ALIAS headrace)
headrace_add_folders(headrace dispatch comm graph compile shard plan checkpoint runtime pipeline)
target_compile_features(headrace PUBLIC cxx_std_20)
target_include_directories(headrace PUBLIC
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>" "$<BUILD_INTERFACE:${generated}>")
target_link_libraries(headrace PUBLIC LibTorch::LibTorch PRIVATE $<BUILD_INTERFACE:headrace_core>)
target_link_libraries(headrace PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
target_precompile_headers(headrace PRIVATE
  <ATen/core/Tensor.h> <ATen/core/ivalue.h> <ATen/core/dispatch/Dispatcher.h>)

# Keeps autograd's headers from including every operator.
target_compile_definitions(headrace PRIVATE AT_PER_OPERATOR_HEADERS)

# at::parallel_for is inline OpenMP. The flag is for compiling only: left unlinked, the calls bind to
# the runtime that LibTorch loads, and the process never has a second pool of threads.
target_compile_options(headrace PRIVATE -fopenmp)

# MPI is a library of its own, which libheadrace loads from its folder under mpirun.
get_target_property(sources headrace SOURCES)
list(FILTER sources EXCLUDE REGEX "/comm/mpi[.]cpp$")
set_target_properties(headrace PROPERTIES SOURCES "${sources}")
if(MPI_CXX_FOUND)
  add_library(headrace_mpi SHARED comm/mpi.cpp)
  add_library(Headrace::mpi ALIAS headrace_mpi)
  set_target_properties(headrace_mpi PROPERTIES EXPORT_NAME mpi)
  target_link_libraries(headrace_mpi PUBLIC headrace MPI::MPI_CXX)
endif()
