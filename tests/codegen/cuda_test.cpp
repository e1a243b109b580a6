// CUDA source with no GPU: NVRTC must accept it, and on the emulator it must agree with the C++.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <deque>
#include <numbers>
#include <random>
#include <vector>

#include "headrace/codegen/host_compiler.h"
#include "headrace/codegen/nvrtc.h"
#include "headrace/codegen/shared_library.h"
#include "headrace/codegen/staging.h"
#include "tests/codegen/interpreter.h"
#include "tests/codegen/samples.h"
#include "tests/emulator/emulator.h"

namespace headrace::codegen {
namespace {

emulator::EmulatedGpu& emulated_gpu() {
  static emulator::EmulatedGpu gpu;
  return gpu;
}

struct CudaRun {
  Loop loop;
  CudaShape shape;
  CudaTiling tiling;

  CudaRun(Loop given, CudaShape sizes) : loop(std::move(given)), shape(std::move(sizes)) {
    shape.offsets.resize(loop.inputs.size() + loop.outputs.size());
    shape.part_strides.resize(shape.offsets.size());
    shape.parts = choose_parts(loop, shape, emulated_gpu().limits());
    tiling = choose_tiling(loop, shape, emulated_gpu().limits());
  }

  [[nodiscard]] CudaKernel kernel() const { return emit_cuda(loop, tiling); }

