// A pipeline's eager stages: plans the model's layers, and binds each call to them.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "headrace/pipeline/batch.h"
#include "headrace/pipeline/eager/batch.h"

namespace headrace::pipeline {

class EagerStages final : public Stages {
 public:
  using Stages::Stages;

  std::shared_ptr<Batch> bind_whole(const Call& call, graph::Goal goal, uint64_t seed,
                                    const runtime::Messages& replicas_inputs) override;
  std::shared_ptr<Batch> bind_separate(const Call& call, graph::Goal goal,
                                       std::vector<Chunk> chunks) override;
  OutputShapes probe(const Call& call, int64_t rows) override;
  [[nodiscard]] const Plan* plan() const override { return plan_ ? &*plan_ : nullptr; }

  /// From now on, calls like this one run as one micro-batch.
  void keep_whole(const Call& call, std::string cause) {
    mixing_[call.outline()] = {.cause = std::move(cause)};
  }
  void split_again(const Call& call) { mixing_.erase(call.outline()); }

 private:
  struct Mixing {
    std::string cause;
    bool has_run = false;  // as one micro-batch
  };

  std::shared_ptr<EagerBatch> bind_mixed(const Call& call, const std::vector<Input>& inputs,
                                         graph::Goal goal, uint64_t seed, Mixing& mixing);
  std::shared_ptr<EagerBatch> bind_unsplit(const Call& call, const std::vector<Input>& inputs,
                                           graph::Goal goal, uint64_t seed);
  void lay_out(const Call& call, const detail::Chain& chain);
  std::shared_ptr<EagerBatch> make_batch(const Call& call, detail::Chain chain,
                                         std::vector<Chunk> chunks,
                                         graph::Goal goal = graph::Goal::outputs);
  void dry_run(const Call& call, const std::vector<Input>& inputs,
               std::vector<std::optional<int64_t>> dims, int64_t rows,
               const RowRegistry& microbatches, bool keeps_rows);

  std::shared_ptr<const EagerLayout> layout_;
  std::optional<Plan> plan_;  // with the latest call's barriers
  LossTraces loss_traces_{.tracer = compile::Tracer(/*is_static=*/false)};
  std::map<std::string, Mixing> mixing_;  // by the modules' types and training flags
  /// By those and the micro-batches' rows.
  std::map<std::string, std::shared_ptr<Checked>> checked_;
};

}  // namespace headrace::pipeline
