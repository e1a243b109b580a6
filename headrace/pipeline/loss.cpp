#include "headrace/pipeline/loss.h"

#include <ATen/ops/full.h>

#include <cmath>

namespace headrace::pipeline {
namespace {

bool is_known(const graph::Capture& capture, const graph::Ref& ref) {
  return !capture.graph.values[ref.value].depends_on_weights;
}

at::Tensor filled(const graph::TensorType& type, double value) {
  // Filled in double precision, so that a half-precision overflow gives infinity and no error.
  return at::full(type.sizes, value, at::dtype(c10::kDouble)).to(type.device, type.dtype);
}

bool contradicts(const MicroBatch& microbatch, Reduction reduction) {
  return reduction_of(microbatch, 0).value_or(reduction) != reduction;
}

void check_reduction(const MicroBatch& microbatch, Reduction reduction) {
  const graph::Capture& capture = microbatch.capture();
  if (capture.outputs[0].reduced.is_declared && contradicts(microbatch, reduction)) {
    const std::string_view actual = reduction == Reduction::mean ? "sum" : "mean";
    fail<ArgumentError>("Pipeline.step: the loss is a ", actual, ", so micro-batches would be ",
                        "weighed wrongly. Pass reduction=\"", actual, "\".");
  }
}

// What its means are over, for each row.
std::vector<double> counts_per_row(MicroBatch& microbatch) {
  std::vector<double> counts;
  for (const graph::Ref& count : microbatch.capture().outputs[0].reduced.mixed_counts) {
    counts.push_back(microbatch.evaluate(count).item<double>() /
                     static_cast<double>(microbatch.chunk().rows));
  }
  return counts;
}

// A mask can also decide how many elements there are, or a constant to divide by.
bool counts_alike(MicroBatch& left, MicroBatch& right) {
  const graph::Reduced& one = left.capture().outputs[0].reduced;
  const graph::Reduced& other = right.capture().outputs[0].reduced;
  const bool same_form = one.count || left.chunk().rows != right.chunk().rows ||
                         (one.elements == other.elements && one.scale == other.scale);
  return same_form && counts_per_row(left) == counts_per_row(right);
}

}  // namespace

std::optional<Reduction> reduction_of(const MicroBatch& microbatch, size_t output) {
  const graph::Reduced& reduced = microbatch.capture().outputs[output].reduced;
  const auto rows = static_cast<double>(microbatch.chunk().rows);
  const auto is_multiple = [&](double number) {
    const double times = std::abs(number) / rows;
    return times > 0.5 && std::abs(times - std::round(times)) < 1e-6 * times;
  };
  // A factor that may have been made from the number of rows turns the one into the other.
  if (reduced.kind == graph::Reduced::Kind::mean &&
      !(reduced.scale && is_multiple(*reduced.scale))) {
    return Reduction::mean;
  }
  if (reduced.kind == graph::Reduced::Kind::sum &&
      !(reduced.scale && is_multiple(1 / *reduced.scale)) &&
      (reduced.is_declared || is_multiple(static_cast<double>(reduced.elements)))) {
    return Reduction::sum;
  }
  return std::nullopt;
}

double count_of(MicroBatch& microbatch, size_t output) {
  const std::optional<graph::Ref>& count = microbatch.capture().outputs[output].reduced.count;
  return count ? microbatch.evaluate(*count).item<double>()
               : static_cast<double>(microbatch.chunk().rows);
}

Loss::Loss(Batch& batch, Reduction reduction, double scale) : batch_(batch), reduction_(reduction) {
  double rows = 0;
  for (const MicroBatch& microbatch : batch.microbatches) {
    const graph::Capture& capture = microbatch.capture();
    if (batch.microbatches.size() > 1 || capture.weighs_own_loss())
      check_reduction(microbatch, reduction);
    if (capture.returns_count && reduction == Reduction::sum) {
      fail<ArgumentError>(
          "Pipeline.step: (sum, count) stands for a mean. Leave out reduction=\"sum\".");
    }
    const std::optional<graph::Ref>& count = capture.outputs[0].reduced.count;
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
  std::deque<MicroBatch>& all = batch_.microbatches;
  if (all.size() == 1) return {};
  const graph::Capture& capture = all[0].capture();
  if (contradicts(all[0], reduction_)) {
    return "Pipeline.step: the loss seems to reduce over the rows in another way than reduction "
           "says, and the gradients then differ from the whole batch's. Pass reduction=\"sum\" for "
           "a sum and \"mean\" for a mean.";
  }
  if ((reduction_ == Reduction::sum || capture.returns_count) &&
      capture.outputs[0].reduced.has_fixed_term) {
    return "Pipeline.step: the loss is a sum with a term that does not depend on the batch, which "
           "each micro-batch adds again. Give that term a backward() of its own, or use a mean.";
  }
  for (size_t i = 1; i < all.size() && reduction_ == Reduction::mean; ++i) {
    if (counts_alike(all[i - 1], all[i])) continue;
    return "Pipeline.step: the loss holds a mean over ignored, masked or weighted targets, written "
           "out or mixed with other terms. Micro-batches count different numbers of targets but "
           "are weighed by their rows, so the gradients differ from the whole batch's. Return "
           "(sum, count) from loss_fn.";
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
