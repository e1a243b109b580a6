// Operators that only place elements: copies, fills, concatenation, padding and slices' backwards.
#include <algorithm>

#include "headrace/compile/formulas/rules.h"

namespace headrace::compile {
namespace {

constexpr size_t kMostPieces = 8;

template <int Value>
Computed filled(Operands& x) {
  x.loses_alone();
  return x.constant(Value);
}

template <size_t Index>
Computed filled_from(Operands& x) {
  if (!x.keeps_precision()) return std::nullopt;
  x.loses_alone();
  return x[Index];
}

// From 0, by 1.
Computed count_up(Operands& x) {
  if (!x.overload().empty() || !c10::isIntegralType(x.result_type().dtype, /*includeBool=*/false))
    return std::nullopt;
  x.loses_alone();
  return x.position(0);
}

graph::Ref unsqueezed(graph::Ref ref, int64_t dim) {
  ref.type.sizes.insert(ref.type.sizes.begin() + dim, 1);
  ref.type.strides.insert(ref.type.strides.begin() + dim, 0);
  return ref;
}

template <bool AddsDim>
Computed concatenate(Operands& x) {
  if (x.tensors(0).size() > kMostPieces || !x.option(1).isInt()) return std::nullopt;
  const int64_t dim = dim_in(x.result_type(), x.option(1));
  for (const graph::Ref& piece : x.tensors(0))
    x.append(AddsDim ? unsqueezed(piece, dim) : piece, dim);
  x.loses_alone();
  return std::nullopt;
}

// A negative `start` counts from the end.
Computed place(Operands& x, const graph::Ref& piece, int64_t dim, int64_t start,
               double around = 0) {
  const int64_t size = x.result_type().sizes[dim];
  const int64_t before = std::clamp<int64_t>(start < 0 ? start + size : start, 0, size);
  x.append_constant(around, before, dim);
  x.append(piece, dim);
  x.append_constant(around, std::max<int64_t>(size - before - piece.type.sizes[dim], 0), dim);
  x.loses_alone();
  return std::nullopt;
}

Computed slice_backward(Operands& x) {
  if (x.option(5).toInt() != 1 || x.type(0).dim() != x.result_type().dim()) return std::nullopt;
  return place(x, x.tensors(0)[0], dim_in(x.result_type(), x.option(2)), x.option(3).toInt());
}

Computed select_backward(Operands& x) {
  if (x.type(0).dim() + 1 != x.result_type().dim()) return std::nullopt;
  const int64_t dim = dim_in(x.result_type(), x.option(2));
  return place(x, unsqueezed(x.tensors(0)[0], dim), dim, x.option(3).toInt());
}

// Along one dimension. The widths come in pairs, from the last dimension.
Computed pad(Operands& x) {
  std::vector<int64_t> widths = x.option(1).toIntVector();
  const auto widest = std::ranges::max_element(widths);
  if (widths.empty() || std::ranges::min(widths) < 0) return std::nullopt;
  const int64_t pair = (widest - widths.begin()) / 2;
  const int64_t before = widths[2 * pair];
  widths[2 * pair] = widths[(2 * pair) + 1] = 0;
  if (std::ranges::max(widths) > 0) return std::nullopt;
  return place(x, x.tensors(0)[0], x.type(0).dim() - 1 - pair, before, x.number(2).value_or(0));
}

}  // namespace

Rules assembly_rules() {
  using X = Operands&;
  return {
      {"clone", [](X x) -> Computed { return x.raw(0); }},
      {"_to_copy", [](X x) -> Computed { return x.raw(0); }},
      {"copy", [](X x) -> Computed { return x.raw(1); }},
      {"zero", filled<0>},
      {"zeros", filled<0>},
      {"zeros_like", filled<0>},
      {"new_zeros", filled<0>},
      {"ones", filled<1>},
      {"ones_like", filled<1>},
      {"new_ones", filled<1>},
      {"scalar_tensor", filled_from<0>},
      {"fill", filled_from<1>},
      {"full", filled_from<1>},
      {"full_like", filled_from<1>},
      {"arange", count_up},
      {"cat", concatenate<false>},
      {"stack", concatenate<true>},
      {"slice_backward", slice_backward},
      {"select_backward", select_backward},
      {"constant_pad_nd", pad},
  };
}

}  // namespace headrace::compile
