#include "headrace/compile/formulas.h"

#include <numbers>
#include <unordered_map>

namespace headrace::compile {
namespace {

using codegen::Opcode;
using Computed = std::optional<Expression>;

constexpr double kSqrtHalf = std::numbers::sqrt2 / 2;
constexpr double kSqrtTwoOverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double kGeluCubic = 0.044715;

template <Opcode Code>
Computed unary(const Operands& x) {
  return x[0].apply(Code);
}

template <Opcode Code, size_t Left = 0>
Computed binary(const Operands& x) {
  const Expression left = x[Left];
  return left.apply(Code, x[1 - Left]);
}

// The third argument scales the second.
template <Opcode Code, size_t Left = 0>
Computed scaled(const Operands& x) {
  const Expression left = x[Left];
  return left.apply(Code, x.number(2) == 1 ? x[1 - Left] : x[2] * x[1 - Left]);
}

Computed power(const Operands& x) {
  const std::optional<double> exponent = x.number(1);
  const Expression base = x[0];
  if (exponent == 1) return base;
  if (exponent == 2) return base * base;
  if (exponent == 3) return base * base * base;
  if (exponent == 0.5) return base.apply(Opcode::sqrt);
  if (exponent == -0.5) return 1 / base.apply(Opcode::sqrt);
  if (exponent == -1) return 1 / base;
  return std::nullopt;
}

Computed clamp(const Operands& x) {
  const Expression low = x.has(1) ? x[0].apply(Opcode::maximum, x[1]) : x[0];
  return x.has(2) ? low.apply(Opcode::minimum, x[2]) : low;
}

Expression gelu_tanh(Expression v) {
  return (kSqrtTwoOverPi * (v + kGeluCubic * (v * v * v))).apply(Opcode::tanh);
}

Computed gelu(const Operands& x) {
  const Expression v = x[0];
  return 0.5 * v * (1 + (x.text(1) == "tanh" ? gelu_tanh(v) : (kSqrtHalf * v).apply(Opcode::erf)));
}

Computed gelu_backward(const Operands& x) {
  const Expression v = x[1];
  if (x.text(2) == "tanh") {
    const Expression t = gelu_tanh(v);
    const Expression slope = kSqrtTwoOverPi * (1 + 3 * kGeluCubic * (v * v));
    return x[0] * (0.5 * (1 + t) + 0.5 * v * (1 - t * t) * slope);
  }
  const Expression density = kSqrtTwoOverPi / 2 * (-0.5 * (v * v)).apply(Opcode::exp);
  return x[0] * (0.5 * (1 + (kSqrtHalf * v).apply(Opcode::erf)) + v * density);
}

Computed silu_backward(const Operands& x) {
  const Expression v = x[1];
  const Expression gate = v.apply(Opcode::sigmoid);
  return x[0] * gate * (1 + v * (1 - gate));
}

// `value` where `sign` is positive, and `slope` times it elsewhere.
Expression leak(Expression sign, Expression value, Expression slope) {
  return (sign.number(0) < sign).select(value, value * slope);
}

}  // namespace

Formula find_formula(std::string_view name) {
  using X = const Operands&;
  static const std::unordered_map<std::string_view, Formula> formulas{
      {"clone", [](X x) -> Computed { return x[0]; }},
      {"_to_copy", [](X x) -> Computed { return x[0]; }},
      {"copy", [](X x) -> Computed { return x[1]; }},
      {"neg", unary<Opcode::neg>},
      {"abs", unary<Opcode::abs>},
      {"sqrt", unary<Opcode::sqrt>},
      {"exp", unary<Opcode::exp>},
      {"expm1", unary<Opcode::expm1>},
      {"log", unary<Opcode::log>},
      {"log1p", unary<Opcode::log1p>},
      {"sin", unary<Opcode::sin>},
      {"cos", unary<Opcode::cos>},
      {"tanh", unary<Opcode::tanh>},
      {"erf", unary<Opcode::erf>},
      {"sigmoid", unary<Opcode::sigmoid>},
      {"reciprocal", [](X x) -> Computed { return 1 / x[0]; }},
      {"rsqrt", [](X x) -> Computed { return 1 / x[0].apply(Opcode::sqrt); }},
      {"pow", power},
      {"add", scaled<Opcode::add>},
      {"sub", scaled<Opcode::sub>},
      {"rsub", scaled<Opcode::sub, 1>},
      {"mul", binary<Opcode::mul>},
      {"div", [](X x) { return x.has(2) ? std::nullopt : binary<Opcode::div>(x); }},
      {"addcmul", [](X x) -> Computed { return x[0] + x[3] * x[1] * x[2]; }},
      {"addcdiv", [](X x) -> Computed { return x[0] + x[3] * x[1] / x[2]; }},
      {"maximum", binary<Opcode::maximum>},
      {"minimum", binary<Opcode::minimum>},
      {"clamp_min", binary<Opcode::maximum>},
      {"clamp_max", binary<Opcode::minimum>},
      {"clamp", clamp},
      {"lt", binary<Opcode::less>},
      {"le", binary<Opcode::less_equal>},
      {"gt", binary<Opcode::less, 1>},
      {"ge", binary<Opcode::less_equal, 1>},
      {"eq", binary<Opcode::equal>},
      {"ne", binary<Opcode::not_equal>},
      {"logical_not", [](X x) -> Computed { return x.mask(0).apply(Opcode::logical_not); }},
      {"logical_and",
       [](X x) -> Computed { return x.mask(0).apply(Opcode::logical_and, x.mask(1)); }},
      {"logical_or",
       [](X x) -> Computed { return x.mask(0).apply(Opcode::logical_or, x.mask(1)); }},
      {"where", [](X x) -> Computed { return x.mask(0).select(x[1], x[2]); }},
      {"masked_fill", [](X x) -> Computed { return x.mask(1).select(x[2], x[0]); }},
      {"relu", [](X x) -> Computed { return x[0].apply(Opcode::maximum, x[0].number(0)); }},
      {"threshold_backward",
       [](X x) -> Computed { return (x[1] <= x[2]).select(x[0].number(0), x[0]); }},
      {"leaky_relu", [](X x) -> Computed { return leak(x[0], x[0], x[1]); }},
      {"leaky_relu_backward", [](X x) -> Computed { return leak(x[1], x[0], x[2]); }},
      {"tanh_backward", [](X x) -> Computed { return x[0] * (1 - x[1] * x[1]); }},
      {"sigmoid_backward", [](X x) -> Computed { return x[0] * (1 - x[1]) * x[1]; }},
      {"silu", [](X x) -> Computed { return x[0] * x[0].apply(Opcode::sigmoid); }},
      {"silu_backward", silu_backward},
      {"gelu", gelu},
      {"gelu_backward", gelu_backward},
      {"native_dropout_backward", [](X x) -> Computed { return x[0] * x[1] * x[2]; }},
  };
  const auto found = formulas.find(name);
  return found != formulas.end() ? found->second : nullptr;
}

}  // namespace headrace::compile
