#include "headrace/pipeline/eager/updates.h"

#include <algorithm>
#include <map>
#include <unordered_map>

#include "headrace/pipeline/eager/rows.h"

namespace headrace::pipeline {

std::unordered_set<const void*> identities(const BufferSnapshot& buffers) {
  std::unordered_set<const void*> all;
  for (const BufferSnapshot::Entry& entry : buffers.entries())
    all.insert(entry.tensor.unsafeGetTensorImpl());
  return all;
}

void check_no_updates(const BufferSnapshot& before) {
  const BufferSnapshot changed = before.changed();
  if (!changed.entries().empty()) refuse_mixing('"' + changed.entries()[0].name + "\" is updated");
}

void check_updates(const BufferSnapshot& before, const detail::Chain& chain,
                   const EagerLayout& layout) {
  std::unordered_map<const void*, ptrdiff_t> stages;
  const BufferSnapshot changed = before.changed();
  for (const BufferSnapshot::Entry& entry : changed.entries()) {
    const auto layer = static_cast<size_t>(entry.layer - chain.layers.data());
    const ptrdiff_t stage = std::ranges::upper_bound(layout.bounds, layer) - layout.bounds.begin();
    if (stages.try_emplace(entry.tensor.unsafeGetTensorImpl(), stage).first->second != stage) {
      fail("Pipeline: two stages hold \"", entry.name, "\" and it is written to, in an order that ",
           "depends on their timing. Keep those layers in one stage with split, or use "
           "compile=True.");
    }
  }
}

void apply_deferred(const std::vector<std::vector<DeferredStatistics>>& microbatches,
                    const BufferSnapshot& before) {
  const dispatch::Bypass bypass;
  struct Calls {
    graph::RunningStatistics running;
    std::vector<graph::Moments> parts;
  };
  std::map<std::pair<const void*, int>, Calls> calls;  // by layer and its nth call
  for (const std::vector<DeferredStatistics>& samples : microbatches) {
    std::unordered_map<const void*, int> seen;
    for (const DeferredStatistics& sample : samples) {
      const void* layer = sample.running.mean.unsafeGetTensorImpl();
      calls.try_emplace({layer, seen[layer]++}, Calls{.running = sample.running})
          .first->second.parts.push_back(sample.moments);
    }
  }
  for (const auto& [key, call] : calls) call.running.update(graph::pooled(call.parts));
  const auto count = static_cast<int64_t>(microbatches.size());
  std::unordered_set<const void*> counters;
  for (const BufferSnapshot::Entry& entry : before.entries()) {
    if (!entry.name.ends_with("num_batches_tracked")) continue;
    if (!counters.insert(entry.tensor.unsafeGetTensorImpl()).second) continue;
    entry.tensor.sub_(entry.contents).add_(count - 1).floor_divide_(count).add_(entry.contents);
  }
}

}  // namespace headrace::pipeline
