// Generated kernels against the interpreter: opcodes, tails, strides, ranges and random loops.
#include "headrace/codegen/cpp_emitter.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <random>
#include <vector>

#include "tests/codegen/interpreter.h"

namespace headrace::codegen {
namespace {

using std::int64_t;
using testing::HasSubstr;
using testing::Not;

constexpr std::array kAllTypes{Type::f32, Type::f64, Type::boolean};
constexpr std::array kAllAccesses{Access::contiguous, Access::broadcast, Access::strided};
constexpr std::array kArithmetic{
    Opcode::add, Opcode::sub, Opcode::mul, Opcode::div, Opcode::maximum, Opcode::minimum,
};
constexpr std::array kComparisons{
    Opcode::less,
    Opcode::less_equal,
    Opcode::equal,
    Opcode::not_equal,
};
constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr auto kAwkwardValues = std::to_array({
    0.0,
    -0.0,
    1.0,
    -1.5,
    0.1,
    1e-42,
    -1e-310,
    3e38,
    -1e300,
    kInfinity,
    -kInfinity,
    std::numeric_limits<double>::quiet_NaN(),
});

double ramp(size_t input, int64_t i) {
  return static_cast<double>(i * 7 % 5 * (i + 1) * static_cast<int64_t>(input + 1)) / 3;
}

/// Every opcode with an exact result, of a column and a row, each as an output.
Loop exact_opcodes_loop(Type type) {
  Loop loop{.depth = 2};
  const int a = append_input(loop, type, Access::broadcast);
  const int b = append_input(loop, type);
  const int p = append(loop, Opcode::cast, Type::boolean, a);
  const int q = append(loop, Opcode::cast, Type::boolean, b);
  for (const Type to : kAllTypes) append(loop, Opcode::cast, to, b);
  append(loop, Opcode::select, type, q, a, b);
  if (type == Type::boolean) {
    append(loop, Opcode::logical_not, type, q);
    append(loop, Opcode::logical_and, type, p, q);
    append(loop, Opcode::logical_or, type, p, q);
  } else {
    for (const Opcode opcode : kArithmetic) append(loop, opcode, type, a, b);
    for (const Opcode opcode : kComparisons) append(loop, opcode, Type::boolean, a, b);
  }
  for (size_t i = 0; i < loop.body.size(); ++i) loop.outputs.push_back({static_cast<int>(i)});
  return loop;
}

TEST(CppEmitter, ExactOpcodesHoldForEveryPairOfAwkwardValues) {
  const std::array loops{
      exact_opcodes_loop(Type::f32),
      exact_opcodes_loop(Type::f64),
      exact_opcodes_loop(Type::boolean),
  };
  const auto kernels = build_afresh(loops);
  const int64_t n = kAwkwardValues.size();
  const Launch launch{.sizes = {n, n}, .strides = {1, 0, 0, 1}, .end = n * n};
  const auto fill = [](size_t, int64_t i) { return kAwkwardValues.at(static_cast<size_t>(i)); };
  for (size_t k = 0; k < loops.size(); ++k) {
    EXPECT_TRUE(agrees(Interpreter(), loops.at(k), kernels[k], launch, fill)) << "loop " << k;
  }
}

TEST(CppEmitter, ScalarsArriveExactly) {
  Loop loop;
  for (const Type type : kAllTypes) loop.outputs.push_back({append(loop, Opcode::scalar, type, 1)});
  const KernelFunction kernel = build_afresh(std::array{loop})[0];
  for (const double value : kAwkwardValues) {
    const Launch launch{.sizes = {19}, .scalars = {5, value}, .end = 19};
    EXPECT_TRUE(agrees(Interpreter(), loop, kernel, launch, ramp)) << value;
  }
}

TEST(CppEmitter, DoesNotContractAMultiplyAndAnAdd) {
  Loop loop;
  const int x = append_input(loop, Type::f32);
  const int square = append(loop, Opcode::mul, Type::f32, x, x);
  loop.outputs = {{append(loop, Opcode::sub, Type::f32, square, x)}};
  const KernelFunction kernel = build_afresh(std::array{loop})[0];
  // Fused, the square would keep its last term, 2^-26.
  EXPECT_EQ(run_unary<float>(kernel, {1 + 0x1p-13F})[0], 0x1p-13F);
}

TEST(CppEmitter, CopiesEveryRangeOfEveryTypeAndAccess) {
  Loop loop{.depth = 2};
  Launch launch{.sizes = {2, 19}};
  for (const Type type : kAllTypes) {
    for (const Access access : kAllAccesses)
      loop.outputs.push_back({append_input(loop, type, access)});
    launch.strides.insert(launch.strides.end(), {21, 1, 1, 0, 1, 3});
  }
  const KernelFunction kernel = build_afresh(std::array{loop})[0];
  const Interpreter interpreter;
  for (const int64_t begin : {0, 1, 18, 19, 22}) {
    for (launch.begin = launch.end = begin; launch.end <= launch.elements(); ++launch.end) {
      ASSERT_TRUE(agrees(interpreter, loop, kernel, launch, ramp)) << begin << " to " << launch.end;
    }
  }
  // An empty tensor has sizes of zero and no memory.
  const std::array<int64_t, 2> empty{3, 0};
  kernel(nullptr, empty.data(), launch.strides.data(), nullptr, 0, 0);
}

TEST(CppEmitter, OutputsMayOverwriteInputs) {
  Loop swap;
  const int a = append_input(swap, Type::f32);
  const int negated = append(swap, Opcode::neg, Type::f32, a);
  swap.outputs = {{append_input(swap, Type::f32)}, {negated}};
  std::vector<float> x(37, 1);
  std::vector<float> y(37, 2);
  const std::array<void*, 4> data{x.data(), y.data(), x.data(), y.data()};
  const Launch launch{.sizes = {37}, .strides = {1, 1}};
  build_afresh(std::array{swap})[0](data.data(), launch.sizes.data(), launch.strides.data(),
                                    nullptr, 0, 37);
  EXPECT_THAT(x, testing::Each(2));
  EXPECT_THAT(y, testing::Each(-1));
}

TEST(CppEmitter, IndexesPast32Bits) {
  Loop loop{.depth = 2};
  loop.outputs = {{append_input(loop, Type::boolean, Access::strided)}};
  const int64_t rows = int64_t{std::numeric_limits<std::int32_t>::max()} + 17;
  const Launch launch{
      .sizes = {rows, 2},
      .strides = {1, rows},
      .begin = 2 * rows - 5,
      .end = 2 * rows,
  };
  Buffer transposed(Type::boolean, launch.end);
  const Buffer output(Type::boolean, launch.end);
  transposed.set(launch.offset(0, launch.end - 3), 1);
  const std::array data{transposed.data(), output.data()};
  build_afresh(std::array{loop})[0](data.data(), launch.sizes.data(),
                                    launch.all_strides(loop).data(), nullptr, launch.begin,
                                    launch.end);
  for (int64_t i = launch.begin; i < launch.end; ++i) {
    EXPECT_EQ(output.get(i), i == launch.end - 3 ? 1 : 0);
  }
}

TEST(CppEmitter, EmitsOnlyThePreludeThatIsCalled) {
  const std::string source = cpp_source_file(std::array{emit_cpp(unary_loop(Opcode::tanh))});
  EXPECT_THAT(source, HasSubstr("f32 tanh("));
  EXPECT_THAT(source, Not(HasSubstr("f32 exp(")));
  EXPECT_THAT(source, Not(HasSubstr("to_f64")));
}

class RandomLoops {
 public:
  static constexpr std::array kFunctions{
      Opcode::exp, Opcode::log, Opcode::sin, Opcode::tanh, Opcode::erf, Opcode::sigmoid,
  };

