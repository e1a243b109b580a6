#include "headrace/pipeline/compiled/batch.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <utility>

#include "headrace/pipeline/compiled/sharing.h"
#include "headrace/pipeline/distributed/buckets.h"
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

CompiledBatch::CompiledBatch(std::shared_ptr<Site> site,
                             std::shared_ptr<const CompiledLayout> layout, const Call& call,
                             std::vector<Chunk> chunks, std::vector<Need> needs, Facts facts)
    : Batch(std::move(site), std::move(chunks)),
      layout_(std::move(layout)),
      facts_(std::move(facts)) {
  if (Coordinator* coordinator = this->site().coordinator.get())
    fetched_weights_.emplace(*coordinator, this->site().residence.holdings(), call.subject.state,
                             std::move(needs));
}

graph::Tensors CompiledBatch::run_unsplit(const Call& call, const graph::Tensors& arguments) const {
  return with_whole_outputs(call.subject).run(arguments).outputs;
}

CompiledTask& CompiledBatch::task(size_t microbatch, size_t stage) {
  return dynamic_cast<CompiledTask&>(*tasks_[microbatch][stage]);
}

bool CompiledBatch::runs(size_t stage) const {
  return site().runs(layout_->plan.schedule.rank_of(static_cast<int>(stage)));
}

void CompiledBatch::make_tasks(MicroBatches& microbatches, Buckets* buckets) {
  tasks_.clear();
  casts_.assign(site().arenas.size(), {});
  for (MicroBatch& microbatch : microbatches) {
    const bool recompute =
        recomputes(site().settings, microbatch.variant(), tasks_.size(), microbatches.size());
    auto& row = tasks_.emplace_back();
    for (const Variant::Stage& stage : microbatch.variant().stages()) {
      const int rank = layout_->plan.schedule.rank_of(static_cast<int>(row.size()));
      compile::Context context{
          .seed = microbatch.chunk().seed, .arena = &site().arenas[rank], .casts = &casts_[rank]};
      if (buckets != nullptr) {
        context.on_term = [buckets, &microbatch](size_t source) {
          buckets->note_term(microbatch.origins()[source]);
        };
      }
      row.push_back(std::make_unique<CompiledTask>(
          stage, streams().empty() ? microbatch.sources() : microbatch.sources_of(row.size()),
          std::move(context), recompute));
    }
  }
}

void CompiledBatch::predict_peaks(const std::vector<const Variant*>& variants) {
  const MemoryPlan memory = layout_->memory->of(variants, /*has_backward=*/true);
  peak_bytes_.resize(memory->size());
  for (size_t rank = 0; rank < memory->size(); ++rank)
    peak_bytes_[rank] = std::max(peak_bytes_[rank], (*memory)[rank].peak_bytes);
}

// Other calls may have come between a forward pass and its backward pass, so that has no plan.
void CompiledBatch::place_buffers(const MicroBatches& microbatches, Passes passes) {
  std::vector<const Variant*> variants;
  for (const MicroBatch& microbatch : microbatches) variants.push_back(&microbatch.variant());
  const bool is_planned = passes != Passes::backward && streams().empty();
  memory_ = is_planned ? layout_->memory->of(variants, passes == Passes::both) : nullptr;
  const Schedule& schedule = layout_->plan.schedule;
  for (int rank = 0; rank < schedule.ranks(); ++rank) {
    if (!is_planned) {
      site().arenas[rank].begin_step();
    } else {
      site().arenas[rank].begin_step((*memory_)[rank].planned_bytes,
                                     (*memory_)[rank].unplanned_bytes);
    }
  }
  for (size_t i = 0; i < tasks_.size(); ++i) {
    for (int stage = 0; stage < schedule.stages(); ++stage) {
      task(i, stage).set_offsets(is_planned && runs(stage)
                                     ? (*memory_)[schedule.rank_of(stage)].offsets[i][stage]
                                     : std::span<const int64_t>());
    }
  }
}

void CompiledBatch::bring_sources(MicroBatches& microbatches, Passes passes) {
  if (streams().empty()) return;
  Copies copies;
  for (MicroBatch& microbatch : microbatches) {
    for (size_t stage = 0; stage < microbatch.variant().stages().size(); ++stage) {
      if (!runs(stage)) continue;
      if (passes != Passes::backward) microbatch.bring_sources(stage, compile::kForward, copies);
      if (passes == Passes::forward) continue;
      microbatch.bring_sources(stage, compile::kInputGradient, copies);
      microbatch.bring_sources(stage, compile::kWeightGradient, copies);
    }
  }
}

void CompiledBatch::bind_accumulators(const MicroBatches& microbatches, Gradients& gradients) {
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

void CompiledBatch::expect_terms(const MicroBatches& microbatches, Buckets& buckets) const {
  for (const MicroBatch& microbatch : microbatches) {
    for (size_t stage = 0; stage < microbatch.variant().stages().size(); ++stage) {
      if (!runs(stage)) continue;
      const compile::Program& program = microbatch.variant().stages()[stage].program;
      for (const size_t pass : {compile::kInputGradient, compile::kWeightGradient}) {
        for (const graph::Term& term : program.section(pass).terms)
          buckets.expect_terms(microbatch.origins()[term.source], 1);
      }
    }
  }
}

// Every process then finishes the call alike: it weighs the losses and updates the buffers.
void CompiledBatch::share_results(MicroBatches& microbatches, Passes passes) {
  const Schedule& schedule = layout_->plan.schedule;
  const int self = site().coordinator->rank();
  comm::Message own;
  for (const auto& [microbatch, value] : results_of(microbatches, schedule, self, passes)) {
    own.tensors.push_back(microbatch->values().get(value));
  }
  const Messages gathered = compare_notes(std::move(own));
  for (int rank = 0; rank < schedule.ranks(); ++rank) {
    size_t next = 0;
    for (const auto& [microbatch, value] : results_of(microbatches, schedule, rank, passes)) {
      microbatch->values().set(value, gathered[rank].tensors.at(next++));
    }
  }
}

void CompiledBatch::run(MicroBatches& microbatches, Passes passes, Gradients* gradients,
                        Buckets* buckets) {
  if (passes != Passes::backward) make_tasks(microbatches, buckets);
  auto drop_tasks = c10::make_scope_exit([this] {
    tasks_.clear();
    casts_.clear();
  });
  place_buffers(microbatches, passes);
  bring_sources(microbatches, passes);
  if (passes != Passes::forward) bind_accumulators(microbatches, *gradients);
  if (buckets != nullptr) expect_terms(microbatches, *buckets);
  Facts facts = site().coordinator ? facts_of(microbatches) : Facts();
  facts.insert(facts.end(), facts_.begin(), facts_.end());
  run_rows({.schedule = layout_->plan.schedule,
            .tasks = tasks_,
            .passes = passes,
            .buckets = buckets,
            .facts = std::move(facts),
            .runs_only_aten = site().coordinator && runs_only_aten(microbatches)});
  for (size_t i = 0; i < microbatches.size(); ++i) {
    for (size_t stage = 0; stage < tasks_[i].size(); ++stage) {
      task(i, stage).deliver(microbatches[i].values());
    }
  }
  if (site().coordinator) share_results(microbatches, passes);
  if (passes == Passes::forward) drop_tasks.release();
}

bool has_half_precision(const graph::Graph& graph) {
  return std::ranges::any_of(graph.values, [](const graph::Value& value) {
    return c10::isReducedFloatingType(value.type.dtype);
  });
}

}  // namespace headrace::pipeline
