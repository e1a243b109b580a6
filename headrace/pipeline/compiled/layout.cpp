#include "headrace/pipeline/compiled/layout.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "headrace/plan/fit.h"
#include "headrace/runtime/loop.h"

namespace headrace::pipeline {

bool recomputes(Checkpoint checkpoint, const Variant& variant, size_t microbatch, size_t count) {
  return recomputes(checkpoint, microbatch, count) && !variant.capture().gradients.empty();
}

std::vector<plan::MicrobatchStages> stages_to_place(const std::vector<const Variant*>& variants,
                                                    Checkpoint checkpoint) {
  std::vector<plan::MicrobatchStages> microbatches;
  for (const Variant* variant : variants) {
    plan::MicrobatchStages own{
        .capture = &variant->capture(),
        .recomputes = recomputes(checkpoint, *variant, microbatches.size(), variants.size())};
    for (const Variant::Stage& stage : variant->stages()) own.programs.push_back(&stage.program);
    microbatches.push_back(std::move(own));
  }
  return microbatches;
}

std::vector<schedule::Use> uses_of(
    const Schedule& schedule, int rank, const std::vector<const Variant*>& variants,
    Checkpoint checkpoint, bool has_backward,
    c10::function_ref<std::optional<schedule::Payload>(const Variant::Use&)> payload) {
  std::vector<schedule::Use> uses;
  const schedule::Step step{.microbatches = static_cast<int>(variants.size()),
                            .has_backward = has_backward};
  for (const Action& action : runtime::repeated_runs(schedule, rank, step)) {
    const Variant& variant = *variants[action.microbatch];
    const Variant::Stage& stage = variant.stages()[action.stage];
    int collectives = 0;
    const auto add = [&](Pass pass) {
      for (const Variant::Use& use : stage.uses.at(static_cast<size_t>(pass))) {
        if (const std::optional<schedule::Payload> own = payload(use))
          uses.push_back({action, *own, pass != action.pass, collectives + use.collectives_before});
      }
      collectives += static_cast<int>(stage.collectives.at(static_cast<size_t>(pass)).size());
    };
    if (action.pass == Pass::input_gradient &&
        recomputes(checkpoint, variant, action.microbatch, variants.size()))
      add(Pass::forward);
    add(action.pass);
  }
  return uses;
}

void refuse_memory(const Settings& settings, int64_t limit, const std::vector<MemoryUse>& needs,
                   std::string_view advice) {
  const int64_t most = std::ranges::max(needs, {}, &MemoryUse::total).total();
  fail<ArgumentError>(
      "Pipeline: ", settings.memory_limit ? "memory_limit is " : "a rank's share of its GPU is ",
      in_bytes(limit), ", but ", plan::describe_need(needs), ".\nA memory_limit of ",
      in_bytes(most + (most / 500)), " would fit. Weights and gradients shrink with ",
      "more ranks or fully_shard, and activations with smaller micro-batches. ", advice);
}

MemoryPlans::MemoryPlans(const Plan& plan, Checkpoint checkpoint, std::optional<int> only_rank)
    : schedule_(plan.schedule),
      checkpoint_(checkpoint),
      only_rank_(only_rank),
      devices_(schedule_.ranks(), c10::kCPU),
      pools_(schedule_.ranks()),
      largest_peaks_(schedule_.ranks()) {
  for (const StagePlan& stage : plan.stages) devices_[stage.rank] = stage.device;
}

void MemoryPlans::drop_graphs(size_t rank) {
  for (const Entry& entry : entries_) {
    if (entry.plan->replays[rank]) entry.plan->replays[rank]->forget();
  }
  pools_[rank].first.reset();
}

// Graphs keep their memory between steps, where the optimizer cannot use it. A step so large that
// this matters has kernels that are long enough without them.
void MemoryPlans::add_replays(MemoryPlan& plan) {
  constexpr int64_t kShareOfMemory = 4;
  std::unordered_map<c10::Device, int64_t> needed;
  for (size_t rank = 0; rank < devices_.size(); ++rank)
    needed[devices_[rank]] += plan.ranks[rank].peak_bytes();
  for (size_t rank = 0; rank < devices_.size(); ++rank) {
    const c10::Device device = devices_[rank];
    if (device.is_cpu() || plan.ranks[rank].peak_bytes() == 0) continue;
    // A larger step could not use the pool's blocks, which would only add to its own.
    if (plan.ranks[rank].peak_bytes() > largest_peaks_[rank]) {
      largest_peaks_[rank] = plan.ranks[rank].peak_bytes();
      drop_graphs(rank);
    }
    comm::GraphMaker make = comm::graph_maker(device.type());
    if (make && kShareOfMemory * needed[device] <= comm::memory_of_device(device))
      plan.replays[rank] = std::make_unique<compile::Replay>(device, std::move(make), pools_[rank]);
  }
}

std::shared_ptr<const MemoryPlan> MemoryPlans::of(const std::vector<const Variant*>& variants,
                                                  bool has_backward) {
  constexpr size_t kMostEntries = 8;
  std::vector<uint64_t> serials(variants.size());
  std::ranges::transform(variants, serials.begin(), &Variant::serial);
  for (auto entry = entries_.begin(); entry != entries_.end(); ++entry) {
    if (entry->variants != serials || entry->has_backward != has_backward) continue;
    entries_.splice(entries_.begin(), entries_, entry);
    return entry->plan;
  }
  const std::vector<plan::MicrobatchStages> microbatches = stages_to_place(variants, checkpoint_);
  const auto count = static_cast<int>(variants.size());
  const Schedule schedule =
      count > schedule_.microbatches() ? runtime::repeated(schedule_, count) : schedule_;
  auto made = std::make_shared<MemoryPlan>();
  made->ranks.resize(schedule.ranks());
  made->replays.resize(schedule.ranks());
  const plan::StartTimes times(schedule);
  const int first = only_rank_.value_or(0);
  at::parallel_for(
      first, only_rank_ ? first + 1 : schedule.ranks(), 1, [&](int64_t begin, int64_t end) {
        for (auto rank = static_cast<int>(begin); rank < end; ++rank)
          made->ranks[rank] = plan::plan_memory(times, rank, microbatches, has_backward);
      });
  // Gathered weights have no fixed addresses, and experts' rows no fixed shapes.
  const bool gathers =
      !variants[0]->experts().empty() ||
      std::ranges::any_of(variants[0]->capture().sources, &graph::Source::is_gathered);
  if (has_backward && !gathers) add_replays(*made);
  if (entries_.size() == kMostEntries) entries_.pop_back();
  return entries_.emplace_front(std::move(serials), has_backward, std::move(made)).plan;
}

}  // namespace headrace::pipeline