  explicit RandomLoops(unsigned seed) : random_(seed) {}

  Loop loop() {
    Loop loop{.depth = 1 + below(4)};
    for (const Type type : kAllTypes) append_input(loop, type, one_of(kAllAccesses));
    append_input(loop, Type::f32);
    append(loop, Opcode::scalar, one_of(kAllTypes), 0);
    for (int i = 0; i < 16; ++i) grow(loop);
    const int last = static_cast<int>(loop.body.size()) - 1;
    loop.outputs = {{last}, {last - 1}, {last - 2}, {below(last)}, {below(last)}};
    return loop;
  }

  Launch launch(const Loop& loop) {
    Launch launch{.scalars = {value()}};
    for (int d = 1; d <= loop.depth; ++d)
      launch.sizes.push_back(1 + below(d < loop.depth ? 3 : 40));
    for (const Operand& input : loop.inputs) {
      for (int d = 1; d < loop.depth; ++d) launch.strides.push_back(below(3) * below(30));
      const int unit = input.access == Access::contiguous ? 1 : 0;
      launch.strides.push_back(input.access == Access::strided ? below(5) : unit);
    }
    const auto elements = static_cast<int>(launch.elements());
    launch.begin = below(2) * below(elements / 2 + 1);
    launch.end = elements - below(2) * below(elements / 2 + 1);
    return launch;
  }

