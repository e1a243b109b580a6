#include "headrace/pipeline/compiled/batch.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <utility>
#include "headrace/pipeline/compiled/sharing.h"
#include "headrace/pipeline/distributed/buckets.h"
#include "headrace/pipeline/sharded.h"

namespace headrace::pipeline {
namespace {

using Kind = graph::Source::Kind;

bool has_argument_gradient(const graph::Capture& capture) {
  return std::ranges::any_of(capture.gradients, [&](const graph::Term& term) {
    return capture.sources[term.source].kind == Kind::argument;
  });
}

// For each value, whether it is computed from an argument that is split.
std::vector<bool> follow_batch(const std::vector<bool>& is_split, const graph::Capture& capture) {
  std::vector<graph::ValueId> roots;
  for (const graph::Source& source : capture.sources) {
    if (source.kind == Kind::argument && is_split[source.index]) roots.push_back(source.value);
  }
  return capture.graph.descendants(roots);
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
                             std::vector<Chunk> chunks,
                             const std::vector<std::shared_ptr<const Variant>>& variants,
                             std::optional<OutputShapes> probe)
    : Batch(std::move(site), std::move(chunks)),
      layout_(std::move(layout)),
      probe_(std::move(probe)) {
  if (Crew* crew = this->site().crew.get()) {
    loan_.emplace(*crew, this->site().residence.holdings(), call.subject.state,
                  needs_of(variants, layout_->plan.schedule));
  }
  for (size_t i = 0; i < variants.size(); ++i) {
    microbatches_.emplace_back(this->chunks()[i], variants[i], call.subject.state);
  }
  for (const Input& input : call.inputs) is_split_.push_back(input.dim.has_value());
  prepare_updates(call, microbatches_, is_divided());
}

std::vector<LossShare> CompiledBatch::shares(bool have_run) {
  std::vector<LossShare> shares;
  for (MicroBatch& microbatch : microbatches_) {
    const graph::Capture& capture = microbatch.capture();
    shares.push_back(
        {.rows = microbatch.chunk().rows,
         .reduced = microbatch.reduced(0, have_run),
         .returns_count = capture.returns_count,
         .value = have_run ? microbatch.evaluate(capture.outputs[0].ref) : at::Tensor()});
  }
  return shares;
}

// Returns what it divided them by: the batch's count, or its rows until that is known.
double CompiledBatch::set_loss_cotangents(double scale) {
  const Reduction reduction = site().settings.reduction;
  const std::vector<LossShare> known = shares(false);
  double rows = 0;
  bool counts_are_known = true;
  for (size_t i = 0; i < known.size(); ++i) {
    const graph::Capture& capture = microbatches_[i].capture();
    check_reduction(known[i], reduction, is_divided() || capture.weighs_own_loss());
    counts_are_known &= known[i].reduced.count || !capture.outputs[0].reduced.count;
    rows += static_cast<double>(known[i].rows);
  }
  std::vector<double> totals{rows, total_count(known), counts_are_known ? 0.0 : 1.0};
  if (site().crew) totals = site().crew->pool(totals);
  double divisor = 1;
  if (reduction == Reduction::mean) divisor = totals[2] == 0 ? totals[1] : totals[0];
  for (size_t i = 0; i < known.size(); ++i) {
    const graph::Capture& capture = microbatches_[i].capture();
    const double weight = capture.weighs_own_loss() ? 1 : known[i].weight(reduction);
    microbatches_[i].set_cotangent(
        0, filled(capture.outputs[0].ref.type, weight == 0 ? 0 : scale * weight / divisor));
  }
  return divisor;
}

Loss CompiledBatch::step(double scale, Gradients& gradients, Buckets* buckets) {
  const double divisor = set_loss_cotangents(scale);
  run(Passes::both, &gradients, buckets);
  Loss loss = loss_of(shares(true), divisor);
  writes_ = collect_updates(microbatches_, site().settings.deferred_batch_norm);
  return loss;
}

Gathered CompiledBatch::forward() {
  run(Passes::forward, nullptr);
  Gathered gathered{.probe = probe_};
  const std::vector<bool> follows = follow_batch(is_split_, microbatches_[0].capture());
  for (MicroBatch& microbatch : microbatches_) {
    const graph::Capture& capture = microbatch.capture();
    Outputs& outputs = gathered.microbatches.emplace_back(
        Outputs{.rows = microbatch.chunk().rows, .structure = capture.structure});
    for (const graph::Output& output : capture.outputs) {
      const at::Tensor tensor = microbatch.evaluate(output.ref);
      outputs.tensors.push_back(
          {.tensor = dispatch::tensor_over(tensor.storage(), graph::TensorType::of(tensor)),
           .requires_grad = output.requires_grad,
           .reduced = microbatch.reduced(outputs.tensors.size(), true)});
    }
  }
  for (const graph::Output& output : microbatches_[0].capture().outputs) {
    gathered.follows_batch.push_back(follows[output.ref.value]);
  }
  writes_ = collect_updates(microbatches_, site().settings.deferred_batch_norm);
  return gathered;
}

graph::Tensors CompiledBatch::differentiable_inputs() {
  graph::Tensors inputs;
  for (MicroBatch& microbatch : microbatches_) {
    for (size_t i = 0; i < microbatch.origins().size(); ++i) {
      const at::Tensor& origin = microbatch.origins()[i];
      if (!origin.defined()) continue;
      const bool is_copied = !origin.is_same(microbatch.sources()[i]);
      if (origin.requires_grad() || !is_copied) inputs.push_back(origin);
    }
  }
  return inputs;
}

// It runs the forward pass again if an output is unused, or after retain_graph=True.
void CompiledBatch::backward(const graph::Tensors& cotangents, Gradients& gradients) {
  bool can_resume = !tasks_.empty();
  auto next = cotangents.begin();
  for (MicroBatch& microbatch : microbatches_) {
    const std::vector<graph::Output>& outputs = microbatch.capture().outputs;
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (outputs[i].requires_grad) microbatch.set_cotangent(i, *next++);
    }
    microbatch.check_sources();
    if (microbatch.drop_unused_outputs(layout_->cut)) can_resume = false;
  }
  run(can_resume ? Passes::backward : Passes::both, &gradients);
}

std::vector<graph::NamedTensor> CompiledBatch::commit() {
  compile::apply_updates(std::exchange(writes_, {}));
  return site().replicas() > 1 ? updated_state(microbatches_) : std::vector<graph::NamedTensor>();
}

void CompiledBatch::rewind() { compile::apply_updates(undoing_updates(microbatches_)); }

graph::Tensors CompiledBatch::run_unsplit(const Call& call, const graph::Tensors& arguments) const {
  return with_whole_outputs(call.subject).run(arguments).outputs;
}

bool CompiledBatch::is_random() const {
  return std::ranges::any_of(microbatches_, &Variant::is_random, &MicroBatch::variant);
}

bool CompiledBatch::uses_half_precision() const {
  return std::ranges::any_of(
      microbatches_[0].capture().graph.values,
      [](const graph::Value& value) { return c10::isReducedFloatingType(value.type.dtype); });
}

CompiledTask& CompiledBatch::task(size_t microbatch, size_t stage) {
  return dynamic_cast<CompiledTask&>(*tasks_[microbatch][stage]);
}

bool CompiledBatch::runs(size_t stage) const {
  return site().runs(layout_->plan.schedule.rank_of(static_cast<int>(stage)));
}

void CompiledBatch::make_tasks(Buckets* buckets) {
  tasks_.clear();
  casts_.assign(site().pools.size(), {});
  for (MicroBatch& microbatch : microbatches_) {
    const bool recompute = site().settings.recomputes(tasks_.size(), microbatches_.size());
    auto& row = tasks_.emplace_back();
    for (const Variant::Stage& stage : microbatch.variant().stages()) {
      const int rank = layout_->plan.schedule.rank_of(static_cast<int>(row.size()));
      compile::Context context{
          .seed = microbatch.chunk().seed, .pool = &site().pools[rank], .casts = &casts_[rank]};
      if (buckets != nullptr) {
        context.on_term = [buckets, &microbatch](size_t source) {
          buckets->note_term(microbatch.origins()[source]);
        };
      }
      row.push_back(std::make_unique<CompiledTask>(
          stage, streams().empty() ? microbatch.sources() : microbatch.sources_of(row.size()),
          std::move(context), recompute && !microbatch.capture().gradients.empty()));
    }
  }
}

void CompiledBatch::bring_sources(Passes passes) {
  if (streams().empty()) return;
  Copies copies;
  for (MicroBatch& microbatch : microbatches_) {
    for (size_t stage = 0; stage < microbatch.variant().stages().size(); ++stage) {
      if (!runs(stage)) continue;
      if (passes != Passes::backward) microbatch.bring_sources(stage, compile::kForward, copies);
      if (passes == Passes::forward) continue;
      microbatch.bring_sources(stage, compile::kInputGradient, copies);
      microbatch.bring_sources(stage, compile::kWeightGradient, copies);
    }
  }
}

void CompiledBatch::bind_accumulators(Gradients& gradients) {
  const Schedule& schedule = layout_->plan.schedule;
  accumulators_.clear();
  const auto stages = static_cast<size_t>(schedule.stages());
  for (size_t i = 0; i < microbatches_.size(); ++i) {
    const MicroBatch& microbatch = microbatches_[i];
    // Micro-batches of one variant share their accumulators, but for those of their arguments.
    const bool shares = i > 0 && &microbatch.variant() == &microbatches_[i - 1].variant() &&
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

void CompiledBatch::expect_terms(Buckets& buckets) const {
  for (const MicroBatch& microbatch : microbatches_) {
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
void CompiledBatch::share_results(Passes passes) {
  const Schedule& schedule = layout_->plan.schedule;
  const int self = site().crew->rank();
  comm::Message own;
  for (const auto& [microbatch, value] : results_of(microbatches_, schedule, self, passes)) {
    own.tensors.push_back(microbatch->values().get(value));
  }
  const Messages heard = compare_notes(std::move(own));
  for (int rank = 0; rank < schedule.ranks(); ++rank) {
    size_t next = 0;
    for (const auto& [microbatch, value] : results_of(microbatches_, schedule, rank, passes)) {
      microbatch->values().set(value, heard[rank].tensors.at(next++));
    }
  }
}

void CompiledBatch::run(Passes passes, Gradients* gradients, Buckets* buckets) {
  if (passes != Passes::backward) make_tasks(buckets);
  auto drop_tasks = c10::make_scope_exit([this] {
    tasks_.clear();
    casts_.clear();
  });
  bring_sources(passes);
  if (passes != Passes::forward) bind_accumulators(*gradients);
  if (buckets != nullptr) expect_terms(*buckets);
  run_rows({.schedule = layout_->plan.schedule,
            .tasks = tasks_,
            .passes = passes,
            .buckets = buckets,
            .facts = site().crew ? facts_of(microbatches_) : Facts(),
            .runs_only_aten = site().crew && runs_only_aten(microbatches_)});
  for (size_t i = 0; i < microbatches_.size(); ++i) {
    for (size_t stage = 0; stage < tasks_[i].size(); ++stage) {
      task(i, stage).deliver(microbatches_[i].values());
    }
  }
  if (site().crew) share_results(passes);
  if (passes == Passes::forward) drop_tasks.release();
}

}  // namespace headrace::pipeline
