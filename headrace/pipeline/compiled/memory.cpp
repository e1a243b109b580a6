#include "headrace/pipeline/compiled/memory.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <utility>

#include "headrace/pipeline/runtime.h"

namespace headrace::pipeline {

bool recomputes(const Settings& settings, const Variant& variant, size_t microbatch, size_t count) {
  return settings.recomputes(microbatch, count) && !variant.capture().gradients.empty();
}

MemoryPlan MemoryPlans::of(const std::vector<const Variant*>& variants, bool has_backward) {
  constexpr size_t kMostEntries = 8;
  std::vector<uint64_t> serials(variants.size());
  std::ranges::transform(variants, serials.begin(), &Variant::serial);
  for (const Entry& entry : entries_) {
    if (entry.variants == serials && entry.has_backward == has_backward) return entry.plan;
  }
  std::vector<plan::MicrobatchStages> microbatches;
  for (const Variant* variant : variants) {
    plan::MicrobatchStages own{
        .capture = &variant->capture(),
        .recomputes = recomputes(settings_, *variant, microbatches.size(), variants.size())};
    for (const Variant::Stage& stage : variant->stages()) own.programs.push_back(&stage.program);
    microbatches.push_back(std::move(own));
  }
  const auto count = static_cast<int>(variants.size());
  const Schedule schedule =
      count > schedule_.microbatches() ? repeated(schedule_, count) : schedule_;
  auto ranks = std::make_shared<std::vector<plan::RankMemory>>(schedule.ranks());
  const int first = only_rank_.value_or(0);
  at::parallel_for(
      first, only_rank_ ? first + 1 : schedule.ranks(), 1, [&](int64_t begin, int64_t end) {
        for (auto rank = static_cast<int>(begin); rank < end; ++rank)
          (*ranks)[rank] = plan::plan_memory(schedule.actions(rank), microbatches, has_backward);
      });
  if (entries_.size() == kMostEntries) entries_.pop_back();
  return entries_.emplace_front(std::move(serials), has_backward, std::move(ranks)).plan;
}

}  // namespace headrace::pipeline
