// A micro-batch bound to the variant that serves it, and to the tensors that the variant reads.
#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "headrace/compile/binding.h"
#include "headrace/pipeline/compiled/variant.h"
#include "headrace/pipeline/microbatch.h"
#include "headrace/pipeline/placement.h"

namespace headrace::pipeline {

class MicroBatch final : public compile::Binding {
 public:
  MicroBatch(Chunk chunk, std::shared_ptr<const Variant> variant,
             const std::vector<graph::NamedTensor>& state, const graph::Tensors& constants);

  [[nodiscard]] const Variant& variant() const { return *running_; }
  [[nodiscard]] const Chunk& chunk() const { return chunk_; }
  /// `sources()` on a stage's device, as far as `bring_sources` has brought them.
  const graph::Tensors& sources_of(size_t stage);
  void bring_sources(size_t stage, size_t pass, Copies& copies);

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

}  // namespace headrace::pipeline
