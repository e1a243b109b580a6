// A micro-batch, bound to the variant that serves it, and its work in one compiled stage.
#pragma once

#include <deque>
#include <memory>
#include <utility>
#include <vector>

#include "headrace/compile/binding.h"
#include "headrace/pipeline/compiled/variant.h"
#include "headrace/pipeline/microbatch.h"
#include "headrace/pipeline/placement.h"
#include "headrace/runtime/buckets.h"
#include "headrace/runtime/loop.h"

namespace headrace::pipeline {

// A micro-batch bound to the variant that serves it, and to the tensors that the variant reads.

class MicroBatch final : public compile::Binding {
 public:
  MicroBatch(Chunk chunk, std::shared_ptr<const Variant> variant,
             const std::vector<graph::NamedTensor>& state, const graph::Tensors& constants);

  [[nodiscard]] const Variant& variant() const { return *running_; }
  [[nodiscard]] const Chunk& chunk() const { return chunk_; }
  /// `sources()` on a stage's device, as far as `bring_sources` has brought them.
  const graph::Tensors& sources_of(size_t stage);
  void bring_sources(size_t stage, size_t pass, Copies& copies);

  /// Binds the variant's experts to this rank's shards.
  void bind_experts(const runtime::Buckets& buckets);
  /// By the `index` of its source. Undefined if it is unused.
  void set_cotangent(size_t index, const at::Tensor& cotangent);
  /// Fits `variant()` to the cotangents that were set, and says whether that changed it.
  bool drop_unused_outputs(const graph::Cut& cut);
  /// Throws if a source no longer has the type that the stages were compiled for.
  void check_sources() const;

 private:
  Chunk chunk_;
  std::shared_ptr<const Variant> variant_;
  const Variant* running_;
  std::vector<bool> unused_;             // by the index of a cotangent
  std::vector<graph::Tensors> brought_;  // by stage
};

using MicroBatches = std::deque<MicroBatch>;

// A micro-batch in a compiled stage.

class CompiledTask final : public runtime::Task, compile::Replicas {
 public:
  /// Each of `sources` is read only when a pass needs it, so cotangents may come after F.
  /// With `recompute`, F keeps nothing but its inputs, and I begins by running it again.
  /// `buckets` may be null.
  CompiledTask(const graph::Capture& capture, const Variant::Stage& stage,
               const graph::Tensors& sources, const compile::Context& context, bool recompute,
               runtime::Buckets* buckets);

  [[nodiscard]] std::span<const int> senders(Pass pass) const override;
  [[nodiscard]] std::span<const int> receivers(Pass pass) const override;
  runtime::Messages run(Pass pass, runtime::Messages received) override;
  [[nodiscard]] const std::vector<graph::TensorType>* types_for(int stage) const override {
    return &stage_.sent_types.at(stage);
  }
  at::Tensor allocate(const graph::TensorType& type) override {
    return context_.arena->allocate(type);
  }
  [[nodiscard]] std::vector<schedule::Collective> collectives(const Action& action) const override;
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
  at::Tensor gather(const compile::GatheredWeight& weight) override;
  compile::Accumulator& accumulator(size_t source) override;
  void note_term(size_t source) override;
  [[nodiscard]] std::vector<const graph::Node*> collective_nodes(Pass pass) const;

  const graph::Capture& capture_;
  const Variant::Stage& stage_;
  const graph::Tensors& sources_;
  compile::Context context_;
  bool recompute_;
  runtime::Buckets* buckets_;
  std::span<const int64_t> offsets_;
  graph::Tensors forward_inputs_;
  std::array<size_t, 3> collectives_{};  // that each pass has issued
  compile::Frame frame_;
  std::vector<std::pair<graph::ValueId, at::Tensor>> results_;
};

}  // namespace headrace::pipeline
