// Arithmetic, functions of one number, comparisons, logic and selection.
#include "headrace/compile/formulas/rules.h"

namespace headrace::compile {
namespace {

using codegen::Opcode;

template <Opcode Code>
Computed unary(Operands& x) {
  return x[0].apply(Code);
}

template <Opcode Code>
Computed binary(Operands& x) {
  const Expression left = x[0];
  return left.apply(Code, x[1]);
}

template <Opcode Code>
Computed scaling(Operands& x) {
  const Expression left = x[0];
  return left.apply(Code, x.factor(1));
}

// The third argument scales the second. Only the CPU rounds a number to half precision first.
template <Opcode Code, size_t Left = 0>
Computed scaled(Operands& x) {
  const auto side = [&](size_t i) {
    return x.result_type().device.is_cpu() ? x.compared(i) : x[i];
  };
  const Expression left = side(Left);
  const Expression right = side(1 - Left);
  return left.apply(Code, x.number(2) == 1 ? right : x[2].to(right.type()) * right);
}

template <Opcode Code, size_t Left = 0>
Computed comparison(Operands& x) {
  const Expression left = x.compared(Left);
  return left.apply(Code, x.compared(1 - Left));
}

template <Opcode Code>
Computed logical(Operands& x) {
  const Expression left = x.mask(0);
  return left.apply(Code, x.mask(1));
}

Computed power(Operands& x) {
  const std::optional<double> exponent = x.number(1);
  const Expression base = x[0];
  if (exponent == 0) return base.number(1);
  if (exponent == 1) return base;
  if (exponent == 2) return base * base;
  if (exponent == 3) return base * base * base;
  if (exponent == -1) return 1 / base;
  if (exponent == -2) return 1 / (base * base);
  // In float16 ATen takes no square root, and so differs from one at -0 and -inf.
  if (x.result_type().dtype == c10::kHalf) return std::nullopt;
  if (exponent == 0.5) return base.apply(Opcode::sqrt);
  if (exponent == -0.5) return 1 / base.apply(Opcode::sqrt);
  return std::nullopt;
}

Computed clamp(Operands& x) {
  const Expression low = x.has(1) ? x[0].apply(Opcode::maximum, x[1]) : x[0];
  return x.has(2) ? low.apply(Opcode::minimum, x[2]) : low;
}

Computed sign(Operands& x) {
  const Expression v = x[0];
  return (v.number(0) < v).to(v.type()) - (v < v.number(0)).to(v.type());
}

Computed masked_fill(Operands& x) {
  if (!x.keeps_precision()) return std::nullopt;
  return x.mask(1).select(x[2], x[0]);
}

Computed bitwise_not(Operands& x) {
  return (x.type(0).dtype == c10::kBool ? x.mask(0) : x[0]).apply(Opcode::logical_not);
}

}  // namespace

Rules arithmetic_rules() {
  using X = Operands&;
  return {
      {"neg", unary<Opcode::neg>},
      {"abs", unary<Opcode::abs>},
      {"sign", sign},
      {"sgn", sign},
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
      {"mul", scaling<Opcode::mul>},
      {"div", [](X x) { return x.has(2) ? std::nullopt : scaling<Opcode::div>(x); }},
      {"addcmul", [](X x) -> Computed { return x[0] + x[3] * x[1] * x[2]; }},
      {"addcdiv", [](X x) -> Computed { return x[0] + x[3] * x[1] / x[2]; }},
      {"maximum", binary<Opcode::maximum>},
      {"minimum", binary<Opcode::minimum>},
      {"clamp_min", binary<Opcode::maximum>},
      {"clamp_max", binary<Opcode::minimum>},
      {"clamp", clamp},
      {"lt", comparison<Opcode::less>},
      {"le", comparison<Opcode::less_equal>},
      {"gt", comparison<Opcode::less, 1>},
      {"ge", comparison<Opcode::less_equal, 1>},
      {"eq", comparison<Opcode::equal>},
      {"ne", comparison<Opcode::not_equal>},
      {"isnan", [](X x) -> Computed { return x[0].apply(Opcode::not_equal, x[0]); }},
      {"logical_not", [](X x) -> Computed { return x.mask(0).apply(Opcode::logical_not); }},
      {"logical_and", logical<Opcode::logical_and>},
      {"logical_or", logical<Opcode::logical_or>},
      {"logical_xor", logical<Opcode::logical_xor>},
      {"bitwise_not", bitwise_not},
      {"bitwise_and", binary<Opcode::logical_and>},
      {"bitwise_or", binary<Opcode::logical_or>},
      {"bitwise_xor", binary<Opcode::logical_xor>},
      {"where", [](X x) -> Computed { return x.mask(0).select(x[1], x[2]); }},
      {"masked_fill", masked_fill},
  };
}

}  // namespace headrace::compile
