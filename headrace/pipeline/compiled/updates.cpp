#include "headrace/pipeline/compiled/updates.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "headrace/graph/rewrites.h"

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

namespace {

const at::Tensor& target_of(const MicroBatch& microbatch, const graph::Update& update) {
  const graph::Source& source = microbatch.capture().sources[update.source];
  return source.kind == graph::Source::Kind::argument ? microbatch.chunk().views[source.index]
                                                      : microbatch.origins()[update.source];
}

}  // namespace

void prepare_updates(MicroBatches& microbatches) {
  const dispatch::Bypass bypass;
  std::unordered_map<const void*, at::Tensor> copies;
  for (MicroBatch& microbatch : microbatches) {
    const graph::Capture& capture = microbatch.capture();
    for (const graph::Update& update : capture.updates) {
      const at::Tensor& origin = microbatch.origins()[update.source];
      at::Tensor& copy = copies[origin.unsafeGetTensorImpl()];
      if (!copy.defined()) copy = dispatch::snapshot(origin);
      microbatch.sources()[update.source] = copy;
    }
    // The next micro-batch computes with what this one writes, which depends on no batch.
    for (const graph::Update& update : capture.updates) {
      if (update.chained || &microbatch == &microbatches.back() ||
          capture.sources[update.source].kind == graph::Source::Kind::argument)
        continue;
      const at::Tensor& origin = microbatch.origins()[update.source];
      at::Tensor& copy = copies[origin.unsafeGetTensorImpl()];
      copy = dispatch::snapshot(copy).copy_(microbatch.evaluate(update.ref));
    }
  }
}

std::vector<Write> collect_updates(MicroBatches& microbatches, bool deferred_batch_norm) {
  const auto once =
      deferred_batch_norm ? pool_statistics(microbatches) : std::unordered_set<const void*>();
  std::vector<Write> writes;
  std::unordered_map<const void*, size_t> places;  // in `writes`, by target
  for (MicroBatch& microbatch : microbatches) {
    const graph::Capture& capture = microbatch.capture();
    for (const graph::Update& update : capture.updates) {
      const auto earlier = places.find(target_of(microbatch, update).unsafeGetTensorImpl());
      if (!update.chained || earlier == places.end()) continue;
      microbatch.values().set(capture.sources[update.source].value,
                              writes[earlier->second].contents);
    }
    for (const graph::Update& update : capture.updates) {
      const at::Tensor& target = target_of(microbatch, update);
      const auto [place, is_new] = places.try_emplace(target.unsafeGetTensorImpl(), writes.size());
      if (is_new) writes.push_back({.target = target});
      if (is_new || !once.contains(place->first)) {
        writes[place->second].contents = microbatch.evaluate(update.ref);
      }
    }
  }
  return writes;
}

std::vector<graph::NamedTensor> updated_state(const MicroBatches& microbatches) {
  std::vector<graph::NamedTensor> state;
  std::unordered_set<size_t> seen;
  for (const MicroBatch& microbatch : microbatches) {
    for (const graph::Update& update : microbatch.capture().updates) {
      const graph::Source& source = microbatch.capture().sources[update.source];
      if (source.kind != graph::Source::Kind::state || !seen.insert(source.index).second) continue;
      state.push_back({.name = source.name, .tensor = microbatch.origins()[update.source]});
    }
  }
  return state;
}

std::vector<Write> undoing_updates(MicroBatches& microbatches) {
  std::vector<Write> writes;
  for (MicroBatch& microbatch : std::views::reverse(microbatches)) {
    const graph::Capture& capture = microbatch.capture();
    for (const graph::Update& update : capture.updates) {
      if (capture.sources[update.source].kind == graph::Source::Kind::argument) continue;
      writes.push_back({.target = microbatch.origins()[update.source],
                        .contents = microbatch.sources()[update.source]});
    }
  }
  return writes;
}

}  // namespace headrace::pipeline
