#include "headrace/pipeline/outputs.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include <algorithm>
#include <utility>

#include "headrace/pipeline/loss.h"

namespace headrace::pipeline {
namespace {

// For each value, whether it is computed from an argument that is split.
std::vector<bool> follow_batch(const Call& call, const graph::Capture& capture) {
  std::vector<graph::ValueId> roots;
  for (const graph::Source& source : capture.sources) {
    if (source.kind == graph::Source::Kind::argument && call.inputs[source.index].dim) {
      roots.push_back(source.value);
    }
  }
  return capture.graph.descendants(roots);
}

// squeeze() takes the batch dimension from a micro-batch of one row.
c10::DimVector squeezed(c10::DimVector sizes) {
  sizes.erase(std::ranges::remove(sizes, 1).begin(), sizes.end());
  return sizes;
}

c10::DimVector grown(c10::DimVector sizes, int64_t dim, int64_t rows) {
  sizes[dim] *= rows;
  return sizes;
}

// The one dimension that is in proportion to the rows, and the output's shape for one row.
std::optional<std::pair<int64_t, c10::DimVector>> find_batch_dim(
    const std::vector<OutputShapes>& shapes, size_t output) {
  const OutputShapes& largest = *std::ranges::max_element(shapes, {}, &OutputShapes::rows);
  std::optional<std::pair<int64_t, c10::DimVector>> found;
  for (int64_t dim = 0; dim < std::ssize(largest.sizes[output]); ++dim) {
    c10::DimVector row = largest.sizes[output];
    row[dim] /= largest.rows;
    const auto fits = [&](const OutputShapes& each) {
      const c10::DimVector& actual = each.sizes[output];
      const c10::DimVector expected = grown(row, dim, each.rows);
      return actual.size() == row.size() ? actual == expected
                                         : squeezed(actual) == squeezed(expected);
    };
    if (!std::ranges::all_of(shapes, fits)) continue;
    if (found) return std::nullopt;
    found.emplace(dim, row);
  }
  return found;
}

void check_same_count(const Call& call, const std::vector<OutputShapes>& shapes) {
  for (const OutputShapes& each : shapes) {
    if (each.sizes.size() == shapes[0].sizes.size()) continue;
    fail(call.name, ": the model returns ", counted(shapes[0].sizes.size(), "tensor"),
         " for one micro-batch and ", each.sizes.size(),
         " for another. Return the same structure on every branch.");
  }
}

}  // namespace

OutputShapes::OutputShapes(int64_t rows, const graph::Capture& capture) : rows(rows) {
  for (const graph::Output& output : capture.outputs) sizes.push_back(output.ref.type.sizes);
}

graph::Tensors gather_outputs(Batch& batch) {
  graph::Tensors gathered;
  for (MicroBatch& microbatch : batch.microbatches) {
    for (const graph::Output& output : microbatch.capture().outputs) {
      const at::Tensor tensor = microbatch.evaluate(output.ref);
      gathered.push_back(dispatch::tensor_over(tensor.storage(), graph::TensorType::of(tensor)));
    }
  }
  return gathered;
}

Joining::Joining(const Call& call, Batch& batch, const std::vector<OutputShapes>& shapes,
                 Reduction reduction)
    : batch_(batch), rules_(shapes[0].sizes.size()) {
  if (batch.microbatches.size() == 1) return;
  check_same_count(call, shapes);
  const MicroBatch& first = batch.microbatches[0];
  const std::vector<bool> follows = follow_batch(call, first.capture());
  for (size_t i = 0; i < rules_.size(); ++i) {
    const graph::Output& output = first.capture().outputs[i];
    const bool is_fixed = std::ranges::all_of(
        shapes, [&](const OutputShapes& each) { return each.sizes[i] == shapes[0].sizes[i]; });
    if (is_fixed && !follows[output.ref.value]) continue;
    if (const auto found = find_batch_dim(shapes, i)) {
      rules_[i] = {.way = Way::concatenate, .dim = found->first, .row_sizes = found->second};
      if (found->second[found->first] <= 1) continue;
      warning_ = concat(
          call.name, ": output ", i, " merges the rows with another dimension. It is joined ",
          "as flatten() would order it, row after row. To be sure, keep the batch dimension.");
    } else if (is_fixed && output.ref.type.dim() == 0 &&
               output.reduced.kind != graph::Reduced::Kind::other) {
      const bool sums = reduction_of(first, i).value_or(reduction) == Reduction::sum;
      rules_[i].way = sums || !c10::isFloatingType(output.ref.type.dtype) ? Way::sum : Way::mean;
    } else {
      fail(call.name, ": output ", i, " is ", output.ref.type, " for ",
           counted(first.chunk().rows, "row"),
           ", with no dimension along which to join the micro-batches. Select from the batch, or "
           "reduce over it, outside the model.");
    }
  }
}

at::Tensor Joining::mean_of(size_t output, const graph::Tensors& parts) const {
  double total = 0;
  for (MicroBatch& microbatch : batch_.microbatches) total += count_of(microbatch, output);
  graph::Tensors terms;
  for (size_t i = 0; i < parts.size(); ++i) {
    const double count = count_of(batch_.microbatches[i], output);
    if (count != 0 || total == 0) terms.push_back(parts[i].mul(count / total));
  }
  return at::stack(terms).sum();
}

at::Tensor Joining::join(size_t output, graph::Tensors parts) const {
  const Rule& rule = rules_[output];
  if (rule.way == Way::first) return parts[0].clone();
  if (rule.way == Way::sum) return at::stack(parts).sum();
  if (rule.way == Way::mean) return mean_of(output, parts);
  for (size_t i = 0; i < parts.size(); ++i) {
    parts[i] =
        parts[i].reshape(grown(rule.row_sizes, rule.dim, batch_.microbatches[i].chunk().rows));
  }
  return at::cat(parts, rule.dim);
}

graph::Tensors Joining::join(const graph::Tensors& gathered) const {
  graph::Tensors joined;
  for (size_t output = 0; output < rules_.size(); ++output) {
    graph::Tensors parts;
    for (size_t i = output; i < gathered.size(); i += rules_.size()) parts.push_back(gathered[i]);
    joined.push_back(join(output, std::move(parts)));
  }
  return joined;
}

}  // namespace headrace::pipeline
