// The few calls of NVRTC that a build takes.
#include "headrace/codegen/nvrtc.h"

#include <array>
#include <cstdlib>
#include <memory>

#include "headrace/codegen/host_compiler.h"
#include "headrace/codegen/shared_library.h"

namespace headrace::codegen {
namespace {

constexpr std::array kNvrtcOptions{"--std=c++17", "--fmad=false", "--disable-warnings"};

const SharedLibrary& nvrtc() {
  static const SharedLibrary library([]() -> std::vector<std::string> {
    const char* chosen = std::getenv("HEADRACE_NVRTC");
    if (chosen != nullptr && *chosen != '\0') return {chosen};
    return {"libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so", "/usr/local/cuda/lib64/libnvrtc.so"};
  }());
  return library;
}

template <class... Arguments>
void call_nvrtc(const char* function, Arguments... arguments) {
  if (const int status = nvrtc().call(function, arguments...); status != 0) {
    fail<CompilerError>(function, " failed with ",
                        nvrtc().call<const char*>("nvrtcGetErrorString", status), ".");
  }
}

std::string output_of(void* program, const char* get_size, const char* get_bytes) {
  size_t size = 0;
  call_nvrtc(get_size, program, &size);
  std::string bytes(size, '\0');
  call_nvrtc(get_bytes, program, bytes.data());
  return bytes;
}

std::string nvrtc_version() {
  int major = 0;
  int minor = 0;
  call_nvrtc("nvrtcVersion", &major, &minor);
  return concat(major, '.', minor);
}

// NVRTC asks the loader for this library, which does not look beside a wheel's NVRTC.
void load_nvrtc_builtins() {
  static const SharedLibrary builtins(
      {nvrtc()
           .path_of("nvrtcVersion")
           .replace_filename("libnvrtc-builtins.so." + nvrtc_version())
           .string()});
}

void destroy_program(void* program) { nvrtc().call("nvrtcDestroyProgram", &program); }

}  // namespace

std::string nvrtc_identity(int architecture) {
  return concat("NVRTC ", nvrtc_version(), " sm_", architecture, ' ', join(kNvrtcOptions));
}

std::string compile_cuda(const std::string& source, int architecture) {
  load_nvrtc_builtins();
  void* program = nullptr;
  call_nvrtc("nvrtcCreateProgram", &program, source.c_str(), "kernels.cu", 0, nullptr, nullptr);
  const std::unique_ptr<void, void (*)(void*)> owner(program, destroy_program);
  const std::string target = concat("--gpu-architecture=sm_", architecture);
  std::vector<const char*> options(kNvrtcOptions.begin(), kNvrtcOptions.end());
  options.push_back(target.c_str());
  if (nvrtc().call("nvrtcCompileProgram", program, static_cast<int>(options.size()),
                   options.data()) != 0) {
    fail<CompilerError>("NVRTC could not build for sm_", architecture, ". It said:\n",
                        output_of(program, "nvrtcGetProgramLogSize", "nvrtcGetProgramLog").c_str());
  }
  return output_of(program, "nvrtcGetCUBINSize", "nvrtcGetCUBIN");
}

}  // namespace headrace::codegen
