#include "headrace/pipeline/compiled/batch_norm.h"

#include <map>
#include <utility>
#include <vector>

#include "headrace/graph/statistics.h"

namespace headrace::pipeline {
namespace {

struct Sample {
  MicroBatch* microbatch;
  const graph::Statistics* statistics;

  [[nodiscard]] graph::Moments moments() const {
    return {.mean = microbatch->values().get(statistics->mean),
            .variance = microbatch->values().get(statistics->variance),
            .count = statistics->count};
  }

  void replace(graph::ValueId value, const at::Tensor& tensor) const {
    microbatch->values().set(value, tensor.to(microbatch->capture().graph.type(value).dtype));
  }
};

void pool(const std::vector<Sample>& samples) {
  std::vector<graph::Moments> parts;
  parts.reserve(samples.size());
  for (const Sample& sample : samples) parts.push_back(sample.moments());
  const graph::Moments all = graph::pooled(parts);
  // The graph goes on to remove the bias of the first micro-batch's own count.
  const Sample& first = samples.front();
  const double own = first.statistics->count;
  first.replace(first.statistics->mean, all.mean);
  first.replace(first.statistics->variance,
                all.variance.mul((own - 1) / own * all.count / (all.count - 1)));
}

}  // namespace

std::unordered_set<const void*> pool_statistics(MicroBatches& microbatches) {
  const dispatch::Bypass bypass;
  std::unordered_set<const void*> buffers;
  std::map<std::pair<const void*, int>, std::vector<Sample>> calls;  // by layer and its nth call
  for (MicroBatch& microbatch : microbatches) {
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
