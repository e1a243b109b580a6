#include "headrace/compile/loop_nest.h"

#include <algorithm>
#include <iterator>

namespace headrace::compile {
namespace {

using graph::TensorType;

int64_t broadcast_stride(const TensorType& input, const TensorType& output, int64_t dim) {
  const int64_t own = dim - (output.dim() - input.dim());
  return own < 0 || input.sizes[own] == 1 ? 0 : input.strides[own];
}

// How far from its first element the input is read to make the output's element `index`.
int64_t distance(const TensorType& input, const TensorType& output, int64_t index) {
  int64_t total = 0;
  for (int64_t d = 0; d < output.dim(); ++d) {
    if (output.sizes[d] == 1) continue;
    total += index / output.strides[d] % output.sizes[d] * broadcast_stride(input, output, d);
  }
  return total;
}

}  // namespace

LoopNest::LoopNest(const Pointwise& code) : counts_{1, code.output.type.numel()} {
  const TensorType& output = code.output.type;
  std::set<int64_t> steps;
  for (int64_t d = 0; d < output.dim(); ++d) {
    if (output.sizes[d] > 1) steps.insert(output.strides[d]);
  }
  int64_t inner = 1;
  for (const int64_t step : steps) {
    const auto continues = [&](const graph::Ref& input) {
      return distance(input.type, output, step) ==
             distance(input.type, output, inner) * (step / inner);
    };
    if (std::ranges::all_of(code.inputs, continues)) continue;
    counts_.insert(step);
    inner = step;
  }
}

std::optional<LoopNest> LoopNest::joined(const LoopNest& other) const {
  LoopNest both = *this;
  both.counts_.insert(other.counts_.begin(), other.counts_.end());
  const auto fails_to_divide = [](int64_t inner, int64_t outer) { return outer % inner != 0; };
  if (*counts_.rbegin() != *other.counts_.rbegin() ||
      std::ranges::adjacent_find(both.counts_, fails_to_divide) != both.counts_.end()) {
    return std::nullopt;
  }
  return both;
}

std::vector<int64_t> LoopNest::sizes() const {
  std::vector<int64_t> sizes;
  for (auto outer = counts_.rbegin(); std::next(outer) != counts_.rend(); ++outer) {
    sizes.push_back(*outer / *std::next(outer));
  }
  return sizes.empty() ? std::vector<int64_t>{1} : sizes;
}

std::vector<int64_t> LoopNest::strides(const TensorType& input, const TensorType& output) const {
  std::vector<int64_t> strides;
  for (auto inner = std::next(counts_.rbegin()); inner != counts_.rend(); ++inner) {
    strides.push_back(distance(input, output, *inner));
  }
  return strides.empty() ? std::vector<int64_t>{1} : strides;
}

bool reads_in_step(const TensorType& input, const TensorType& output) {
  for (int64_t d = 0; d < output.dim(); ++d) {
    if (output.sizes[d] > 1 && broadcast_stride(input, output, d) != output.strides[d])
      return false;
  }
  return input.offset == 0;
}

}  // namespace headrace::compile
