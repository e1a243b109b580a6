// A capture bound to the tensors of one call, and the writes that it puts off until the end.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>
#include <utility>
#include <vector>

#include "headrace/compile/arena.h"
#include "headrace/graph/capture.h"
#include "headrace/graph/interpreter.h"

namespace headrace::compile {

// One capture of a model, which serves the calls whose types and guards match. A pipeline compiles
// it into stages, and a compiled function into a forward and a backward pass.

class Variant {
 public:
  Variant(const Variant&) = delete;
  Variant& operator=(const Variant&) = delete;

  [[nodiscard]] const graph::Capture& capture() const { return capture_; }
  [[nodiscard]] bool is_random() const { return is_random_; }

 protected:
  explicit Variant(graph::Capture capture)
      : capture_(std::move(capture)), is_random_(capture_.is_random()) {}
  ~Variant() = default;

  graph::Capture capture_;

 private:
  bool is_random_;
};

// Evaluates a graph whose tensors are spread over devices.

/// Takes inputs and results on any device, and brings each to the graph's when it is read.
class GatheringEvaluator final : public graph::Evaluator {
 public:
  GatheringEvaluator(const graph::Graph& graph, std::function<at::Tensor(graph::ValueId)> input,
                     uint64_t seed)
      : Evaluator(graph, std::move(input), seed), types_(graph) {}

  const at::Tensor& get(graph::ValueId value) override;
  /// As `evaluate`, but a stage's result stays on the stage's device.
  at::Tensor evaluate_anywhere(const graph::Ref& ref);

 private:
  const graph::Graph& types_;
  graph::ValueId stays_ = graph::kBlank;
};

// A capture bound to the tensors of one call.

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

// A model's writes to its buffers and arguments, which are put off until a call has succeeded.

struct Write {
  at::Tensor target;
  at::Tensor contents;
};

/// Capture gave each argument memory of its own. So this throws `ArgumentError` if the capture
/// writes to memory that an argument shares with another, with the state or with a constant.
void check_unshared(std::string_view caller, const graph::Capture& capture,
                    const std::vector<graph::NamedTensor>& arguments,
                    const std::vector<graph::NamedTensor>& state, const graph::Tensors& constants);

void apply_updates(const std::vector<Write>& writes);

}  // namespace headrace::compile
