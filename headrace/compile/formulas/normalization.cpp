// Layer, group and batch norm. RMS norm reaches the graph as arithmetic and a mean.
#include "headrace/compile/formulas/rules.h"

namespace headrace::compile {
namespace {

using codegen::Opcode;

// Where a norm's weight is among its arguments, with the bias after it, and how they vary.
struct Affine {
  size_t weight;
  Dims dims;

  [[nodiscard]] Expression scale(Operands& x, Expression value) const {
    return x.has(weight) ? value * x.over(weight, dims) : value;
  }

  [[nodiscard]] Expression apply(Operands& x, Expression value) const {
    return x.has(weight + 1) ? scale(x, value) + x.over(weight + 1, dims) : scale(x, value);
  }
};

// Of each row of the first argument.
struct Moments {
  Expression mean;
  Expression centred;
  Expression variance;

  explicit Moments(Operands& x)
      : mean(x.over(0, x.all()).row_mean()),
        centred(x.over(0, x.all()) - mean),
        variance((centred * centred).row_mean()) {}
};

// Also gives the rows' means and reciprocal deviations, as the second and third results.
Expression standardize(Operands& x, Expression epsilon) {
  const auto [mean, centred, variance] = Moments(x);
  const Expression scale = 1 / (variance + epsilon).apply(Opcode::sqrt);
  x.give(1, mean, x.kept());
  x.give(2, scale, x.kept());
  return centred * scale;
}

// What a backward is given: the gradient, the input, and from `mean` on the saved statistics.
struct Saved {
  Expression gradient;
  Expression scale;
  Expression standardized;

  Saved(Operands& x, size_t mean, Dims rows)
      : gradient(x.over(0, x.all())),
        scale(x.over(mean + 1, rows)),
        standardized((x.over(1, x.all()) - x.over(mean, rows)) * scale) {}

  // From the gradient of the standardized input.
  [[nodiscard]] Expression input_gradient(Expression g) const {
    return scale * (g - g.row_mean() - standardized * (g * standardized).row_mean());
  }

  // For a weight and a bias that are the same all along a row.
  void give_affine_gradients(Operands& x) const {
    x.give(1, (gradient * standardized).row_sum(), x.kept());
    x.give(2, gradient.row_sum(), x.kept());
  }
};

void span_layer(Operands& x, size_t input) {
  const graph::TensorType& type = x.type(input);
  const size_t leading = type.sizes.size() - x.option(input + 1).toListRef().size();
  x.span(type, ~Dims() << leading);
}

Computed layer_norm(Operands& x) {
  span_layer(x, 0);
  return Affine{2, x.reduced()}.apply(x, standardize(x, x[4]));
}

Computed layer_norm_backward(Operands& x) {
  span_layer(x, 1);
  const Saved saved(x, 3, x.kept());
  x.give_column_sum(1, saved.gradient * saved.standardized, x.reduced());
  x.give_column_sum(2, saved.gradient, x.reduced());
  return saved.input_gradient(Affine{5, x.reduced()}.scale(x, saved.gradient));
}

// Group norm's space is [samples, groups, channels of a group, places].
constexpr Dims kChannels{0b0110};
constexpr Dims kWithinGroup{0b1100};

// From `first` on, the arguments are the samples, channels, places and groups.
void span_groups(Operands& x, size_t first, Dims reduced) {
  const auto count = [&](size_t i) { return x.option(first + i).toInt(); };
  x.span(graph::TensorType::contiguous({count(0), count(3), count(1) / count(3), count(2)},
                                       c10::kFloat, c10::kCPU),
         reduced);
}

Computed group_norm(Operands& x) {
  span_groups(x, 3, kWithinGroup);
  return Affine{1, kChannels}.apply(x, standardize(x, x[7]));
}

// The input's gradient and the others have different rows, so `decompose` parts them.
Computed group_norm_backward(Operands& x) {
  span_groups(x, 5, x.wants(0) ? kWithinGroup : ~kChannels);
  const Saved saved(x, 2, ~kWithinGroup);
  if (x.wants(0)) return saved.input_gradient(Affine{4, kChannels}.scale(x, saved.gradient));
  saved.give_affine_gradients(x);
  return std::nullopt;
}

// In training only, where capture has taken the running statistics' update out.
Computed batch_norm(Operands& x) {
  if (!x.option(5).toBool() || x.has(3) || x.has(4)) return std::nullopt;
  x.span(x.type(0), ~only(1));
  return Affine{1, x.kept()}.apply(x, standardize(x, x[7]));
}

// What capture put in that update's place. It shares its sums with the norm.
Computed batch_statistics(Operands& x) {
  if (x.has(1) || x.has(2)) return std::nullopt;
  x.span(x.type(0), ~only(1));
  const Moments moments(x);
  x.give(1, moments.variance, x.kept());
  return moments.mean;
}

Computed batch_norm_backward(Operands& x) {
  if (!x.option(7).toBool()) return std::nullopt;
  x.span(x.type(1), ~only(1));
  const Saved saved(x, 5, x.kept());
  saved.give_affine_gradients(x);
  return Affine{2, x.kept()}.scale(x, saved.input_gradient(saved.gradient));
}

}  // namespace

Rules normalization_rules() {
  return {
      {"native_layer_norm", layer_norm},
      {"native_layer_norm_backward", layer_norm_backward},
      {"native_group_norm", group_norm},
      {"native_group_norm_backward", group_norm_backward},
      {"native_batch_norm", batch_norm},
      {"native_batch_norm_backward", batch_norm_backward},
      {"batch_norm_update_stats", batch_statistics},
  };
}

}  // namespace headrace::compile
