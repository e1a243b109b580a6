#include "headrace/pipeline/batch.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <utility>

namespace headrace::pipeline {
namespace {

using Kind = graph::Source::Kind;

bool has_argument_gradient(const graph::Capture& capture) {
  return std::ranges::any_of(capture.gradients, [&](const graph::Term& term) {
    return capture.sources[term.source].kind == Kind::argument;
  });
}

}  // namespace

MicroBatch::MicroBatch(Chunk chunk, std::shared_ptr<const Variant> variant,
                       const std::vector<graph::NamedTensor>& state, uint64_t seed)
    : chunk_(std::move(chunk)),
      variant_(std::move(variant)),
      running_(variant_.get()),
      unused_(capture().outputs.size()),
      seed_(seed),
      values_(
          capture().graph,
          [this](graph::ValueId value) {
            return sources_[&capture().source_of(value) - capture().sources.data()];
          },
          seed) {
  for (const graph::Source& source : capture().sources) {
    origins_.push_back(source.kind == Kind::cotangent
                           ? at::Tensor()
                           : graph::tensor_of(source, state, chunk_.arguments));
  }
  sources_ = origins_;
}

at::Tensor MicroBatch::evaluate(const graph::Ref& ref) {
  const dispatch::Bypass bypass;
  return values_.evaluate(ref);
}

void MicroBatch::set_cotangent(size_t output, const at::Tensor& cotangent) {
  unused_[output] = !cotangent.defined();
  const dispatch::Bypass bypass;
  for (size_t i = 0; i < sources_.size(); ++i) {
    const graph::Source& source = capture().sources[i];
    if (source.kind != Kind::cotangent || source.index != output) continue;
    const graph::TensorType& type = capture().graph.type(source.value);
    if (!cotangent.defined()) {
      sources_[i] = dispatch::allocate(type).zero_();
    } else {
      sources_[i] =
          type.describes(cotangent) ? cotangent : dispatch::allocate(type).copy_(cotangent);
    }
  }
}

bool MicroBatch::drop_unused_outputs(const graph::Cut& cut) {
  const Variant* previous = std::exchange(running_, &variant_->without(unused_, cut));
  return running_ != previous;
}

void MicroBatch::check_sources() const {
  for (size_t i = 0; i < origins_.size(); ++i) {
    const graph::Source& source = capture().sources[i];
    if (!origins_[i].defined() || capture().graph.type(source.value).describes(origins_[i]))
      continue;
    fail("Pipeline: \"", source.name, "\" changed its shape or dtype between the forward and the ",
         "backward pass. Call backward() first.");
  }
}

bool Batch::is_random() const {
  return std::ranges::any_of(microbatches, &Variant::is_random, &MicroBatch::variant);
}

CompiledTask& Batch::task(size_t microbatch, size_t stage) {
  return dynamic_cast<CompiledTask&>(*tasks_[microbatch][stage]);
}

void Batch::make_tasks(const Schedule& schedule, Checkpoint checkpoint, Ranks& ranks) {
  tasks_.clear();
  for (MicroBatch& microbatch : microbatches) {
    const bool recompute =
        checkpoint == Checkpoint::always ||
        (checkpoint == Checkpoint::except_last && &microbatch != &microbatches.back());
    auto& row = tasks_.emplace_back();
    for (const Variant::Stage& stage : microbatch.variant().stages()) {
      const int rank = schedule.rank_of(static_cast<int>(row.size()));
      row.push_back(std::make_unique<CompiledTask>(
          stage, microbatch.sources(),
          compile::Context{.seed = microbatch.seed(), .pool = &ranks.pools[rank]},
          recompute && !microbatch.capture().gradients.empty()));
    }
  }
}

void Batch::bind_accumulators(const Schedule& schedule, Gradients& gradients) {
  accumulators_.clear();
  const auto stages = static_cast<size_t>(schedule.stages());
  for (size_t i = 0; i < microbatches.size(); ++i) {
    const MicroBatch& microbatch = microbatches[i];
    // Micro-batches of one variant share their accumulators, but for those of their arguments.
    const bool shares = i > 0 && &microbatch.variant() == &microbatches[i - 1].variant() &&
                        !has_argument_gradient(microbatch.capture());
    for (int stage = 0; stage < schedule.stages() && !shares; ++stage) {
      auto& accumulators = accumulators_.emplace_back(microbatch.origins().size());
      const compile::Program& program = microbatch.variant().stages()[stage].program;
      for (const size_t pass : {compile::kInputGradient, compile::kWeightGradient}) {
        for (const graph::Term& term : program.section(pass).terms) {
          accumulators[term.source] = gradients.accumulator(microbatch.origins()[term.source],
                                                            stage, schedule.rank_of(stage));
        }
      }
    }
    for (size_t stage = 0; stage < stages; ++stage) {
      task(i, stage).set_accumulators(accumulators_[accumulators_.size() - stages + stage]);
    }
  }
}

void Batch::run(Passes passes, const Schedule& schedule, Checkpoint checkpoint, Ranks& ranks,
                Gradients* gradients) {
  if (passes != Passes::backward) make_tasks(schedule, checkpoint, ranks);
  auto drop_tasks = c10::make_scope_exit([this] { tasks_.clear(); });
  if (passes != Passes::forward) bind_accumulators(schedule, *gradients);
  ranks.threads.run([&](comm::Transport& self) {
    ranks.pools[self.rank()].age();
    run_rank(self, schedule, tasks_, passes);
  });
  for (size_t i = 0; i < microbatches.size(); ++i) {
    for (size_t stage = 0; stage < tasks_[i].size(); ++stage) {
      task(i, stage).deliver(microbatches[i].values());
    }
  }
  if (passes == Passes::forward) drop_tasks.release();
}

}  // namespace headrace::pipeline
