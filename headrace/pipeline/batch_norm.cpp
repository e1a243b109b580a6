#include "headrace/pipeline/batch_norm.h"

#include <map>
#include <utility>
#include <vector>

namespace headrace::pipeline {
namespace {

struct Sample {
  MicroBatch* microbatch;
  const graph::Statistics* statistics;

  [[nodiscard]] at::Tensor read(graph::ValueId value) const {
    return microbatch->values().get(value).to(c10::kDouble);
  }
  [[nodiscard]] at::Tensor mean() const { return read(statistics->mean); }
  [[nodiscard]] at::Tensor variance() const { return read(statistics->variance); }

  void replace(graph::ValueId value, const at::Tensor& tensor) const {
    microbatch->values().set(value, tensor.to(microbatch->capture().graph.type(value).dtype));
  }
};

void pool(const std::vector<Sample>& samples) {
  const Sample& first = samples.front();
  double count = 0;
  at::Tensor mean = first.mean().mul(0);
  for (const Sample& sample : samples) {
    count += sample.statistics->count;
    mean.add_(sample.mean(), sample.statistics->count);
  }
  mean.div_(count);
  const at::Tensor squares = mean.mul(0);
  for (const Sample& sample : samples) {
    squares.add_(sample.variance().add(sample.mean().sub(mean).square()), sample.statistics->count);
  }
  // The graph goes on to remove the bias of the first micro-batch's own count.
  const double own = first.statistics->count;
  first.replace(first.statistics->mean, mean);
  first.replace(first.statistics->variance, squares.mul((own - 1) / own / (count - 1)));
}

}  // namespace

std::unordered_set<const void*> pool_statistics(Batch& batch) {
  const dispatch::Bypass bypass;
  std::unordered_set<const void*> buffers;
  std::map<std::pair<const void*, int>, std::vector<Sample>> calls;  // by layer and its nth call
  for (MicroBatch& microbatch : batch.microbatches) {
    const graph::Capture& capture = microbatch.capture();
    const auto identity = [&](size_t source) -> const void* {
      return microbatch.origins()[source].unsafeGetTensorImpl();
    };
    std::map<const void*, int> seen;
    for (const graph::Statistics& statistics : capture.statistics) {
      const void* layer = identity(statistics.running_mean);
      calls[{layer, seen[layer]++}].push_back(
          {.microbatch = &microbatch, .statistics = &statistics});
      buffers.insert({layer, identity(statistics.running_variance)});
    }
    for (const graph::Update& update : capture.updates) {
      if (capture.sources[update.source].name.ends_with("num_batches_tracked")) {
        buffers.insert(identity(update.source));
      }
    }
  }
  for (const auto& [call, samples] : calls) pool(samples);
  return buffers;
}

}  // namespace headrace::pipeline
