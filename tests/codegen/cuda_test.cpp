// CUDA source with no GPU: NVRTC must accept it, and run on threads it must agree with the C++.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <barrier>
#include <cmath>
#include <thread>
#include <vector>

#include "headrace/codegen/cuda_emitter.h"
#include "headrace/codegen/host_compiler.h"
#include "headrace/codegen/nvrtc.h"
#include "headrace/codegen/shared_library.h"
#include "headrace/codegen/staging.h"
#include "tests/codegen/samples.h"

namespace headrace::codegen {
namespace {

TEST(Cuda, EveryShapeOpcodeAndTypeCompilesForSm90) {
#ifdef WHEEL_NVRTC
  const SharedLibrary from_wheel({WHEEL_NVRTC});
#endif
  ASSERT_TRUE(has_nvrtc()) << "Install requirements/dev.txt, or set HEADRACE_NVRTC.";
  std::vector<CudaKernel> kernels;
  for (const Loop& loop : every_kind_of_loop()) kernels.push_back(emit_cuda(loop));
  const std::string cubin = compile_cuda(cuda_source_file(kernels), 90);
  for (const CudaKernel& kernel : kernels) EXPECT_NE(cubin.find(kernel.name), std::string::npos);
  EXPECT_THAT([] { compile_cuda("no such code", 90); },
              testing::ThrowsMessage<CompilerError>(testing::HasSubstr("kernels.cu(1)")));
}

constexpr std::string_view kCudaOnThreads = R"(
#include <math.h>
#define __device__
#define __global__
#define __forceinline__ inline
#define __shared__ static
#define __syncthreads() wait(barrier)
#define __uint_as_float(x) __builtin_bit_cast(float, (unsigned)(x))
#define __float_as_uint(x) __builtin_bit_cast(unsigned, x)
#define __longlong_as_double(x) __builtin_bit_cast(double, x)
struct Index { unsigned x; };
static __thread Index threadIdx, blockIdx, blockDim, gridDim;
static __thread void (*wait)(void*);
static __thread void* barrier;
template <class A> void call(void (*kernel)(A), void* words) { kernel(*(A*)words); }
#define ENTRY(kernel) extern "C" void run_##kernel(void* words, unsigned* at, void (*w)(void*), void* b) { \
  threadIdx.x = at[0], blockIdx.x = at[1], blockDim.x = at[2], gridDim.x = at[3], wait = w, barrier = b;   \
  call(kernel, words); }
)";

/// Three blocks of four threads, one block at a time.
void run_on_threads(const SharedLibrary& library, const CudaKernel& kernel, const CudaCall& call) {
  std::vector<std::int64_t> words = cuda_arguments(call);
  const auto wait = [](void* barrier) { static_cast<std::barrier<>*>(barrier)->arrive_and_wait(); };
  for (unsigned block = 0; block < 3; ++block) {
    std::barrier<> barrier(4);
    std::vector<std::jthread> threads;
    threads.reserve(4);
    for (unsigned thread = 0; thread < 4; ++thread) {
      threads.emplace_back([&, thread] {
        std::array place{thread, block, 4U, 3U};
        library.call<void>(("run_" + kernel.name).c_str(), words.data(), place.data(), +wait,
                           &barrier);
      });
    }
  }
}

TEST(Cuda, TheFourShapesAgreeWithTheirCppWhenRunOnThreads) {
  constexpr std::int64_t kRows = kTermsPerBlock + 3;
  constexpr std::int64_t kColumns = 11;
  const std::vector<Loop> loops = four_shapes();
  std::vector<CudaKernel> kernels;
  std::string entries;
  for (const Loop& loop : loops)
    entries += concat("ENTRY(", kernels.emplace_back(emit_cuda(loop)).name, ")\n");
  const ScratchFolder folder(std::filesystem::temp_directory_path());
  write_file(folder.path() / "cuda.cpp",
             concat(kCudaOnThreads, cuda_source_file(kernels), entries));
  HostCompiler::from_environment().build(folder.path() / "cuda.cpp", folder.path() / "cuda.so");
  const SharedLibrary library({(folder.path() / "cuda.so").string()});
  const std::vector<KernelFunction> functions = build_afresh(loops);

  using Floats = std::vector<float>;
  Floats x(kRows * kColumns);
  for (size_t i = 0; i < x.size(); ++i) x[i] = std::sin(static_cast<float>(i));
  const std::array sizes{kRows, kColumns};
  const std::array<std::int64_t, 10> strides{kColumns, 1, 1, 0, kColumns, 1, 1, 0, 0, 1};
  const std::array<std::int64_t, 5> block_bytes{0, 0, 0, 0, kColumns * sizeof(float)};
  const std::array scalars{0.25};
  for (size_t k = 0; k < loops.size(); ++k) {
    const size_t count = 2 + loops[k].outputs.size();
    std::array cpp{Floats(x.size()), Floats(kRows), Floats(2 * kColumns)};
    std::array cuda = cpp;
    alignas(64) std::array<char, 64> scratch{};
    ASSERT_LE(scratch_bytes(loops[k], sizes), std::ssize(scratch));
    std::vector<void*> data{x.data(), x.data(), cuda[0].data(), cuda[1].data(), cuda[2].data()};
    data.resize(count);
    run_on_threads(library, kernels[k],
                   {data, std::span(block_bytes).first(count), sizes,
                    std::span(strides).first(2 * count), scalars, count == 5 ? kRows : 1});
    for (const std::int64_t block : {0, 1}) {
      data = {x.data(), x.data(), cpp[0].data(), cpp[1].data(), &cpp[2][block * kColumns]};
      data.resize(count);
      data.push_back(scratch.data());
      functions[k](data.data(), sizes.data(), strides.data(), scalars.data(),
                   block * kTermsPerBlock * kColumns,
                   (block == 0 ? kTermsPerBlock : kRows) * kColumns);
    }
    EXPECT_GT(cpp[0].back(), 0);
    for (size_t i = 0; i < cpp.size(); ++i) {
      EXPECT_THAT(cuda.at(i), testing::Pointwise(testing::FloatNear(1e-5F), cpp.at(i)))
          << "shape " << k;
    }
  }
}

}  // namespace
}  // namespace headrace::codegen
