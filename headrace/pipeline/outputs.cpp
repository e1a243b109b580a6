#include "headrace/pipeline/outputs.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include <algorithm>
#include <utility>

#include "headrace/base/error.h"
#include "headrace/dispatch/modes.h"
#include "headrace/pipeline/microbatch.h"

namespace headrace::pipeline {
namespace {

// squeeze() takes the batch dimension from a micro-batch of one row.
c10::DimVector squeezed(c10::DimVector sizes) {
  sizes.erase(std::ranges::remove(sizes, 1).begin(), sizes.end());
  return sizes;
}

c10::DimVector grown(c10::DimVector sizes, int64_t dim, int64_t rows) {
  sizes[dim] *= rows;
  return sizes;
}

// A dimension that is in proportion to the rows, and the output's shape for one row.
using BatchDim = std::pair<int64_t, c10::DimVector>;

std::vector<BatchDim> batch_dims(const std::vector<OutputShapes>& shapes, size_t output) {
  const OutputShapes& largest = *std::ranges::max_element(shapes, {}, &OutputShapes::rows);
  std::vector<BatchDim> found;
  for (int64_t dim = 0; dim < std::ssize(largest.sizes[output]); ++dim) {
    c10::DimVector row = largest.sizes[output];
    row[dim] /= largest.rows;
    const auto fits = [&](const OutputShapes& each) {
      const c10::DimVector& actual = each.sizes[output];
      const c10::DimVector expected = grown(row, dim, each.rows);
      return actual.size() == row.size() ? actual == expected
                                         : squeezed(actual) == squeezed(expected);
    };
    if (std::ranges::all_of(shapes, fits)) found.emplace_back(dim, row);
  }
  return found;
}

// One number of rows does not show which dimension follows them. The likeliest has as many entries
// as there are rows, where the first argument has its rows.
std::optional<BatchDim> find_batch_dim(const Call& call, const std::vector<OutputShapes>& shapes,
                                       size_t output) {
  const std::vector<BatchDim> found = batch_dims(shapes, output);
  if (found.size() == 1) return found[0];
  if (found.empty() || shapes.front().rows != shapes.back().rows) return std::nullopt;
  const Input& first = first_split(call);
  const int64_t split = c10::maybe_wrap_dim(*first.dim, first.tensor.dim());
  return std::ranges::min(found, {}, [&](const BatchDim& each) {
    return std::pair(each.second[each.first] != 1, each.first != split);
  });
}

std::vector<OutputShapes> shapes_of(const Call& call, const Gathered& gathered) {
  std::vector<OutputShapes> shapes;
  for (const Outputs& outputs : gathered.microbatches) {
    OutputShapes& own = shapes.emplace_back(OutputShapes{.rows = outputs.rows});
    for (const Output& output : outputs.tensors) own.sizes.emplace_back(output.tensor.sizes());
  }
  if (gathered.probe) shapes.push_back(*gathered.probe);
  for (const OutputShapes& each : shapes) {
    if (each.sizes.size() == shapes[0].sizes.size()) continue;
    fail(call.name, ": the model returns ", counted(shapes[0].sizes.size(), "tensor"),
         " for one micro-batch and ", each.sizes.size(),
         " for another. Return the same structure on every branch.");
  }
  return shapes;
}

std::vector<LossShare> parts_of(const Gathered& gathered, size_t output) {
  std::vector<LossShare> parts;
  for (const Outputs& outputs : gathered.microbatches) {
    const Output& own = outputs.tensors[output];
    parts.push_back({.rows = outputs.rows, .reduced = own.reduced, .value = own.tensor});
  }
  return parts;
}

at::Tensor mean_of(const std::vector<LossShare>& parts) {
  const double total = total_count(parts);
  graph::Tensors terms;
  for (const LossShare& part : parts) {
    if (part.count() != 0 || total == 0) terms.push_back(part.value.mul(part.count() / total));
  }
  return at::stack(terms).sum();
}

}  // namespace

Joining::Joining(const Call& call, const Gathered& gathered, Reduction reduction)
    : rules_(gathered.microbatches[0].tensors.size()) {
  if (gathered.microbatches.size() == 1) return;
  const std::vector<OutputShapes> shapes = shapes_of(call, gathered);
  for (size_t i = 0; i < rules_.size(); ++i) {
    const LossShare first = parts_of(gathered, i)[0];
    const bool is_fixed = std::ranges::all_of(
        shapes, [&](const OutputShapes& each) { return each.sizes[i] == shapes[0].sizes[i]; });
    if (is_fixed && !gathered.follows_batch[i]) continue;
    if (const auto found = find_batch_dim(call, shapes, i)) {
      rules_[i] = {.way = Way::concatenate, .dim = found->first, .row_sizes = found->second};
      if (found->second[found->first] <= 1) continue;
      warning_ = concat(
          call.name, ": output ", i, " merges the rows with another dimension. It is joined ",
          "as flatten() would order it, row after row. To be sure, keep the batch dimension.");
    } else if (is_fixed && first.value.dim() == 0 && !first.is_neither_sum_nor_mean()) {
      const bool sums = first.has_term(Reduction::sum) ||
                        (reduction == Reduction::sum && !first.has_term(Reduction::mean));
      rules_[i].way = sums || !first.value.is_floating_point() ? Way::sum : Way::mean;
    } else {
      fail(call.name, ": output ", i, " is ", graph::TensorType::of(first.value), " for ",
           counted(first.rows, "row"),
           ", with no dimension along which to join the micro-batches. Select from the batch, or "
           "reduce over it, outside the model.");
    }
  }
}

at::Tensor Joining::join(const Gathered& gathered, size_t output) const {
  const Rule& rule = rules_[output];
  const std::vector<LossShare> parts = parts_of(gathered, output);
  if (rule.way == Way::first) return parts[0].value.clone();
  if (rule.way == Way::mean) return mean_of(parts);
  graph::Tensors tensors;
  tensors.reserve(parts.size());
  for (const LossShare& part : parts) {
    tensors.push_back(rule.way == Way::sum
                          ? part.value
                          : part.value.reshape(grown(rule.row_sizes, rule.dim, part.rows)));
  }
  return rule.way == Way::sum ? at::stack(tensors).sum() : at::cat(tensors, rule.dim);
}

graph::Tensors Joining::join(const Gathered& gathered) const {
  const dispatch::NoAutocast no_autocast;
  graph::Tensors joined;
  for (size_t output = 0; output < rules_.size(); ++output)
    joined.push_back(join(gathered, output));
  return joined;
}

}  // namespace headrace::pipeline
