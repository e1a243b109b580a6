#include "headrace/pipeline/compiled/batch.h"

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <utility>

#include "headrace/dispatch/modes.h"
#include "headrace/graph/signature.h"
#include "headrace/pipeline/compiled/sharing.h"
#include "headrace/pipeline/sharded.h"

namespace headrace::pipeline {
namespace {

bool has_argument_gradient(const graph::Capture& capture) {
  return std::ranges::any_of(capture.gradients, [&](const graph::Term& term) {
    return capture.sources[term.source].kind == graph::Source::Kind::argument;
  });
}

// Of those on its rank. They take turns, and so add to one accumulator for a weight that they
// share.
int first_stage_of(const Schedule& schedule, int stage) {
  int first = 0;
  while (schedule.rank_of(first) != schedule.rank_of(stage)) ++first;
  return first;
}

}  // namespace

CompiledBatch::CompiledBatch(Setup setup, std::vector<Chunk> chunks, runtime::Facts facts)
    : Batch(std::move(setup.executor), std::move(setup.settings), std::move(chunks)),
      layout_(std::move(setup.layout)),
      facts_(std::move(facts)) {
  fetched_weights = std::move(setup.fetched_weights);
  buckets = std::move(setup.buckets);
}

graph::Tensors CompiledBatch::run_unsplit(const Call& call, const graph::Tensors& arguments) const {
  return with_whole_outputs(call.subject).run(arguments).outputs;
}

CompiledTask& CompiledBatch::task(size_t microbatch, size_t stage) {
  return dynamic_cast<CompiledTask&>(*tasks_[microbatch][stage]);
}

bool CompiledBatch::runs(size_t stage) const {
  return executor().runs(layout_->plan.schedule.rank_of(static_cast<int>(stage)));
}

void CompiledBatch::make_tasks(MicroBatches& microbatches) {
  tasks_.clear();
  casts_.assign(settings().ranks, {});
  for (MicroBatch& microbatch : microbatches) {
    const bool recompute =
        recomputes(settings().checkpoint, microbatch.variant(), tasks_.size(), microbatches.size());
    if (buckets) microbatch.bind_experts(*buckets);
    auto& row = tasks_.emplace_back();
    for (const Variant::Stage& stage : microbatch.variant().stages()) {
      const int rank = layout_->plan.schedule.rank_of(static_cast<int>(row.size()));
      const compile::Context context{.seed = microbatch.chunk().seed,
                                     .arena = &executor().arena(rank),
                                     .casts = &casts_[rank]};
      row.push_back(std::make_unique<CompiledTask>(
          microbatch.variant().capture(), stage,
          streams().empty() ? microbatch.sources() : microbatch.sources_of(row.size()), context,
          recompute, buckets.get()));
    }
  }
}

std::vector<schedule::Use> CompiledBatch::uses_of(const std::vector<const Variant*>& variants,
                                                  bool has_backward) const {
  return pipeline::uses_of(layout_->plan.schedule, coordinator()->rank(), variants,
                           settings().checkpoint, has_backward, [&](const Variant::Use& use) {
                             return use.dtype ? buckets->weight(use.entry, *use.dtype)
                                              : buckets->gradient(use.entry);
                           });
}

// The memory plan has the experts.
MemoryUse CompiledBatch::shard_memory(const Variant& variant) const {
  if (!buckets) return {};
  std::vector<size_t> experts;
  for (const size_t source : variant.experts())
    experts.push_back(variant.capture().sources[source].index);
  return buckets->shard_memory(experts);
}

int64_t CompiledBatch::spare_bytes(const MemoryPlan& memory, const Variant& variant) const {
  const int rank = coordinator()->rank();
  const int64_t shards = layout_->memory_limit > 0 ? shard_memory(variant).total() : 0;
  if (shards == 0) return 0;
  return layout_->memory_limit - memory.ranks[rank].peak_bytes() - shards -
         layout_->plan.memory[rank].optimizer;
}

void CompiledBatch::predict_peaks(const std::vector<const Variant*>& variants) {
  const bool has_backward = c10::GradMode::is_enabled();
  const std::shared_ptr<const MemoryPlan> memory = layout_->memory->of(variants, has_backward);
  MemoryUse shards = shard_memory(*variants[0]);
  if (shards.total() > 0) {
    shards.weights +=
        schedule::plan_buckets(uses_of(variants, has_backward), spare_bytes(*memory, *variants[0]))
            .peak_bytes;
  }
  peak_bytes_.resize(memory->ranks.size());
  for (int rank = 0; rank < std::ssize(peak_bytes_); ++rank) {
    if (!executor().runs(rank)) continue;
    const int64_t peak = memory->ranks[rank].peak_bytes() + shards.total();
    peak_bytes_[rank] = std::max(peak_bytes_[rank], peak);
    const int64_t optimizer = settings().choice ? layout_->plan.memory[rank].optimizer : 0;
    if (layout_->memory_limit == 0 || peak + optimizer <= layout_->memory_limit) continue;
    const MemoryUse& own = memory->ranks[rank].use;
    std::vector<MemoryUse> needs(rank + 1);
    needs[rank] = {own.weights + shards.weights, own.gradients + shards.gradients, optimizer,
                   own.activations};
    refuse_memory(settings(), layout_->memory_limit, needs,
                  "The cut and the schedule are those of the first batch, so prepare with the "
                  "largest.");
  }
  if (!has_backward) return;
  executor().gradient_buffers().keeps_accelerators =
      std::ranges::any_of(memory->replays, [](const auto& each) { return each != nullptr; });
}

// Other calls may have come between a forward pass and its backward pass, so that has no plan.
void CompiledBatch::place_buffers(const std::vector<const Variant*>& variants,
                                  runtime::Passes passes, runtime::Gradients* gradients) {
  const bool has_backward = passes == runtime::Passes::both;
  memory_ =
      passes != runtime::Passes::backward ? layout_->memory->of(variants, has_backward) : nullptr;
  if (buckets)
    buckets->expect(uses_of(variants, has_backward), spare_bytes(*memory_, *variants[0]),
                    gradients);
  const int64_t gathered = buckets && streams().empty() ? buckets->plan().peak_bytes : 0;
  const Schedule& schedule = layout_->plan.schedule;
  const plan::RankMemory none;
  const auto plan_of = [&](int rank) -> const plan::RankMemory& {
    return memory_ && streams().empty() ? memory_->ranks[rank] : none;
  };
  for (int rank = 0; rank < schedule.ranks(); ++rank) {
    if (!executor().runs(rank)) continue;
    executor().arena(rank).begin_step(plan_of(rank).planned_bytes,
                                      plan_of(rank).unplanned_bytes + gathered);
  }
  for (size_t i = 0; i < tasks_.size(); ++i) {
    for (int stage = 0; stage < schedule.stages(); ++stage) {
      const auto& offsets = plan_of(schedule.rank_of(stage)).offsets;
      task(i, stage).set_offsets(offsets.empty() ? std::span<const int64_t>() : offsets[i][stage]);
    }
  }
}

compile::Replay::Conditions CompiledBatch::conditions_of(const MicroBatches& microbatches,
                                                         int rank) {
  compile::Replay::Conditions conditions;
  graph::Signature rest;
  rest.add_text(dispatch::describe_gpu_settings());
  const auto add = [&](const graph::Capture& capture, const CompiledTask& own,
                       const compile::Section& section) {
    for (const size_t source : section.sources) {
      if (!capture.sources[source].is_parameter) continue;
      rest.add(*conditions.weights.insert(own.sources()[source].const_data_ptr()).first);
    }
    for (const graph::Term& term : section.terms) {
      rest.add(own.accumulators()[term.source]->sum.const_data_ptr());
      rest.add(own.accumulators()[term.source]->is_empty);
    }
  };
  for (size_t i = 0; i < microbatches.size(); ++i) {
    const Variant& variant = microbatches[i].variant();
    for (int stage = 0; stage < std::ssize(variant.stages()); ++stage) {
      for (size_t pass = 0;
           pass <= compile::kWeightGradient && layout_->plan.schedule.rank_of(stage) == rank;
           ++pass)
        add(variant.capture(), task(i, stage), variant.stages()[stage].program.section(pass));
    }
  }
  conditions.rest = std::move(rest).take();
  return conditions;
}

std::vector<compile::Replay*> CompiledBatch::begin_replays(const MicroBatches& microbatches) {
  const Schedule& schedule = layout_->plan.schedule;
  std::vector<compile::Replay*> begun;
  for (int rank = 0; rank < schedule.ranks(); ++rank) {
    compile::Replay* replay = memory_->replays[rank].get();
    if (replay == nullptr || !replay->begin_call(conditions_of(microbatches, rank))) continue;
    begun.push_back(replay);
    for (size_t i = 0; i < tasks_.size(); ++i) {
      for (int stage = 0; stage < schedule.stages(); ++stage) {
        if (schedule.rank_of(stage) == rank) task(i, stage).set_replay(replay);
      }
    }
  }
  return begun;
}

void CompiledBatch::bring_sources(MicroBatches& microbatches, runtime::Passes passes) {
  if (streams().empty()) return;
  Copies copies;
  for (MicroBatch& microbatch : microbatches) {
    for (size_t stage = 0; stage < microbatch.variant().stages().size(); ++stage) {
      if (!runs(stage)) continue;
      if (passes != runtime::Passes::backward)
        microbatch.bring_sources(stage, compile::kForward, copies);
      if (passes == runtime::Passes::forward) continue;
      microbatch.bring_sources(stage, compile::kInputGradient, copies);
      microbatch.bring_sources(stage, compile::kWeightGradient, copies);
    }
  }
}

void CompiledBatch::bind_accumulators(const MicroBatches& microbatches,
                                      runtime::Gradients& gradients) {
  const Schedule& schedule = layout_->plan.schedule;
  accumulators_.clear();
  const auto stages = static_cast<size_t>(schedule.stages());
  for (size_t i = 0; i < microbatches.size(); ++i) {
    const MicroBatch& microbatch = microbatches[i];
    // Micro-batches of one variant share their accumulators, but for those of their arguments.
    const bool shares = i > 0 && &microbatch.variant() == &microbatches[i - 1].variant() &&
                        !has_argument_gradient(microbatch.capture());
    for (int stage = 0; stage < schedule.stages() && !shares; ++stage) {
      auto& accumulators = accumulators_.emplace_back(microbatch.origins().size());
      if (!runs(stage)) continue;
      const int first = first_stage_of(schedule, stage);
      const compile::Program& program = microbatch.variant().stages()[stage].program;
      for (const size_t pass : {compile::kInputGradient, compile::kWeightGradient}) {
        for (const graph::Term& term : program.section(pass).terms) {
          const graph::Source& source = microbatch.capture().sources[term.source];
          if (source.is_gathered && buckets->scatters(source.index)) continue;
          accumulators[term.source] = gradients.accumulator(
              microbatch.origins()[term.source], first, schedule.rank_of(stage),
              microbatch.variant().device_of(term.source, stage));
        }
      }
    }
    for (size_t stage = 0; stage < stages; ++stage) {
      task(i, stage).set_accumulators(accumulators_[accumulators_.size() - stages + stage]);
    }
  }
}

// Every process then finishes the call alike: it weighs the losses and updates the buffers.
void CompiledBatch::share_results(MicroBatches& microbatches, runtime::Passes passes) {
  const Schedule& schedule = layout_->plan.schedule;
  const int self = coordinator()->rank();
  comm::Message own;
  for (const auto& [microbatch, value] : results_of(microbatches, schedule, self, passes)) {
    own.tensors.push_back(microbatch->values().get(value));
  }
  const runtime::Messages gathered = exchange_results(std::move(own));
  for (int rank = 0; rank < schedule.ranks(); ++rank) {
    size_t next = 0;
    for (const auto& [microbatch, value] : results_of(microbatches, schedule, rank, passes)) {
      microbatch->values().set(value, gathered[rank].tensors.at(next++));
    }
  }
}

void CompiledBatch::run(MicroBatches& microbatches, runtime::Passes passes,
                        runtime::Gradients* gradients) {
  if (passes != runtime::Passes::backward) make_tasks(microbatches);
  auto drop_tasks = c10::make_scope_exit([this] {
    tasks_.clear();
    casts_.clear();
  });
  std::vector<const Variant*> variants;
  for (const MicroBatch& microbatch : microbatches) variants.push_back(&microbatch.variant());
  place_buffers(variants, passes, gradients);
  bring_sources(microbatches, passes);
  if (passes != runtime::Passes::forward) bind_accumulators(microbatches, *gradients);
  const auto replays = passes == runtime::Passes::both ? begin_replays(microbatches)
                                                       : std::vector<compile::Replay*>();
  runtime::Facts facts = coordinator() ? facts_of(microbatches) : runtime::Facts();
  if (buckets) facts.push_back(fact_of_experts(variants));
  facts.insert(facts.end(), facts_.begin(), facts_.end());
  execute({.schedule = layout_->plan.schedule,
           .tasks = tasks_,
           .passes = passes,
           .facts = std::move(facts),
           .runs_only_aten = coordinator() != nullptr && runs_only_aten(microbatches)});
  std::ranges::for_each(replays, &compile::Replay::end_call);
  for (size_t i = 0; i < microbatches.size(); ++i) {
    for (size_t stage = 0; stage < tasks_[i].size(); ++stage) {
      task(i, stage).deliver(microbatches[i].values());
    }
  }
  if (coordinator()) share_results(microbatches, passes);
  if (passes == runtime::Passes::forward) drop_tasks.release();
}

bool has_half_precision(const graph::Graph& graph) {
  return std::ranges::any_of(graph.values, [](const graph::Value& value) {
    return c10::isReducedFloatingType(value.type.dtype);
  });
}

}  // namespace headrace::pipeline
