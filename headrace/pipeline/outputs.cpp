#include "headrace/pipeline/outputs.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include <algorithm>
#include <numeric>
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

}  // namespace

bool needs_probe(const Gathered& gathered) {
  const Outputs& first = gathered.microbatches.front();
  if (gathered.knows_rows || gathered.microbatches.size() == 1 ||
      first.rows != gathered.microbatches.back().rows)
    return false;
  for (size_t i = 0; i < first.tensors.size(); ++i) {
    const c10::IntArrayRef sizes = first.tensors[i].tensor.sizes();
    const bool is_lone_matrix =
        first.tensors.size() == 1 && sizes.size() == 2 && sizes[0] == first.rows;
    if (sizes.empty() || is_lone_matrix) continue;
    if (std::ranges::count(sizes, first.rows) != 1 || !gathered.follows_batch[i]) return true;
  }
  return false;
}

at::Tensor join_rows(const graph::Tensors& parts, const std::vector<int64_t>& rows, RowDim where) {
  const auto largest = std::ranges::max_element(rows);
  std::vector<int64_t> sizes = parts[largest - rows.begin()].sizes().vec();
  sizes[where.dim] /= *largest * where.inner;
  sizes.insert(sizes.begin() + where.dim + 1, 0);
  graph::Tensors blocks;
  for (size_t i = 0; i < parts.size(); ++i) {
    sizes[where.dim + 1] = rows[i] * where.inner;
    blocks.push_back(parts[i].reshape(sizes));
  }
  return at::cat(blocks, where.dim + 1).flatten(where.dim, where.dim + 1);
}

Joining::Joining(const Call& call, const Gathered& gathered, Reduction reduction)
    : rules_(gathered.microbatches[0].tensors.size()) {
  if (gathered.microbatches.size() == 1) return;
  const std::vector<OutputShapes> shapes = shapes_of(call, gathered);
  for (size_t i = 0; i < rules_.size(); ++i) {
    const at::Tensor& first = gathered.microbatches[0].tensors[i].tensor;
    if (gathered.knows_rows) {
      if (gathered.microbatches[0].tensors[i].rows) rules_[i].way = Way::rows;
      continue;
    }
    const bool is_fixed = std::ranges::all_of(
        shapes, [&](const OutputShapes& each) { return each.sizes[i] == shapes[0].sizes[i]; });
    if (is_fixed && !gathered.follows_batch[i]) continue;
    if (const auto found = find_batch_dim(call, shapes, i)) {
      rules_[i] = {.way = Way::concatenate, .dim = found->first, .row_sizes = found->second};
      if (found->second[found->first] <= 1) continue;
      warning_ = concat(
          call.name, ": output ", i, " merges the rows with another dimension. It is joined ",
          "as flatten() would order it, row after row. To be sure, keep the batch dimension.");
    } else if (is_fixed && first.dim() == 0) {
      rules_[i].way =
          reduction == Reduction::sum || !first.is_floating_point() ? Way::sum : Way::mean;
    } else {
      fail(call.name, ": output ", i, " is ", graph::TensorType::of(first), " for ",
           counted(shapes[0].rows, "row"),
           ", with no dimension along which to join the micro-batches. Select from the batch, or "
           "reduce over it, outside the model.");
    }
  }
}

at::Tensor Joining::join(const Gathered& gathered, size_t output) const {
  const Rule& rule = rules_[output];
  const Output& first = gathered.microbatches[0].tensors[output];
  if (rule.way == Way::first) return gathered.is_fresh ? first.tensor : first.tensor.clone();
  graph::Tensors parts;
  std::vector<int64_t> rows;
  for (const Outputs& outputs : gathered.microbatches) {
    parts.push_back(outputs.tensors[output].tensor);
    rows.push_back(outputs.rows);
  }
  if (rule.way == Way::rows) return join_rows(parts, rows, first.rows.value());
  const auto total = static_cast<double>(std::reduce(rows.begin(), rows.end()));
  for (size_t i = 0; i < parts.size(); ++i) {
    if (rule.way == Way::mean) parts[i] = parts[i].mul(static_cast<double>(rows[i]) / total);
    if (rule.way == Way::concatenate)
      parts[i] = parts[i].reshape(grown(rule.row_sizes, rule.dim, rows[i]));
  }
  return rule.way == Way::concatenate ? at::cat(parts, rule.dim) : at::stack(parts).sum();
}

graph::Tensors Joining::join(const Gathered& gathered) const {
  const dispatch::NoAutocast no_autocast;
  graph::Tensors joined;
  for (size_t output = 0; output < rules_.size(); ++output)
    joined.push_back(join(gathered, output));
  return joined;
}

std::vector<bool> find_followers(const std::vector<Outputs>& microbatches) {
  const Outputs& first = microbatches[0];
  std::vector<bool> follows;
  for (const Output& output : first.tensors) {
    const size_t index = follows.size();
    const auto differs = [&](const Outputs& each) {
      return index >= each.tensors.size() || !each.tensors[index].tensor.equal(output.tensor);
    };
    // A model's only output is not taken for a constant, though the rows may all be alike.
    follows.push_back((first.tensors.size() == 1 && output.tensor.dim() > 0) ||
                      (output.tensor.dim() == 0 && output.requires_grad) ||
                      std::ranges::any_of(microbatches, differs));
  }
  return follows;
}

}  // namespace headrace::pipeline
