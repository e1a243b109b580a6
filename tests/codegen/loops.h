// Building and running loops in tests.
#pragma once

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <span>
#include <vector>

#include "headrace/codegen/disk_cache.h"
#include "headrace/codegen/kernels.h"
#include "headrace/codegen/loop.h"

namespace headrace::codegen {

/// Appends an instruction and returns its index.
inline int append(Loop& loop, Opcode opcode, Type type, int a, int b = -1, int c = -1) {
  loop.body.push_back({.opcode = opcode, .type = type, .a = a, .b = b, .c = c});
  return static_cast<int>(loop.body.size()) - 1;
}

/// Appends an input and its load.
inline int append_input(Loop& loop, Type type, Access access = Access::contiguous) {
  loop.inputs.push_back({.type = type, .access = access});
  return append(loop, Opcode::load, type, static_cast<int>(loop.inputs.size()) - 1);
}

/// One opcode, of one contiguous input.
inline Loop unary_loop(Opcode opcode, Type type = Type::f32) {
  Loop loop;
  loop.outputs = {{append(loop, opcode, type, append_input(loop, type))}};
  return loop;
}

/// Builds with the environment's compiler, and leaves the user's cache alone.
inline std::vector<KernelFunction> build_afresh(std::span<const Loop> loops) {
  const ScratchFolder folder(std::filesystem::temp_directory_path());
  return KernelCache(HostCompiler::from_environment(), folder.path()).load(loops);
}

/// Runs a kernel of depth 1 with one contiguous input and one output.
template <class T>
std::vector<T> run_unary(KernelFunction kernel, std::vector<T> input) {
  std::vector<T> output(input.size());
  const std::vector<void*> data{input.data(), output.data()};
  const auto size = static_cast<std::int64_t>(input.size());
  const std::array<std::int64_t, 2> strides{1, 1};
  kernel(data.data(), &size, strides.data(), nullptr, 0, size);
  return output;
}

/// Tells the zeros apart, and takes any NaN for any other.
inline bool identical(double a, double b) {
  return std::bit_cast<std::uint64_t>(a) == std::bit_cast<std::uint64_t>(b) ||
         (std::isnan(a) && std::isnan(b));
}

}  // namespace headrace::codegen
