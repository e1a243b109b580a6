// The part of `CompiledStages` that makes the plan, and keeps it within the memory limit.
#include <malloc.h>

#include <algorithm>
#include <utility>

#include "headrace/base/environment.h"
#include "headrace/base/progress.h"
#include "headrace/pipeline/compiled/expert_parallel.h"
#include "headrace/pipeline/compiled/stages.h"
#include "headrace/pipeline/local_cluster.h"
#include "headrace/pipeline/placement.h"
#include "headrace/runtime/records.h"

namespace headrace::pipeline {
namespace {

int64_t peak_of(const Plan& plan) {
  return std::ranges::max(plan.memory, {}, &MemoryUse::total).total();
}

using PlanStages = c10::function_ref<PlannedStages(const plan::Constraints&, const Circumstances&)>;

// More micro-batches, up to `most`, may cost less time than recomputation does.
plan::GraphPlan plan_within_limit(PlanStages plan, plan::Constraints constraints,
                                  const Circumstances& circumstances, int64_t most) {
  const int64_t limit = circumstances.memory_limit;
  const auto order = [&](const Plan& each) {
    return std::pair(limit > 0 ? std::max(peak_of(each), limit) : 0, each.seconds);
  };
  plan::GraphPlan best = plan(constraints, circumstances).made;
  while (constraints.microbatches < most && limit > 0 &&
         (peak_of(best.plan) > limit || std::ranges::min(best.trial().budgets) < 1)) {
    constraints.microbatches =
        static_cast<int>(std::min<int64_t>(2 * constraints.microbatches, most));
    plan::GraphPlan other = plan(constraints, circumstances).made;
    const bool is_better = order(other.plan) < order(best.plan);
    if (is_better) best = std::move(other);
    if (!is_better && peak_of(best.plan) <= limit) break;
  }
  return best;
}

}  // namespace

void CompiledStages::note_peaks(std::vector<int64_t> bytes) {
  if (!plan_) return;
  for (size_t i = 0; plan_->choice && i < bytes.size(); ++i) bytes[i] += plan_->memory[i].optimizer;
  for (size_t i = 0; i < traced_bytes_.size() && i < bytes.size(); ++i)
    bytes[i] += traced_bytes_[i];
  plan_->set_peaks(bytes);
}

void CompiledStages::note_traced_bytes(const compile::Traced& traced) {
  traced_bytes_.clear();
  if (traced.weight_read.empty()) return;
  traced_bytes_ = bytes_to_trace(traced.capture(), traced.computed_bytes, settings_->ranks,
                                 executor_->coordinator() != nullptr);
}

Circumstances CompiledStages::circumstances_of(const Call& call) const {
  const Settings& settings = *settings_;
  const runtime::Coordinator* coordinator = executor_->coordinator();
  const Cluster cluster = local_cluster(call, settings);
  plan::MeshSizes mesh{.pp = settings.ranks};
  if (coordinator != nullptr)
    mesh = {mesh.pp, coordinator->replica_peers().ranks(), coordinator->shards()};
  Circumstances made{
      .rates = plan::rates_on(cluster, mesh),
      .checkpoint = settings.checkpoint,
      .is_verbatim = call.is_verbatim,
      .is_static = settings.is_static,
      .memory_limit = settings.memory_limit.value_or(call.is_verbatim ? 0 : usable_memory(cluster)),
      .traced_bytes = traced_bytes_};
  made.counts_optimizer = settings.choice || (made.memory_limit > 0 && !settings.memory_limit);
  made.rates.limit_timing(made.memory_limit);
  if (!parameters_.spans_replicas()) return made;
  made.is_gathered = parameters_.find_gathered(call.subject);
  for (const auto& [entry, shard] : find_expert_shards(call.subject.state, parameters_, {}))
    made.experts.push_back(entry);
  return made;
}

// A graph that is larger than the first may have to compute more again.
std::vector<double> CompiledStages::budgets_for(const Call& call, const graph::Capture& capture,
                                                size_t microbatches) {
  const Plan& plan = layout_->plan;
  const plan::Trial trial = plan::GraphPlan{layout_->cut, plan}.trial();
  if (layout_->memory_limit == 0) return trial.budgets;
  const int64_t volume =
      activation_volume(capture) *
      std::min<int64_t>(static_cast<int64_t>(microbatches), plan.schedule.microbatches());
  if (planned_volume_ == 0) planned_volume_ = volume;
  if (volume <= planned_volume_ ||
      static_cast<double>(peak_of(plan)) * static_cast<double>(volume) <=
          static_cast<double>(layout_->memory_limit) * static_cast<double>(planned_volume_))
    return trial.budgets;
  Circumstances circumstances = circumstances_of(call);
  circumstances.microbatches = static_cast<int>(microbatches);
  circumstances.memory_limit = layout_->memory_limit;
  circumstances.counts_optimizer &=
      std::ranges::max(plan.memory, {}, &MemoryUse::optimizer).optimizer > 0;
  Predictor predictor(capture, circumstances);
  return plan::fit_budgets(trial, predictor.limit().value()).trial.budgets;
}

void CompiledStages::lay_out(const Call& call, int64_t most, PlanStages plan) {
  const Settings& settings = *settings_;
  using Decided = std::pair<Plan, std::pair<graph::Cut, int64_t>>;
  std::optional<Decided> decided;
  const auto decide = [&] {
    const Progress progress("planning");
    Circumstances circumstances = circumstances_of(call);
    plan::GraphPlan made = plan_within_limit(plan, settings.constraints(), circumstances, most);
    // The optimizer may be another than AdamW.
    if (circumstances.counts_optimizer && !settings.choice &&
        peak_of(made.plan) > circumstances.memory_limit) {
      circumstances.counts_optimizer = false;
      made = plan_within_limit(plan, settings.constraints(), circumstances, most);
    }
    decided.emplace(std::move(made.plan), std::pair(made.cut, circumstances.memory_limit));
  };
  // Operators are timed with the cores that a rank has.
  const auto decide_on_rank = [&] {
    executor_->on_ranks(comm::Streams(accelerators_of(call, settings)),
                        [&](const comm::Transport& self) {
                          if (self.rank() == 0) decide();
                        });
  };
  if (executor_->coordinator()) {
    // No two processes would measure the same times.
    decided =
        runtime::decode<Decided>(executor_->coordinator()->decide("planning compiled stages", [&] {
          decide_on_rank();
          return runtime::encode(decided.value());
        }));
  } else {
    decide_on_rank();
  }
  CompiledLayout layout{.cut = std::move(decided.value().second.first),
                        .plan = std::move(decided->first),
                        .memory_limit = decided->second.second};
  if (layout.memory_limit > 0 && peak_of(layout.plan) > layout.memory_limit) {
    refuse_memory(
        settings, layout.memory_limit, layout.plan.memory,
        concat("This is with ", counted(layout.plan.schedule.microbatches(), "micro-batch"),
               ", and as much recomputation as helps."));
  }
  assign_devices(layout.plan, call, settings);
  if (!settings.devices.empty()) {
    layout.devices.captured = settings.devices[0];
    for (const StagePlan& stage : layout.plan.stages)
      layout.devices.by_stage.push_back(stage.device);
  }
  for (int stage = 0; stage < layout.plan.schedule.stages(); ++stage)
    layout.devices.is_remote.push_back(!executor_->runs(layout.plan.schedule.rank_of(stage)));
  layout.memory = std::make_shared<MemoryPlans>(
      layout.plan, settings.checkpoint,
      executor_->coordinator() ? std::optional(executor_->coordinator()->rank()) : std::nullopt);
  if (dumping(Dump::plan)) dump("plan", concat(layout.plan));
  plan_ = layout.plan;
  layout_ = std::make_shared<const CompiledLayout>(std::move(layout));
  // Capturing and timing ran real kernels, and left free memory in arenas that steps may not use.
  malloc_trim(0);
}

}  // namespace headrace::pipeline
