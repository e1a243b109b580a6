// A pipeline's compiled stages: traces each call, and plans and compiles what it needs.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <string>
#include <unordered_map>

#include "headrace/compile/tracer.h"
#include "headrace/pipeline/batch.h"
#include "headrace/pipeline/compiled/batch.h"
#include "headrace/pipeline/compiled/prediction.h"
#include "headrace/pipeline/compiled/variant.h"

namespace headrace::pipeline {

struct JointInputs;
struct Partitioned;

/// The model cannot be captured, but might run eagerly.
class NeedsEagerStages : public CaptureError {
 public:
  using CaptureError::CaptureError;
};

/// One run of the call's code on these tensors. With `divides`, a sum and a count become one loss.
graph::Trace trace_call(const Call& call, const graph::Tensors& tensors,
                        const graph::Tracing& tracing, bool divides);

class CompiledStages final : public Stages {
 public:
  using Stages::Stages;

  std::shared_ptr<Batch> bind_whole(const Call& call, graph::Goal goal, uint64_t seed,
                                    const runtime::Messages& replicas_inputs) override;
  std::shared_ptr<Batch> bind_separate(const Call& call, graph::Goal goal,
                                       std::vector<Chunk> chunks) override;
  OutputShapes probe(const Call& call, int64_t rows) override;
  [[nodiscard]] const Plan* plan() const override { return plan_ ? &*plan_ : nullptr; }

  /// By rank of one pipeline.
  void note_peaks(std::vector<int64_t> bytes);
  /// Keeps the plan.
  void forget_captures();
  /// After a call that has failed, perhaps before this rank saw a number change and after another.
  void forget_varying_numbers();

 private:
  /// `local` is the call with shards in place of sharded tensors.
  compile::Traced trace(const Call& call, const Call& local, graph::Goal goal,
                        const graph::Tensors& arguments, uint64_t seed, bool divides);
  Partitioned partition(const Call& call, const Call& local, const compile::Traced& traced,
                        graph::Goal goal, const Chunk& whole, const std::vector<Input>& inputs,
                        const JointInputs* joint);
  bool adopt_batch_dims(const std::string& caller, const JointInputs& joint,
                        const Partitioned& partitioned);
  std::shared_ptr<const Variant> make_variant(const Call& call, graph::Capture capture,
                                              graph::Goal goal, size_t microbatches,
                                              bool may_send_tokens);
  [[nodiscard]] CompiledBatch::Setup set_up(
      const Call& call, const Call& local, graph::Goal goal,
      c10::function_ref<std::vector<runtime::Need>()> needs) const;
  [[nodiscard]] Circumstances circumstances_of(const Call& call) const;
  /// `plan` runs on one rank, for so many micro-batches. With more, they may be up to `most`.
  void lay_out(
      const Call& call, int64_t most,
      c10::function_ref<PlannedStages(const plan::Constraints&, const Circumstances&)> plan);
  [[nodiscard]] std::vector<double> budgets_for(const Call& call, const graph::Capture& capture,
                                                size_t microbatches);
  void note_traced_bytes(const compile::Traced& traced);
  /// Returns whether the weights may have changed since a trace that read them.
  bool settle(const Call& call, bool has_read_weights);
  void report(std::vector<std::string> barriers, const std::string& weight_read);

  std::shared_ptr<const CompiledLayout> layout_;
  std::optional<Plan> plan_;  // with the latest call's barriers
  // By goal.
  std::array<compile::Tracer, 2> tracers_{compile::Tracer(settings_->is_static),
                                          compile::Tracer(settings_->is_static)};
  int64_t planned_volume_ = 0;         // the `activation_volume` of the first variant
  bool reads_weights_ = false;         // the latest trace did
  std::vector<int64_t> traced_bytes_;  // by rank, for that
  // By name:
  std::unordered_map<std::string, c10::Device> homes_;  // from the first capture to read it
  std::map<std::string, std::optional<int64_t>> dims_;  // that have been found for arguments
};

}  // namespace headrace::pipeline
