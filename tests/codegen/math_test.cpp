// Each function of one value against the C library's, computed in a wider type.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numbers>
#include <random>
#include <vector>

#include "headrace/codegen/loop.h"
#include "tests/codegen/loops.h"

namespace headrace::codegen {
namespace {

struct MathCase {
  Opcode opcode;
  long double (*reference)(long double);
  double f32_ulps;
  double f64_ulps;
};

// glibc allows its vector functions 4 ulp.
constexpr auto kMathCases = std::to_array<MathCase>({
    {Opcode::neg, [](long double x) { return -x; }, 0, 0},
    {Opcode::abs, [](long double x) { return std::abs(x); }, 0, 0},
    {Opcode::sqrt, [](long double x) { return std::sqrt(x); }, 0.501, 0.501},
    {Opcode::exp, [](long double x) { return std::exp(x); }, 1.5, 4},
    {Opcode::expm1, [](long double x) { return std::expm1(x); }, 4, 4},
    {Opcode::log, [](long double x) { return std::log(x); }, 4, 4},
    {Opcode::log1p, [](long double x) { return std::log1p(x); }, 4, 4},
    {Opcode::sin, [](long double x) { return std::sin(x); }, 4, 4},
    {Opcode::cos, [](long double x) { return std::cos(x); }, 4, 4},
    {Opcode::tanh, [](long double x) { return std::tanh(x); }, 3, 4},
    {Opcode::erf, [](long double x) { return std::erf(x); }, 4, 4},
    {Opcode::sigmoid, [](long double x) { return 1 / (1 + std::exp(-x)); }, 3, 5},
});

/// Special values, every binade, and the ranges where the functions bend, overflow and underflow.
template <class T>
std::vector<T> math_arguments() {
  using Limits = std::numeric_limits<T>;
  std::vector<T> values{
      0,
      1,
      Limits::denorm_min(),
      Limits::min(),
      Limits::max(),
      Limits::infinity(),
      Limits::quiet_NaN(),
  };
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::uniform_real_distribution<T> unit(0, 1);
  for (int e = Limits::min_exponent - Limits::digits; e < Limits::max_exponent; ++e) {
    values.push_back(std::ldexp(1 + unit(random), e));
  }
  for (const T range : {T{1}, T{10}, -std::log(Limits::denorm_min()) + 5}) {
    for (int i = 0; i < 4000; ++i) values.push_back(range * unit(random));
  }
  for (int quarters = 1; quarters < 40'000; quarters += 1 + (quarters / 50)) {
    values.push_back(static_cast<T>(quarters * std::numbers::pi / 2));
  }
  for (const T edge : {std::log(Limits::max()), -std::log(Limits::min())}) {
    values.insert(values.end(), {std::nextafter(edge, T{0}), edge, std::nextafter(edge, 2 * edge)});
  }
  for (const T value : std::vector(values)) values.push_back(-value);
  return values;
}

/// Zeros, infinities and NaN must be exact.
template <class T>
long double error_in_ulps(T actual, long double exact) {
  using Limits = std::numeric_limits<T>;
  const auto rounded = static_cast<T>(exact);
  if (exact == 0 || !std::isfinite(rounded) || !std::isfinite(actual)) {
    return identical(actual, rounded) ? 0 : Limits::infinity();
  }
  const int exponent = std::max(std::ilogb(exact), Limits::min_exponent - 1);
  return std::abs(actual - exact) / std::ldexp(1.0L, exponent - Limits::digits + 1);
}

template <class T>
void expect_accurate(Type type, double MathCase::* limit) {
  std::vector<Loop> loops;
  loops.reserve(kMathCases.size());
  for (const MathCase& math : kMathCases) loops.push_back(unary_loop(math.opcode, type));
  const std::vector<KernelFunction> kernels = build_afresh(loops);
  const std::vector<T> x = math_arguments<T>();
  for (size_t k = 0; k < kernels.size(); ++k) {
    const MathCase& math = kMathCases.at(k);
    const std::vector<T> y = run_unary(kernels[k], x);
    for (size_t i = 0; i < x.size(); ++i) {
      if (error_in_ulps(y[i], math.reference(x[i])) <= math.*limit) continue;
      ADD_FAILURE() << name_of(math.opcode) << '(' << x[i] << ") gave " << y[i] << ", off by "
                    << error_in_ulps(y[i], math.reference(x[i])) << " ulp";
      break;
    }
  }
}

TEST(Math, IsAccurateInF32) { expect_accurate<float>(Type::f32, &MathCase::f32_ulps); }

TEST(Math, IsAccurateInF64) { expect_accurate<double>(Type::f64, &MathCase::f64_ulps); }

// In a batch, one function's pieces of the prelude can make up for those that another lacks.
TEST(Math, EachFunctionBuildsAlone) {
  for (const MathCase& math : kMathCases) {
    const KernelFunction kernel = build_afresh(std::array{unary_loop(math.opcode)})[0];
    EXPECT_LE(error_in_ulps(run_unary<float>(kernel, {0.5})[0], math.reference(0.5)),
              math.f32_ulps);
  }
}

TEST(Math, TheCosineReachesOneAndNeverPassesIt) {
  std::vector<float> x(20'000);
  for (size_t i = 0; i < x.size(); ++i) x[i] = static_cast<float>(i) * 0x1p-23F;
  const std::vector<float> y = run_unary(build_afresh(std::array{unary_loop(Opcode::cos)})[0], x);
  EXPECT_EQ(y[0], 1);
  EXPECT_EQ(std::ranges::max(y), 1);
}

TEST(Math, SaturatesExactly) {
  const auto kernels = build_afresh(
      std::array{unary_loop(Opcode::tanh), unary_loop(Opcode::sigmoid), unary_loop(Opcode::exp)});
  using Floats = std::vector<float>;
  EXPECT_EQ(run_unary<float>(kernels[0], {-1e30F, -10, 10, 1e30F}), (Floats{-1, -1, 1, 1}));
  EXPECT_EQ(run_unary<float>(kernels[1], {-1e30F, -105, 0, 18, 1e30F}), (Floats{0, 0, 0.5, 1, 1}));
  EXPECT_EQ(run_unary<float>(kernels[2], {-1e30F, -105, 0}), (Floats{0, 0, 1}));
}

}  // namespace
}  // namespace headrace::codegen
