// The emulated GPU, for tests/python/emulator.py to load.
#include <nlohmann/json.hpp>

#include <utility>

#include "headrace/codegen/disk_cache.h"
#include "headrace/codegen/nvrtc.h"
#include "headrace/compile/launchers.h"
#include "tests/emulator/emulator.h"

namespace {

headrace::emulator::EmulatedGpu gpu;

}  // namespace

/// Whether it runs the kernels that are compiled for the CPU from now on.
extern "C" void emulate(bool is_on, bool skips_last_block) {
  gpu.skips_last_block = skips_last_block;
  headrace::compile::set_gpu(c10::kCPU, is_on ? &gpu : nullptr);
}

/// Those since the last call, as JSON.
extern "C" const char* take_launches() {
  static std::string text;
  nlohmann::json launches = nlohmann::json::array();
  for (const auto& [kernel, least, moved, narrow] : std::exchange(gpu.launches, {})) {
    launches.push_back({{"source", headrace::codegen::cuda_source_file({kernel, 1})},
                        {"definition", kernel->definition},
                        {"least", least},
                        {"moved", moved},
                        {"narrow", narrow}});
  }
  return (text = launches.dump()).c_str();
}

extern "C" void build_for_sm90(const char* source, const char* cubin) {
  headrace::codegen::write_file(cubin, headrace::codegen::compile_cuda(source, 90));
}
