// A micro-batch in a compiled stage.
#pragma once

#include <utility>
#include <vector>

#include "headrace/pipeline/compiled/variant.h"
#include "headrace/pipeline/runtime.h"

namespace headrace::pipeline {

class CompiledTask final : public Task {
 public:
  /// Each of `sources` is read only when a pass needs it, so cotangents may come after F.
  /// With `recompute`, F keeps nothing but its inputs, and I begins by running it again.
  CompiledTask(const Variant::Stage& stage, const graph::Tensors& sources, compile::Context context,
               bool recompute)
      : stage_(stage), sources_(sources), context_(std::move(context)), recompute_(recompute) {}

  [[nodiscard]] std::span<const int> senders(Pass pass) const override;
  [[nodiscard]] std::span<const int> receivers(Pass pass) const override;
  Messages run(Pass pass, Messages received) override;
  [[nodiscard]] const std::vector<graph::TensorType>* types_for(int stage) const override {
    return &stage_.sent_types.at(stage);
  }
  at::Tensor allocate(const graph::TensorType& type) override {
    return context_.arena->allocate(type);
  }
  void skip(Pass pass) override;

  /// As `plan::RankMemory` has them, or none.
  void set_offsets(std::span<const int64_t> offsets) { offsets_ = offsets; }
  void set_replay(compile::Replay* replay) { context_.replay = replay; }
  /// For the conditions of that.
  [[nodiscard]] const graph::Tensors& sources() const { return sources_; }
  [[nodiscard]] std::span<compile::Accumulator* const> accumulators() const {
    return context_.accumulators;
  }
  /// By source. Needed before I runs.
  void set_accumulators(std::span<compile::Accumulator* const> accumulators) {
    context_.accumulators = accumulators;
  }
  /// Moves out the results that its passes have computed so far.
  void deliver(graph::Environment& to);

 private:
  const Variant::Stage& stage_;
  const graph::Tensors& sources_;
  compile::Context context_;
  bool recompute_;
  std::span<const int64_t> offsets_;
  graph::Tensors forward_inputs_;
  std::array<size_t, 3> collectives_{};  // that each pass has issued
  compile::Frame frame_;
  std::vector<std::pair<graph::ValueId, at::Tensor>> results_;
};

}  // namespace headrace::pipeline
