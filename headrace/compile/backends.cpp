#include "headrace/compile/backends.h"

#include <array>
#include <atomic>

#include "headrace/codegen/kernels.h"

namespace headrace::compile {
namespace {

std::array<std::atomic<codegen::Gpu*>, c10::COMPILE_TIME_MAX_DEVICE_TYPES> chosen_gpus;

}  // namespace

codegen::Gpu* gpu_of(c10::Device device) {
  if (codegen::Gpu* chosen = chosen_gpus.at(static_cast<size_t>(device.type()))) return chosen;
  return device.is_cuda() ? codegen::find_gpu(device.index()) : nullptr;
}

void set_gpu(c10::DeviceType type, codegen::Gpu* gpu) {
  chosen_gpus.at(static_cast<size_t>(type)) = gpu;
}

bool has_kernels(c10::Device device) {
  return gpu_of(device) != nullptr || (device.is_cpu() && codegen::can_build_kernels());
}

}  // namespace headrace::compile
