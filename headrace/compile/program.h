// One stage, compiled: its passes as lists of steps that run with no Python and no autograd.
#pragma once

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "headrace/compile/lifetimes.h"
#include "headrace/compile/partition.h"
#include "headrace/compile/step.h"

namespace headrace::compile {

class KernelStep;

/// The step that runs a node which is in no kernel.
std::unique_ptr<Step> make_step(const graph::Graph& graph, const graph::Node& node,
                                bool is_verbatim);

class Program {
 public:
  /// One per stage, with all their kernels built at once. They refer to `capture`. With
  /// `is_verbatim`, each node is a call of its own operator, and so rounds as that does. Unless it
  /// `can_run`, no kernel is built.
  static std::vector<Program> compile(const graph::Capture& capture, std::vector<Sections> stages,
                                      bool is_verbatim = false, bool can_run = true);

  [[nodiscard]] const Section& section(size_t pass) const { return sections_[pass]; }
  [[nodiscard]] const std::vector<std::unique_ptr<Step>>& steps(size_t pass) const {
    return passes_[pass].steps;
  }

  [[nodiscard]] const Lifetimes& lifetimes() const { return lifetimes_; }
  /// Replaces each workspace's size that is only an estimate.
  void measure_workspaces(
      c10::function_ref<int64_t(const graph::Graph&, const graph::Node&, int64_t estimate)>
          measure);

  /// `inputs` are the section's sources and then what it receives. Returns what it sends and then
  /// its results. Start with an empty frame, run the passes in order, and hold a `Bypass`.
  graph::Tensors run(size_t pass, Frame& frame, graph::Tensors inputs,
                     const Context& context) const;

  [[nodiscard]] std::string text(const graph::Printer& print) const;

 private:
  struct Pass {
    std::vector<ValueId> inputs;
    std::vector<std::unique_ptr<Step>> steps;
    std::vector<ValueId> outputs;
    graph::ValueIds frees;  // once the outputs are out
  };

  struct Fused;

  Program(const graph::Capture& capture, Sections sections, Fused fused,
          std::vector<KernelStep*>* kernels, bool is_verbatim);
  void gather_for_each_step(const graph::Capture& capture);
  void assign_slots(size_t values);
  void record_lifetimes();

  const graph::Graph* graph_;
  Sections sections_;
  std::array<Pass, 3> passes_;
  std::vector<int> slots_;
  size_t frame_size_ = 0;
  Lifetimes lifetimes_;
};

}  // namespace headrace::compile
