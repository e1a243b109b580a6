// Activations and their backwards, whose first argument is the gradient.
#include <numbers>

#include "headrace/compile/formulas/rules.h"

namespace headrace::compile {
namespace {

using codegen::Opcode;

constexpr double kSqrtHalf = std::numbers::sqrt2 / 2;
constexpr double kSqrtTwoOverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
// (1 + tanh u) / 2 is sigmoid 2u, and 2u is v (linear + cubic v^2).
constexpr double kGeluLinear = 2 * kSqrtTwoOverPi;
constexpr double kGeluCubic = 0.044715 * kGeluLinear;

Expression gelu_gate(Expression v, std::string_view approximation) {
  if (approximation != "tanh") return 0.5 * (1 + (kSqrtHalf * v).apply(Opcode::erf));
  return (v * (kGeluLinear + kGeluCubic * (v * v))).apply(Opcode::sigmoid);
}

Computed gelu_backward(Operands& x) {
  const Expression v = x[1];
  const Expression gate = gelu_gate(v, x.text(2));
  const Expression slope = x.text(2) == "tanh"
                               ? gate * (1 - gate) * (kGeluLinear + 3 * kGeluCubic * (v * v))
                               : kSqrtTwoOverPi / 2 * (-0.5 * (v * v)).apply(Opcode::exp);
  return x[0] * (gate + v * slope);
}

Computed silu_backward(Operands& x) {
  const Expression v = x[1];
  const Expression gate = v.apply(Opcode::sigmoid);
  return x[0] * gate * (1 + v * (1 - gate));
}

// `value` where `sign` is positive, and `slope` times it elsewhere.
Expression leak(Expression sign, Expression value, Expression slope) {
  return (sign.number(0) < sign).select(value, value * slope);
}

Expression between(Expression v, Expression low, Expression high) {
  return v.apply(Opcode::maximum, low).apply(Opcode::minimum, high);
}

Expression hard_gate(Expression v) { return between(3 + v, v.number(0), v.number(6)); }

// ATen divides on the CPU, and on a GPU multiplies by a float, in double precision too.
Expression sixth(Operands& x, Expression v) {
  return x.result_type().device.is_cpu() ? v / v.number(6) : 1.0F / 6 * v;
}

Computed hardtanh_backward(Operands& x) {
  return (x[2] < x[1]).apply(Opcode::logical_and, x[1] < x[3]).select(x[0], x.constant(0));
}

// ATen's sixth is a float in double precision too.
Computed hardsigmoid_backward(Operands& x) {
  return (x[1].apply(Opcode::abs) < x.constant(3)).select(1.0F / 6 * x[0], x.constant(0));
}

Computed hardswish_backward(Operands& x) {
  const Expression v = x[1];
  const Expression inside = (v < v.number(3)).select(x[0] * (0.5 + v / v.number(3)), x[0]);
  return (v <= v.number(-3)).select(x.constant(0), inside);
}

// Its arguments are alpha, the scale of the output and that of the input.
Computed elu(Operands& x) {
  const Expression v = x[0];
  return (v <= v.number(0)).select((v * x[3]).apply(Opcode::expm1) * (x[1] * x[2]), v * x[2]);
}

Computed elu_backward(Operands& x) {
  const Expression v = x[5];
  const Expression scale = x[1] * x[2];
  const Expression slope = x.option(4).toBool() ? v + scale : scale * (v * x[3]).apply(Opcode::exp);
  return (v <= v.number(0)).select(x[0] * x[3] * slope, x[0] * x[2]);
}

Expression soft_relu(Expression v) { return v.apply(Opcode::exp).apply(Opcode::log1p); }

Computed softplus(Operands& x) {
  const Expression scaled = x[0] * x[1];
  return (x[2] < scaled).select(x[0], soft_relu(scaled) / x[1]);
}

Computed softplus_backward(Operands& x) {
  const Expression scaled = x[1] * x[2];
  return (x[3] < scaled).select(x[0], x[0] * scaled.apply(Opcode::sigmoid));
}

Computed mish_backward(Operands& x) {
  const Expression v = x[1];
  const Expression gate = soft_relu(v).apply(Opcode::tanh);
  return x[0] * (gate + v * v.apply(Opcode::sigmoid) * (1 - gate * gate));
}

}  // namespace

Rules activation_rules() {
  using X = Operands&;
  return {
      {"relu", [](X x) -> Computed { return x[0].apply(Opcode::maximum, x.constant(0)); }},
      {"threshold_backward",
       [](X x) -> Computed { return (x[1] <= x[2]).select(x.constant(0), x[0]); }},
      {"leaky_relu", [](X x) -> Computed { return leak(x[0], x[0], x[1]); }},
      {"leaky_relu_backward", [](X x) -> Computed { return leak(x[1], x[0], x[2]); }},
      {"tanh_backward", [](X x) -> Computed { return x[0] * (1 - x[1] * x[1]); }},
      {"sigmoid_backward", [](X x) -> Computed { return x[0] * (1 - x[1]) * x[1]; }},
      {"silu", [](X x) -> Computed { return x[0] * x[0].apply(Opcode::sigmoid); }},
      {"silu_backward", silu_backward},
      {"gelu", [](X x) -> Computed { return x[0] * gelu_gate(x[0], x.text(1)); }},
      {"gelu_backward", gelu_backward},
      {"hardtanh", [](X x) -> Computed { return between(x[0], x[1], x[2]); }},
      {"hardtanh_backward", hardtanh_backward},
      {"hardsigmoid", [](X x) -> Computed { return sixth(x, hard_gate(x[0])); }},
      {"hardsigmoid_backward", hardsigmoid_backward},
      {"hardswish", [](X x) -> Computed { return sixth(x, x[0] * hard_gate(x[0])); }},
      {"hardswish_backward", hardswish_backward},
      {"elu", elu},
      {"elu_backward", elu_backward},
      {"softplus", softplus},
      {"softplus_backward", softplus_backward},
      {"mish", [](X x) -> Computed { return x[0] * soft_relu(x[0]).apply(Opcode::tanh); }},
      {"mish_backward", mish_backward},
      {"native_dropout_backward", [](X x) -> Computed { return x[0] * x[1] * x[2]; }},
  };
}

}  // namespace headrace::compile
