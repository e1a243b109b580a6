#include "headrace/pipeline/loss.h"

#include <ATen/ops/full.h>

#include <algorithm>

namespace headrace::pipeline {
namespace {

bool is_known(const graph::Capture& capture, const graph::Ref& ref) {
  return !capture.graph.values[ref.value].depends_on_weights;
}

at::Tensor filled(const graph::TensorType& type, double value) {
  // Filled in double precision, so that a half-precision overflow gives infinity and no error.
  return at::full(type.sizes, value, at::dtype(c10::kDouble)).to(type.device, type.dtype);
}

void check_reduction(const graph::Capture& capture, Reduction reduction) {
  const std::optional<bool> is_sum = capture.outputs[0].is_sum;
  if (!is_sum || *is_sum == (reduction == Reduction::sum)) return;
  const std::string_view actual = *is_sum ? "sum" : "mean";
  fail<ArgumentError>("Pipeline.step: the loss is a ", actual,
                      ", so micro-batches would be weighed ", "wrongly. Pass reduction=\"", actual,
                      "\".");
}

}  // namespace

double count_of(MicroBatch& microbatch, size_t output) {
  const std::optional<graph::Ref>& count = microbatch.capture().outputs[output].count;
  return count ? microbatch.evaluate(*count).item<double>()
               : static_cast<double>(microbatch.chunk().rows);
}

Loss::Loss(Batch& batch, Reduction reduction, double scale) : batch_(batch), reduction_(reduction) {
  double rows = 0;
  for (const MicroBatch& microbatch : batch.microbatches) {
    const graph::Capture& capture = microbatch.capture();
    if (batch.microbatches.size() > 1 || capture.weighs_own_loss())
      check_reduction(capture, reduction);
    const std::optional<graph::Ref>& count = capture.outputs[0].count;
    counts_are_known_ = counts_are_known_ && (!count || is_known(capture, *count));
    rows += static_cast<double>(microbatch.chunk().rows);
  }
  if (reduction == Reduction::mean) divisor_ = counts_are_known_ ? total_count() : rows;
  for (MicroBatch& microbatch : batch.microbatches) {
    const graph::Capture& capture = microbatch.capture();
    const bool is_weighed =
        reduction == Reduction::sum || capture.returns_count || capture.weighs_own_loss();
    const double weight = is_weighed ? 1 : count_of(microbatch, 0);
    microbatch.set_cotangent(
        0, filled(capture.outputs[0].ref.type, weight == 0 ? 0 : scale * weight / divisor_));
  }
}

double Loss::total_count() const {
  double total = 0;
  for (MicroBatch& microbatch : batch_.microbatches) total += count_of(microbatch, 0);
  return total;
}

std::string_view Loss::warning() const {
  std::vector<double> first;
  for (MicroBatch& microbatch : batch_.microbatches) {
    std::vector<double> per_row;
    for (const graph::Ref& count : microbatch.capture().outputs[0].mixed_counts) {
      if (!is_known(microbatch.capture(), count)) continue;
      per_row.push_back(microbatch.evaluate(count).item<double>() /
                        static_cast<double>(microbatch.chunk().rows));
    }
    std::ranges::sort(per_row);
    if (&microbatch == &batch_.microbatches.front()) first = per_row;
    if (per_row != first) {
      return "Pipeline.step: the loss holds a mean over ignored, masked or weighted targets, "
             "written out or mixed with other terms. Micro-batches count different numbers of "
             "targets but are weighed by their rows, so the gradients differ from the whole "
             "batch's. Return (sum, count) from loss_fn.";
    }
  }
  return {};
}

std::vector<double> Loss::weights() const {
  std::vector<double> weights(batch_.microbatches.size(), 1);
  if (reduction_ == Reduction::sum) return weights;
  const double total = total_count();
  for (size_t i = 0; i < weights.size(); ++i) {
    MicroBatch& microbatch = batch_.microbatches[i];
    weights[i] = (microbatch.capture().returns_count ? 1 : count_of(microbatch, 0)) / total;
  }
  return weights;
}

at::Tensor Loss::value() const {
  double sum = 0;
  auto microbatch = batch_.microbatches.begin();
  for (const double weight : weights()) {
    const graph::Ref& loss = microbatch->capture().outputs[0].ref;
    // A mean over no targets is NaN.
    if (weight != 0) sum += weight * microbatch->evaluate(loss).item<double>();
    ++microbatch;
  }
  return filled(batch_.microbatches[0].capture().outputs[0].ref.type, sum);
}

double Loss::correction() const {
  if (counts_are_known_ || reduction_ == Reduction::sum) return 1;
  const double total = total_count();
  return total == 0 ? 1 : divisor_ / total;
}

}  // namespace headrace::pipeline