  void launch(const std::vector<void*>& data, std::span<const double> scalars = {}) const {
    const CudaTasks tasks = tasks_of(loop, shape, tiling, emulated_gpu().limits());
    std::vector<std::int64_t> words = cuda_arguments(loop, shape, tiling, tasks, scalars);
    for (size_t i = 0; i < data.size(); ++i) words[i] += std::bit_cast<std::int64_t>(data[i]);
    emulated_gpu().load(std::array{kernel()})[0]->launch(tasks.grid, words, nullptr);
  }
};

// For `shape_loop`, with rows that are `stride` apart.
CudaRun matrix_run(const Loop& loop, std::int64_t rows, std::int64_t columns, std::int64_t stride) {
  CudaShape shape{.sizes = {rows, columns}, .strides = {stride, 1, 1, 0, stride, 1, 1, 0}};
  if (sums_columns(loop)) {
    shape.strides.insert(shape.strides.end(), {0, 1});
    shape.part_strides = {0, 0, 0, 0, stride};
    shape.terms = rows;
  }
  return {loop, shape};
}

TEST(Cuda, EveryShapeOpcodeAndTypeCompilesForOldAndNewGpus) {
#ifdef WHEEL_NVRTC
  const SharedLibrary from_wheel({WHEEL_NVRTC});
#endif
  std::map<std::string, CudaKernel> named;
  const auto add = [&](const CudaKernel& kernel) { named[kernel.name] = kernel; };
  for (const Loop& loop : every_kind_of_loop()) add(emit_cuda(loop, {.width = 2, .lanes = 256}));
  for (const Loop& loop : four_shapes()) {
    for (const std::int64_t columns : {5, 4096, 50'257})
      add(matrix_run(loop, 70'000, columns, (columns + 7) / 8 * 8).kernel());
  }
  std::vector<CudaKernel> kernels;
  kernels.reserve(named.size());
  for (const auto& [name, kernel] : named) kernels.push_back(kernel);
  for (const int architecture : {75, 90}) {
    const std::string cubin = compile_cuda(cuda_source_file(kernels), architecture);
    for (const CudaKernel& kernel : kernels) EXPECT_NE(cubin.find(kernel.name), std::string::npos);
  }
  EXPECT_THAT([] { compile_cuda("no such code", 90); },
              testing::ThrowsMessage<CompilerError>(testing::HasSubstr("kernels.cu(1)")));
}

// Each buffer ends at an unreadable page, less than a vector after its last element.
void expect_like_cpp(const CudaRun& run, KernelFunction function) {
  const std::int64_t rows = run.shape.sizes[0];
  const std::int64_t columns = run.shape.sizes[1];
  const std::int64_t stride = run.shape.strides[0];
  const std::array counts{rows * stride, rows, rows * stride, rows, run.shape.parts * stride};
  std::array<std::deque<Buffer>, 2> buffers;
  std::array<std::vector<void*>, 2> data;
  for (size_t side = 0; side < 2; ++side) {
    for (size_t i = 0; i < run.shape.offsets.size(); ++i) {
      Buffer& buffer = buffers.at(side).emplace_back(Type::f32, (counts.at(i) + 3) / 4 * 4);
      for (std::int64_t k = 0; k < counts.at(i) && i < 2; ++k) buffer.set(k, std::sin(k + i));
      data.at(side).push_back(buffer.data());
    }
  }
  const std::array scalars{0.25};
  run.launch(data[0], scalars);
  const Buffer scratch(Type::f32, 16 + (scratch_bytes(run.loop, run.shape.sizes) / 64 * 16));
  data[1].push_back(scratch.data());
  function(data[1].data(), run.shape.sizes.data(), run.shape.strides.data(), scalars.data(), 0,
           rows * columns);
  for (const size_t i : {2, 3}) {
    for (std::int64_t k = 0; k < counts.at(i); ++k) {
      const double expected = buffers[1][i].get(k);
      ASSERT_NEAR(buffers[0][i].get(k), expected, 1e-5 * std::abs(expected)) << i << ' ' << k;
    }
  }
  for (std::int64_t k = 0; k < columns && sums_columns(run.loop); ++k) {
    double sum = 0;
    for (std::int64_t part = 0; part < run.shape.parts; ++part)
      sum += buffers[0][4].get((part * stride) + k);
    ASSERT_NEAR(sum, buffers[1][4].get(k), 1e-4 * sum) << "column " << k;
  }
}

TEST(Cuda, TheFourShapesAgreeWithTheirCppAtAwkwardSizes) {
  constexpr auto kSizes = std::to_array<std::array<std::int64_t, 3>>({{1, 2, 2},
                                                                      {300, 3, 3},
                                                                      {1000, 6, 6},
                                                                      {77, 11, 12},
                                                                      {130, 100, 104},
                                                                      {67, 577, 577},
                                                                      {210, 1026, 1028},
                                                                      {60, 8192, 8192},
                                                                      {53, 9001, 9004},
                                                                      {3, 70'001, 70'004}});
  const std::vector<Loop> loops = four_shapes();
  const std::vector<KernelFunction> functions = build_afresh(loops);
  std::vector<CudaRun> runs;
  std::vector<CudaKernel> kernels;
  for (size_t i = 0; i < kSizes.size(); ++i) {
    for (const Loop& loop : loops) {
      CudaRun& run = runs.emplace_back(matrix_run(loop, kSizes[i][0], kSizes[i][1], kSizes[i][2]));
      EXPECT_FALSE(std::exchange(run.tiling.has_long_indices, i % 3 == 1));
      kernels.push_back(run.kernel());
    }
  }
  emulated_gpu().load(kernels);
  for (size_t i = 0; i < runs.size(); ++i) {
    SCOPED_TRACE(concat("shape ", i % 4, " of ", join(runs[i].shape.sizes)));
    expect_like_cpp(runs[i], functions[i % 4]);
  }
  EXPECT_TRUE(runs.back().tiling.streams);
}

TEST(Cuda, IndicesAreLongOnlyWhereTheyMustBe) {
  const Loop loop = shape_loop(true, false);
  EXPECT_FALSE(matrix_run(loop, 16'000, 128'256, 128'256).tiling.has_long_indices);
  EXPECT_TRUE(matrix_run(loop, 17'000, 128'256, 128'256).tiling.has_long_indices);
  EXPECT_TRUE(matrix_run(loop, 2, 8, 1UL << 31U).tiling.has_long_indices);
}

TEST(Cuda, ALongRowLeavesSharedMemoryForAllItsReductions) {
  Loop loop{.depth = 2};
  int x = append_input(loop, Type::f64);
  for (int i = 0; i < 9; ++i)
    x = append(loop, Opcode::sub, Type::f64, x, append(loop, Opcode::row_max, Type::f64, x));
  loop.outputs = {{x}};
  const CudaRun run(loop, {.sizes = {4, 80'000}, .strides = {80'000, 1, 80'000, 1}});
  const GpuLimits limits = emulated_gpu().limits();
  const std::int64_t stashed = tasks_of(loop, run.shape, run.tiling, limits).grid.shared_bytes;
  EXPECT_GT(stashed, 200'000);
  EXPECT_LE(stashed + (9 * 32 * 8), limits.shared_bytes);
}

std::vector<float> emulate_unary(const Loop& loop, std::vector<float> input) {
  std::vector<float> output(input.size());
  CudaRun(loop, {.sizes = {std::ssize(input)}, .strides = {1, 1}})
      .launch({input.data(), output.data()});
  return output;
}

std::vector<float> floats_of_every_binade() {
  constexpr float kPi = std::numbers::pi_v<float>;
  std::vector<float> all{0.0F, -0.0F, INFINITY, -INFINITY, NAN, 1, 4, 9, kPi, kPi / 2};
  std::mt19937 dice(1);  // NOLINT(*-msc51-cpp, *-msc32-c, *-random-generator-seed)
  while (all.size() < 100'000) all.push_back(std::bit_cast<float>(static_cast<unsigned>(dice())));
  return all;
}

TEST(Cuda, SinesAndRootsAreWithinTheirBounds) {
  const std::vector<float> x = floats_of_every_binade();
  const auto expect = [&](Opcode opcode, double (*exact)(double), double ulps) {
    const std::vector<float> y = emulate_unary(unary_loop(opcode), x);
    for (size_t i = 0; i < x.size(); ++i) {
      const double wanted = exact(x[i]);
      if (!std::isfinite(wanted) || x[i] == 0 || wanted == 1) {
        ASSERT_TRUE(identical(y[i], wanted)) << name_of(opcode) << ' ' << x[i] << ' ' << y[i];
      } else {
        const double ulp = std::ldexp(1, std::max(std::ilogb(wanted), -126) - 23);
        ASSERT_NEAR(y[i], wanted, ulps * ulp) << name_of(opcode) << ' ' << x[i];
      }
    }
  };
  expect(Opcode::sin, std::sin, 4);
  expect(Opcode::cos, std::cos, 4);
  expect(Opcode::sqrt, std::sqrt, 2);
}

TEST(Cuda, AQuotientOrRootThatIsAFloatComesOutExactly) {
  Loop loop;
  const int x = append_input(loop, Type::f32);
  const int root =
      append(loop, Opcode::sqrt, Type::f32, append(loop, Opcode::mul, Type::f32, x, x));
  const int cube =
      append(loop, Opcode::mul, Type::f32, append(loop, Opcode::mul, Type::f32, x, x), x);
  loop.outputs = {{append(loop, Opcode::div, Type::f32, cube, root)}};
  std::vector<float> whole(255);
  std::iota(whole.begin(), whole.end(), 1.0F);
  const std::vector<float> squares = emulate_unary(loop, whole);
  for (size_t i = 0; i < whole.size(); ++i) ASSERT_EQ(squares[i], whole[i] * whole[i]);
}

}  // namespace
}  // namespace headrace::codegen
