// A scalar interpreter of loops, and a check that a kernel gives the same bits.
#pragma once

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <numeric>
#include <utility>
#include <vector>

#include "headrace/codegen/loop.h"
#include "tests/codegen/loops.h"

namespace headrace::codegen {

/// Elements that end at an unreadable page, so that running past them faults. Only the pages that
/// are touched take memory.
class Buffer {
 public:
  Buffer(Type type, std::int64_t count) : type_(type) {
    const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
    const size_t bytes = offset(count);
    mapped_ = (bytes / page + 2) * page;
    start_ = static_cast<std::byte*>(mmap(nullptr, mapped_, PROT_READ | PROT_WRITE,
                                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    EXPECT_EQ(mprotect(start_ + mapped_ - page, page, PROT_NONE), 0);
    data_ = start_ + mapped_ - page - bytes;
  }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { munmap(start_, mapped_); }

  void* data() const { return data_; }

  double get(std::int64_t i) const {
    if (type_ == Type::boolean) return *at<std::uint8_t>(i);
    return type_ == Type::f32 ? *at<float>(i) : *at<double>(i);
  }

  void set(std::int64_t i, double value) {
    if (type_ == Type::boolean) *at<bool>(i) = value != 0;
    if (type_ == Type::f32) *at<float>(i) = static_cast<float>(value);
    if (type_ == Type::f64) *at<double>(i) = value;
  }

 private:
  size_t offset(std::int64_t i) const {
    if (type_ == Type::boolean) return static_cast<size_t>(i);
    return static_cast<size_t>(i) * (type_ == Type::f32 ? sizeof(float) : sizeof(double));
  }

  template <class T>
  T* at(std::int64_t i) const {
    return static_cast<T*>(data()) + i;
  }

  Type type_;
  size_t mapped_;
  std::byte* start_;
  std::byte* data_;
};

struct Launch {
  std::vector<std::int64_t> sizes;
  std::vector<std::int64_t> strides;
  std::vector<double> scalars;
  std::int64_t begin = 0;
  std::int64_t end = 0;

  std::int64_t elements() const {
    return std::reduce(sizes.begin(), sizes.end(), std::int64_t{1}, std::multiplies());
  }

  /// The inputs' and then those of outputs that are dense in iteration order.
  std::vector<std::int64_t> all_strides(const Loop& loop) const {
    std::vector<std::int64_t> dense(sizes.size(), 1);
    for (size_t d = sizes.size() - 1; d > 0; --d) dense[d - 1] = dense[d] * sizes[d];
    std::vector<std::int64_t> all = strides;
    for (size_t i = 0; i < loop.outputs.size(); ++i)
      all.insert(all.end(), dense.begin(), dense.end());
    return all;
  }

  std::int64_t offset(size_t input, std::int64_t element) const {
    std::int64_t result = 0;
    for (size_t d = sizes.size(); d-- > 0; element /= sizes[d]) {
      result += element % sizes[d] * strides[input * sizes.size() + d];
    }
    return result;
  }
};

/// Holds every value as a double. Rounding its +, -, *, / or square root to f32 gives the
/// correctly rounded f32 result.
class Interpreter {
 public:
  /// A function that is not correctly rounded is taken from a kernel of its own, run on one
  /// element.
  explicit Interpreter(const std::vector<Opcode>& functions = {}) {
    std::vector<Loop> loops;
    for (const Opcode opcode : functions) {
      for (const Type type : {Type::f32, Type::f64}) loops.push_back(unary_loop(opcode, type));
    }
    const std::vector<KernelFunction> kernels = build_afresh(loops);
    for (size_t i = 0; i < loops.size(); ++i) {
      functions_[{loops[i].body[1].opcode, loops[i].body[1].type}] = kernels[i];
    }
  }

  /// The value of each instruction at one element.
  std::vector<double> run(const Loop& loop, const Launch& launch, const std::deque<Buffer>& inputs,
                          std::int64_t element) const {
    std::vector<double> values;
    for (const Instruction& step : loop.body) {
      const auto a = static_cast<size_t>(step.a);
      double value = 0;
      if (step.opcode == Opcode::load) {
        value = inputs[a].get(launch.offset(a, element));
      } else {
        value = step.opcode == Opcode::scalar ? launch.scalars[a] : compute(step, values);
      }
      values.push_back(rounded(value, step.type));
    }
    return values;
  }

 private:
  static double truth(bool value) { return value ? 1 : 0; }

  static double rounded(double value, Type type) {
    if (type == Type::boolean) return truth(value != 0);
    return type == Type::f32 ? static_cast<float>(value) : value;
  }

  static double larger(double a, double b) {
    if (std::isnan(a) || std::isnan(b)) return a + b;
    return a > b || (a == b && std::signbit(b)) ? a : b;
  }

  double compute(const Instruction& step, const std::vector<double>& values) const {
    const auto value = [&](int i) { return i < 0 ? 0 : values[static_cast<size_t>(i)]; };
    const double a = value(step.a);
    const double b = value(step.b);
    // clang-format off
    switch (step.opcode) {
      case Opcode::cast: return a;
      case Opcode::neg: return -a;
      case Opcode::abs: return std::abs(a);
      case Opcode::sqrt: return std::sqrt(a);
      case Opcode::add: return a + b;
      case Opcode::sub: return a - b;
      case Opcode::mul: return a * b;
      case Opcode::div: return a / b;
      case Opcode::maximum: return larger(a, b);
      case Opcode::minimum: return -larger(-a, -b);
      case Opcode::less: return truth(a < b);
      case Opcode::less_equal: return truth(a <= b);
      case Opcode::equal: return truth(a == b);
      case Opcode::not_equal: return truth(a != b);
      case Opcode::logical_not: return 1 - a;
      case Opcode::logical_and: return a * b;
      case Opcode::logical_or: return a + b;
      case Opcode::select: return a != 0 ? b : value(step.c);
      default: break;
    }
    // clang-format on
    const KernelFunction function = functions_.at({step.opcode, step.type});
    return step.type == Type::f32 ? run_unary<float>(function, {static_cast<float>(a)})[0]
                                  : run_unary<double>(function, {a})[0];
  }

  std::map<std::pair<Opcode, Type>, KernelFunction> functions_;
};

/// Runs the kernel on inputs filled by `fill(input, offset)`. Outputs must equal the interpreter's
/// within the launch's range, and be untouched outside it.
inline testing::AssertionResult agrees(const Interpreter& interpreter, const Loop& loop,
                                       KernelFunction kernel, const Launch& launch,
                                       const std::function<double(size_t, std::int64_t)>& fill) {
  constexpr double kUntouched = 1;
  std::deque<Buffer> buffers;
  std::vector<void*> data;
  const auto add_buffer = [&](Type type, std::int64_t count, const auto& value) {
    data.push_back(buffers.emplace_back(type, count).data());
    for (std::int64_t i = 0; i < count; ++i) buffers.back().set(i, value(i));
  };
  for (size_t k = 0; k < loop.inputs.size(); ++k) {
    add_buffer(loop.inputs[k].type, launch.offset(k, launch.elements() - 1) + 1,
               [&](std::int64_t i) { return fill(k, i); });
  }
  for (const Output& output : loop.outputs) {
    add_buffer(loop.body[static_cast<size_t>(output.value)].type, launch.elements(),
               [&](std::int64_t) { return kUntouched; });
  }
  kernel(data.data(), launch.sizes.data(), launch.all_strides(loop).data(), launch.scalars.data(),
         launch.begin, launch.end);
  for (std::int64_t i = 0; i < launch.elements(); ++i) {
    const std::vector<double> values = interpreter.run(loop, launch, buffers, i);
    for (size_t k = 0; k < loop.outputs.size(); ++k) {
      const auto output = static_cast<size_t>(loop.outputs[k].value);
      const double expected = i >= launch.begin && i < launch.end ? values[output] : kUntouched;
      const double actual = buffers[loop.inputs.size() + k].get(i);
      if (identical(actual, expected)) continue;
      return testing::AssertionFailure()
             << "element " << i << " of instruction " << output << " ("
             << name_of(loop.body[output].opcode) << ") is " << actual << ", not " << expected;
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace headrace::codegen
