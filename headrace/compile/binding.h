// A capture bound to the tensors of one call.
#pragma once

#include <cstdint>
#include <vector>

#include "headrace/compile/arena.h"
#include "headrace/compile/gathering_evaluator.h"
#include "headrace/graph/capture.h"

namespace headrace::compile {

class Binding {
 public:
  /// Refers to `capture`.
  Binding(const graph::Capture& capture, const graph::Inputs& inputs, uint64_t seed);

  [[nodiscard]] const graph::Capture& capture() const { return capture_; }
  /// The caller's own tensor for each source, and undefined for cotangents.
  [[nodiscard]] const graph::Tensors& origins() const { return origins_; }
  /// What the programs read for each source.
  graph::Tensors& sources() { return sources_; }
  graph::Evaluator& values() { return values_; }

  /// Of a result, once its program has run, or of a value that depends on no weight.
  at::Tensor evaluate(const graph::Ref& ref);

 protected:
  graph::Tensors origins_;
  graph::Tensors sources_;

 private:
  const graph::Capture& capture_;
  GatheringEvaluator values_;
};

/// `tensor` with the strides of `type`, or zeros if it is undefined. A copy comes from `arena` if
/// there is one. Hold a `Bypass`.
at::Tensor laid_out_as(const at::Tensor& tensor, const graph::TensorType& type,
                       Arena* arena = nullptr);

}  // namespace headrace::compile
