// A micro-batch bound to the variant that serves it, and to the tensors that the variant reads.
#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "headrace/pipeline/compiled/variant.h"
#include "headrace/pipeline/microbatch.h"
#include "headrace/pipeline/placement.h"

namespace headrace::pipeline {

class MicroBatch {
 public:
  MicroBatch(Chunk chunk, std::shared_ptr<const Variant> variant,
             const std::vector<graph::NamedTensor>& state);

  [[nodiscard]] const graph::Capture& capture() const { return variant_->capture(); }
  [[nodiscard]] const Variant& variant() const { return *running_; }
  [[nodiscard]] const Chunk& chunk() const { return chunk_; }
  /// The caller's own tensor for each source, and undefined for cotangents.
  [[nodiscard]] const graph::Tensors& origins() const { return origins_; }
  /// What the stages read for each source.
  graph::Tensors& sources() { return sources_; }
  /// The same on a stage's device, as far as `bring_sources` has brought them.
  const graph::Tensors& sources_of(size_t stage);
  void bring_sources(size_t pass, Copies& copies);
  graph::Evaluator& values() { return values_; }

  /// Of a result, once its stage has run, or of a value that depends on no weight.
  at::Tensor evaluate(const graph::Ref& ref);
  /// With the counts that depend on a weight only if its stages `have_run`.
  graph::Counted reduced(size_t output, bool have_run);
  /// Zeros if `cotangent` is undefined.
  void set_cotangent(size_t output, const at::Tensor& cotangent);
  /// Fits `variant()` to the cotangents that were set, and says whether that changed it.
  bool drop_unused_outputs(const graph::Cut& cut);
  /// Throws if a source no longer has the type that the stages were compiled for.
  void check_sources() const;

 private:
  Chunk chunk_;
  std::shared_ptr<const Variant> variant_;
  const Variant* running_;
  std::vector<bool> unused_;  // by output
  graph::Tensors origins_;
  graph::Tensors sources_;
  std::vector<graph::Tensors> brought_;  // by stage
  GatheringEvaluator values_;
};

using MicroBatches = std::deque<MicroBatch>;

}  // namespace headrace::pipeline
