// NVIDIA's run-time compiler, as a way from CUDA source to a GPU's machine code. It needs no GPU.
#pragma once

#include <string>

namespace headrace::codegen {

// It is the one in HEADRACE_NVRTC, else one that PyTorch has loaded or the loader can find.

/// Changes with its version and the options that it is given.
std::string nvrtc_identity(int architecture);

/// A cubin for an architecture such as 90. Throws `CompilerError` with the compiler's output.
std::string compile_cuda(const std::string& source, int architecture);

}  // namespace headrace::codegen
