// Stops a program that has loaded another LibTorch than the one this library was built for.
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/headeronly/version.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>

namespace headrace {
namespace {

/// LibTorch's binary interface changes with every release. The priority puts this before the
/// library's static objects, which call LibTorch. Nothing could catch an exception this early.
[[gnu::constructor(101)]] void refuse_another_libtorch() {
  const uint64_t loaded = aoti_torch_abi_version();
  if (loaded == TORCH_ABI_VERSION) return;
  const auto byte_at = [&](unsigned shift) { return static_cast<int>((loaded >> shift) & 0xffU); };
  std::fprintf(stderr,
               "Headrace was built for PyTorch %s, but this program loaded %d.%d.%d. Put that "
               "release's lib folder first in LD_LIBRARY_PATH, or build Headrace and the program "
               "again with -DLibTorch_ROOT set to the LibTorch that you have.\n",
               TORCH_VERSION, byte_at(56), byte_at(48), byte_at(40));
  std::_Exit(EXIT_FAILURE);
}

}  // namespace
}  // namespace headrace
