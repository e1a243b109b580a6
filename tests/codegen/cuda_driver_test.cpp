// The calls of the CUDA driver, against a mock of it that keeps a log.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>

#include "headrace/codegen/gpu.h"
#include "headrace/codegen/host_compiler.h"
#include "headrace/codegen/shared_library.h"
#include "tests/codegen/loops.h"

namespace headrace::codegen {
namespace {

// Device 0 is an H100 that PyTorch uses, 1 is one that it does not, and 2 is newer than any NVRTC.
constexpr std::string_view kMockDriver = R"(
#include <stdio.h>
#include <string.h>
static char text[4096];
static long depth;
#define LOG(...) sprintf(text + strlen(text), __VA_ARGS__)
extern "C" {
const char* take_log() { static char copy[4096]; strcpy(copy, text); text[0] = 0; return copy; }
int cuInit(unsigned) { return 0; }
int cuGetExportTable(void**, void*) { return 1; }  // NVRTC asks for it
int cuGetErrorName(int, const char** name) { *name = "CUDA_ERROR_INVALID_DEVICE"; return 0; }
int cuDeviceGet(int* device, int ordinal) { *device = ordinal; return ordinal > 2 ? 101 : 0; }
int cuDeviceGetAttribute(int* value, int which, int device) {
  *value = which == 16 ? 132 : which == 97 ? 232448 : which == 75 ? (device == 2 ? 99 : 9) : 0;
  return 0;
}
int cuDevicePrimaryCtxGetState(int device, unsigned*, int* active) { *active = device == 0; return 0; }
int cuDevicePrimaryCtxRetain(void** context, int device) { *context = text; LOG("retain %d;", device); return 0; }
int cuCtxPushCurrent_v2(void* context) { ++depth; return context != text; }
int cuCtxPopCurrent_v2(void**) { --depth; return 0; }
int cuModuleLoadData(void** module, const char* image) { *module = text; LOG("load %.3s;", image + 1); return depth != 1; }
int cuModuleGetFunction(void** function, void* module, const char*) { *function = text; return module != text; }
int cuFuncSetAttribute(void* function, int which, int value) { LOG("set %d %d;", which, value); return function != text; }
int cuLaunchKernel(void* function, unsigned blocks, unsigned by, unsigned bz, unsigned threads, unsigned ty,
                   unsigned tz, unsigned shared, const char* stream, long** parameters, void** extra) {
  LOG("launch %u %u %u %s %ld;", blocks, threads, shared, stream, parameters[0][1]);
  return function != text || depth != 1 || by * bz * ty * tz != 1 || extra != 0;
}
}
)";

TEST(CudaDriver, LoadsAndLaunchesInThePrimaryContextAndWarnsOfWhatItCannotUse) {
#ifdef WHEEL_NVRTC
  const SharedLibrary from_wheel({WHEEL_NVRTC});
#endif
  const ScratchFolder folder(std::filesystem::temp_directory_path());
  write_file(folder.path() / "mock.cpp", kMockDriver);
  HostCompiler("c++ -Wl,-soname,libcuda.so.1")
      .build(folder.path() / "mock.cpp", folder.path() / "mock.so");
  const SharedLibrary mock({(folder.path() / "mock.so").string()});
  const auto log = [&] { return std::string(mock.call<const char*>("take_log")); };
  const std::array kernels{emit_cuda(unary_loop(Opcode::neg), {.lanes = 256})};
  const std::array<std::int64_t, 2> arguments{0, 7};
  std::string stream = "side";

  ASSERT_NE(find_gpu(0), nullptr);
  EXPECT_EQ(find_gpu(0)->limits().multiprocessors, 132);
  const CudaFunction* function = find_gpu(0)->load(kernels)[0];
  EXPECT_EQ(find_gpu(0)->load(kernels)[0], function);
  EXPECT_EQ(log(), "retain 0;load ELF;");
  for (int i = 0; i < 2; ++i) function->launch({3, 256, 65536}, arguments, stream.data());
  EXPECT_EQ(log(), "set 8 65536;launch 3 256 65536 side 7;launch 3 256 65536 side 7;");

  function = find_gpu(1)->load(kernels)[0];
  EXPECT_EQ(log(), "");
  function->launch({3, 256, 0}, arguments, stream.data());
  EXPECT_EQ(log(), "retain 1;load ELF;launch 3 256 0 side 7;");

  std::vector<std::string> warnings;
  const WarningHandler before =
      set_warning_handler([&](const std::string& message) { warnings.push_back(message); });
  for (const int ordinal : {2, 2, 3}) EXPECT_EQ(find_gpu(ordinal), nullptr);
  set_warning_handler(before);
  EXPECT_THAT(warnings,
              testing::ElementsAre(
                  testing::ContainsRegex("cuda:2 will run unfused.*HEADRACE_NVRTC.*sm_990"),
                  testing::HasSubstr("cuDeviceGet failed with CUDA_ERROR_INVALID_DEVICE")));
}

}  // namespace
}  // namespace headrace::codegen
