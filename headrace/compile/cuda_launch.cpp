#include "headrace/compile/cuda_launch.h"

#include <algorithm>

#include "headrace/codegen/shared_library.h"

namespace headrace::compile {
namespace {

// Through LibTorch's stable C interface, since its C++ one needs CUDA's headers.
void* current_cuda_stream(int device) {
  static const codegen::SharedLibrary torch({"libtorch_cuda.so"});
  void* stream = nullptr;
  if (torch.call("aoti_torch_get_current_cuda_stream", device, &stream) != 0) {
    fail("PyTorch has no current stream for cuda:", device,
         ". Unset HEADRACE_CUDA_KERNELS to run ATen's kernels.");
  }
  return stream;
}

}  // namespace

void launch_on_gpu(const codegen::CudaFunction& function, const Launch& launch, int64_t terms,
                   std::span<const Buffer> buffers, int device) {
  c10::SmallVector<int64_t, 16> block_bytes;
  for (const Walk& operand : launch.operands) {
    block_bytes.push_back(std::ranges::find(buffers, operand.value, &Buffer::value)->block_bytes);
  }
  const Addresses data = launch.addresses(buffers, 0);
  const std::vector<int64_t> strides = launch.strides();
  function.launch(launch.loop,
                  {.data = data,
                   .block_bytes = block_bytes,
                   .sizes = launch.sizes,
                   .strides = strides,
                   .scalars = launch.scalars,
                   .terms = terms},
                  current_cuda_stream(device));
}

}  // namespace headrace::compile
