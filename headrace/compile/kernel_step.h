// A step that runs a group of pointwise operators as one generated kernel.
#pragma once

#include <vector>

#include "headrace/compile/fusion.h"
#include "headrace/compile/step.h"

namespace headrace::compile {

class KernelStep final : public Step {
 public:
  /// Stores only the values for which `is_needed` holds.
  KernelStep(const graph::Graph& graph, const Group& group,
             c10::function_ref<bool(graph::ValueId)> is_needed);

  /// False for a lone operator that reads across rows, which ATen does better, in tiles.
  [[nodiscard]] bool beats_aten() const;
  [[nodiscard]] const codegen::Loop& loop() const { return loop_; }
  /// Must be given the function for `loop()` before it runs.
  void link(codegen::KernelFunction function) { function_ = function; }

  void run(Machine& machine) const override;
  [[nodiscard]] std::string text(const graph::Printer& print) const override;

 private:
  struct Input {
    graph::ValueId value;
    int64_t byte_offset;
    codegen::Type type;
    std::vector<int64_t> strides;

    bool operator==(const Input&) const = default;
  };

  int append(const Pointwise& code, const LoopNest& nest);
  int load(Input input);
  at::Tensor make_output(Machine& machine, size_t index) const;

  const graph::Graph& graph_;
  std::vector<graph::NodeId> nodes_;
  codegen::Loop loop_;
  codegen::KernelFunction function_ = nullptr;
  std::vector<Input> inputs_;
  std::vector<int> loads_;                            // the instruction for each input
  std::unordered_map<graph::ValueId, int> computed_;  // and for each node's value
  std::vector<int64_t> sizes_;
  std::vector<int64_t> strides_;
  std::vector<double> scalars_;
  std::vector<graph::ValueId> read_in_step_;  // whose buffers an output could take over
};

}  // namespace headrace::compile
