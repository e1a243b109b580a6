#include "headrace/pipeline/outputs.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include <algorithm>

#include "headrace/pipeline/loss.h"

namespace headrace::pipeline {
namespace {

// For each output, whether it is computed from an argument that is split.
std::vector<bool> follow_batch(const Call& call, const graph::Capture& capture) {
  std::vector<graph::ValueId> roots;
  for (const graph::Source& source : capture.sources) {
    if (source.kind == graph::Source::Kind::argument && call.inputs[source.index].dim) {
      roots.push_back(source.value);
    }
  }
  const std::vector<bool> values = capture.graph.descendants(roots);
  std::vector<bool> outputs;
  outputs.reserve(capture.outputs.size());
  for (const graph::Output& output : capture.outputs) outputs.push_back(values[output.ref.value]);
  return outputs;
}

at::Tensor merge_scalars(Batch& batch, size_t output, const graph::Tensors& parts,
                         Reduction reduction) {
  const graph::Output& first = batch.microbatches[0].capture().outputs[output];
  if (!parts[0].is_floating_point() || first.is_sum.value_or(reduction == Reduction::sum)) {
    return at::stack(parts).sum();
  }
  double total = 0;
  for (MicroBatch& microbatch : batch.microbatches) total += count_of(microbatch, output);
  graph::Tensors terms;
  for (size_t i = 0; i < parts.size(); ++i) {
    const double count = count_of(batch.microbatches[i], output);
    if (count != 0 || total == 0) terms.push_back(parts[i].mul(count / total));
  }
  return at::stack(terms).sum(parts[0].scalar_type());
}

// A view that repeats along a dimension, or a new tensor, may have been given the batch's size.
bool may_have_rows(const graph::Capture& capture, const graph::Ref& ref, int64_t dim) {
  return !capture.graph.values[ref.value].varies() || ref.type.strides[dim] == 0 ||
         capture.graph.producer(ref.value) != nullptr;
}

}  // namespace

graph::Tensors gather_outputs(const Call& call, Batch& batch) {
  graph::Tensors gathered;
  const size_t count = batch.microbatches[0].capture().outputs.size();
  for (MicroBatch& microbatch : batch.microbatches) {
    const std::vector<graph::Output>& outputs = microbatch.capture().outputs;
    if (outputs.size() != count) {
      fail(call.name, ": the model returns ", counted(count, "tensor"), " for one micro-batch and ",
           outputs.size(), " for another. Return the same structure on every branch.");
    }
    for (const graph::Output& output : outputs) {
      const at::Tensor tensor = microbatch.evaluate(output.ref);
      gathered.push_back(dispatch::tensor_over(tensor.storage(), graph::TensorType::of(tensor)));
    }
  }
  return gathered;
}

graph::Tensors merge_outputs(const Call& call, Batch& batch, const graph::Tensors& gathered,
                             Reduction reduction) {
  const graph::Capture& capture = batch.microbatches[0].capture();
  const std::vector<bool> follows = follow_batch(call, capture);
  std::vector<int64_t> rows;
  rows.reserve(batch.microbatches.size());
  for (const MicroBatch& microbatch : batch.microbatches) rows.push_back(microbatch.chunk().rows);
  const int64_t preferred = batch_dim(call);
  graph::Tensors merged;
  for (size_t output = 0; output < follows.size(); ++output) {
    graph::Tensors parts;
    for (size_t i = output; i < gathered.size(); i += follows.size()) parts.push_back(gathered[i]);
    std::optional<int64_t> dim = find_batch_dim(parts, rows, preferred, /*exact=*/true);
    if (!dim && follows[output]) dim = find_batch_dim(parts, rows, preferred, /*exact=*/false);
    const bool is_shared =
        !follows[output] &&
        (dim != preferred || !may_have_rows(capture, capture.outputs[output].ref, *dim));
    if (parts.size() == 1 || is_shared) {
      merged.push_back(parts[0].clone());
    } else if (dim) {
      merged.push_back(at::cat(parts, *dim));
    } else if (parts[0].dim() == 0 && parts[0].scalar_type() != c10::kBool) {
      merged.push_back(merge_scalars(batch, output, parts, reduction));
    } else {
      fail(call.name, ": output ", output, " is ", graph::TensorType::of(parts[0]), " for ",
           counted(rows[0], "row"), ", with no dimension along which to join the micro-batches. ",
           "Reduce over the batch outside the model.");
    }
  }
  return merged;
}

}  // namespace headrace::pipeline