  double value() { return below(20) == 0 ? one_of(kAwkwardValues) : (below(6001) - 3000) / 1000.0; }

 private:
  int below(int limit) { return static_cast<int>(random_() % static_cast<unsigned>(limit)); }

  template <class Items>
  Items::value_type one_of(const Items& items) {
    return items.at(random_() % items.size());
  }

  int value_of(const Loop& loop, Type type) {
    for (;;) {
      const int i = below(static_cast<int>(loop.body.size()));
      if (loop.body[static_cast<size_t>(i)].type == type) return i;
    }
  }

  void grow(Loop& loop) {
    const Type type = one_of(std::array{Type::f32, Type::f64});
    const int a = value_of(loop, type);
    const int b = value_of(loop, type);
    const int p = value_of(loop, Type::boolean);
    const int q = value_of(loop, Type::boolean);
    loop.body.push_back(one_of(std::to_array<Instruction>({
        {one_of(kArithmetic), type, a, b},
        {one_of(kArithmetic), type, b, a},
        {one_of(kFunctions), type, a},
        {one_of(std::array{Opcode::neg, Opcode::abs, Opcode::sqrt}), type, a},
        {one_of(kComparisons), Type::boolean, a, b},
        {one_of(std::array{Opcode::logical_and, Opcode::logical_or}), Type::boolean, p, q},
        {Opcode::cast, one_of(kAllTypes), one_of(std::array{a, b, p})},
        {Opcode::select, type, p, a, b},
    })));
  }

  std::mt19937 random_;
};

// --gtest_random_seed=N tries other loops.
TEST(CppEmitter, RandomLoopsMatchTheInterpreter) {
  const auto seed = static_cast<unsigned>(GTEST_FLAG_GET(random_seed));
  RandomLoops random(seed);
  std::vector<Loop> loops(20);
  std::ranges::generate(loops, [&] { return random.loop(); });
  const auto kernels = build_afresh(loops);
  const Interpreter interpreter({RandomLoops::kFunctions.begin(), RandomLoops::kFunctions.end()});
  const auto fill = [&](size_t, int64_t) { return random.value(); };
  for (size_t k = 0; k < loops.size(); ++k) {
    for (int trial = 0; trial < 5; ++trial) {
      ASSERT_TRUE(agrees(interpreter, loops[k], kernels[k], random.launch(loops[k]), fill))
          << "seed " << seed << '\n'
          << emit_cpp(loops[k]).definition;
    }
  }
}

}  // namespace
}  // namespace headrace::codegen
