find_package(GTest CONFIG REQUIRED)

function(headrace_add_tests target)
  add_executable(${target})
  headrace_add_folders(${target} ${ARGN})
  target_link_libraries(${target} PRIVATE GTest::gmock GTest::gtest_main)
  # Checking is quick and compiling is not.
  target_compile_options(${target} PRIVATE -O0)
  target_precompile_headers(${target} PRIVATE <gmock/gmock.h> <gtest/gtest.h>)
  add_test(NAME ${target} COMMAND ${target} --gtest_brief=1)
  # Without its threads' caches, glibc counts exactly the memory that is in use.
  set_tests_properties(${target} PROPERTIES TIMEOUT 1800 ENVIRONMENT
    "HEADRACE_CACHE=${PROJECT_BINARY_DIR}/kernel-cache;GLIBC_TUNABLES=glibc.malloc.tcache_count=0")
endfunction()

# A GPU on the CPU. It switches stacks with longjmp, which a fortified C library refuses.
add_library(emulator OBJECT emulator/emulator.cpp emulator/warps.cpp)
target_include_directories(emulator PUBLIC "${PROJECT_SOURCE_DIR}")
target_compile_options(emulator PRIVATE -U_FORTIFY_SOURCE -fno-sanitize=all)
add_library(emulator_plugin MODULE emulator/plugin.cpp)
target_link_libraries(emulator_plugin PRIVATE emulator Headrace::headrace nlohmann_json::nlohmann_json)

headrace_add_tests(core_tests base schedule layout codegen linalg)
target_link_libraries(core_tests PRIVATE headrace_core emulator nlohmann_json::nlohmann_json)
# It passes AVX-512's vectors between functions of its own, on any processor.
set_source_files_properties(linalg/routines_test.cpp PROPERTIES COMPILE_OPTIONS -Wno-psabi)
# Where requirements/dev.txt puts NVRTC.
set_source_files_properties(codegen/cuda_test.cpp codegen/cuda_driver_test.cpp PROPERTIES COMPILE_DEFINITIONS
  "WHEEL_NVRTC=\"${LibTorch_PACKAGE_DIR}/../nvidia/cu13/lib/libnvrtc.so.13\"")

headrace_add_tests(torch_tests support dispatch comm graph compile shard checkpoint runtime pipeline)
target_link_libraries(torch_tests PRIVATE Headrace::headrace)
target_precompile_headers(torch_tests PRIVATE <torch/nn.h>)
# Even precompiled, torch::nn costs each translation unit many seconds of template instantiation.
set_target_properties(torch_tests PROPERTIES UNITY_BUILD ON)
# It calls headrace::compile as a user does, which the internal namespace of that name would hide.
set_source_files_properties(compile/api/compile_test.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# The manual's C++ examples as one program, which python/test_docs.py runs.
file(GLOB_RECURSE pages CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/docs/*.md")
set(manual "${PROJECT_SOURCE_DIR}/tools/manual.py")
add_custom_command(OUTPUT doc_examples.cpp
  COMMAND "${Python_EXECUTABLE}" "${manual}" doc_examples.cpp
  DEPENDS "${manual}" "${PROJECT_SOURCE_DIR}/README.md" ${pages})
add_executable(doc_examples doc_examples.cpp)
target_link_libraries(doc_examples PRIVATE Headrace::headrace GTest::gmock)
target_compile_options(doc_examples PRIVATE -O0 -Wno-unused-variable)
# This needs the definitions that come with GoogleTest.
target_precompile_headers(doc_examples REUSE_FROM torch_tests)

# A process of its own, since the simulated accelerator would count as the other tests' GPUs.
add_library(simulator OBJECT)
headrace_add_folders(simulator simulator)
target_link_libraries(simulator PUBLIC Headrace::headrace)
target_compile_options(simulator PRIVATE -O0)
target_compile_definitions(simulator PRIVATE AT_PER_OPERATOR_HEADERS)
headrace_add_tests(device_tests support devices)
target_link_libraries(device_tests PRIVATE simulator)
target_precompile_headers(device_tests PRIVATE <torch/nn.h>)
set_target_properties(simulator device_tests PROPERTIES UNITY_BUILD ON)

if(TARGET headrace_mpi)
  add_executable(mpi_tests mpi/mpi_test.cpp)
  target_link_libraries(mpi_tests PRIVATE Headrace::mpi GTest::gmock)
  target_compile_options(mpi_tests PRIVATE -O0)
  add_test(NAME mpi_tests COMMAND "${MPIEXEC_EXECUTABLE}" -n 3 $<TARGET_FILE:mpi_tests> --gtest_brief=1)
  # Open MPI's settings for root, and for more ranks than cores.
  set_tests_properties(mpi_tests PROPERTIES TIMEOUT 120 ENVIRONMENT
    "OMPI_ALLOW_RUN_AS_ROOT=1;OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1;OMPI_MCA_rmaps_base_oversubscribe=1")
  # Open MPI leaks, and unloads its plugins before a leak checker could tell that they did.
  set_property(TEST mpi_tests APPEND PROPERTY ENVIRONMENT LSAN_OPTIONS=detect_leaks=0)
endif()
