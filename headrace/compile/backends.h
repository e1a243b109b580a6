// What runs generated kernels on each device.
#pragma once

#include <c10/core/Device.h>

#include "headrace/codegen/gpu.h"

namespace headrace::compile {

/// Null unless the device runs CUDA kernels.
codegen::Gpu* gpu_of(c10::Device device);

/// Has `gpu` run the kernels that are compiled from now on for devices of this type, whose memory
/// it must be able to reach. Null undoes that.
void set_gpu(c10::DeviceType type, codegen::Gpu* gpu);

/// False, after one warning, where a compiler is missing.
bool has_kernels(c10::Device device);

}  // namespace headrace::compile
