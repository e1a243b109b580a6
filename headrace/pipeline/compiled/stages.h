// A pipeline's compiled stages: captures, plans and compiles what a call needs.
#pragma once

#include <memory>
#include <string>
#include <unordered_map>

#include "headrace/compile/variant_cache.h"
#include "headrace/pipeline/compiled/planner.h"
#include "headrace/pipeline/compiled/variant.h"
#include "headrace/pipeline/stages.h"

namespace headrace::pipeline {

/// The model cannot be captured, but might run eagerly.
class NeedsEagerStages : public CaptureError {
 public:
  using CaptureError::CaptureError;
};

class CompiledStages final : public Stages {
 public:
  explicit CompiledStages(std::shared_ptr<Site> site) : site_(std::move(site)) {}

  std::shared_ptr<Batch> bind(const Call& call, graph::Goal goal,
                              std::vector<Chunk> chunks) override;
  [[nodiscard]] const Plan* plan() const override { return layout_ ? &layout_->plan : nullptr; }

  /// Keeps the plan.
  void forget_captures() { variants_.clear(); }

 private:
  /// `local` is the call with pieces in place of sharded tensors.
  std::shared_ptr<const Variant> variant_for(const compile::CallKey& key, const Call& call,
                                             const Call& local, graph::Goal goal,
                                             const graph::Tensors& arguments, uint64_t seed);
  std::shared_ptr<const Variant> make_variant(const Call& call, graph::Goal goal,
                                              const graph::Tensors& tensors, uint64_t seed);
  void lay_out(const Call& call, const graph::Capture& capture);
  [[nodiscard]] Homes homes_of_state(const Call& call) const;

  std::shared_ptr<Site> site_;
  std::shared_ptr<const CompiledLayout> layout_;
  compile::VariantCache variants_{"Pipeline"};
  std::unordered_map<std::string, c10::Device>
      homes_;  // by name, from the first capture to read it
};

}  // namespace headrace::pipeline
