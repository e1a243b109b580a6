// Queues a kernel on PyTorch's current stream of a GPU.
#pragma once

#include <span>

#include "headrace/codegen/cuda_kernels.h"
#include "headrace/compile/launch.h"

namespace headrace::compile {

/// `function` is that of `launch`, whose column sums have `terms` terms.
void launch_on_gpu(const codegen::CudaFunction& function, const Launch& launch, int64_t terms,
                   std::span<const Buffer> buffers, int device);

}  // namespace headrace::compile
