// A step that runs a group of operators as one generated kernel.
#pragma once

#include <span>
#include <vector>

#include "headrace/codegen/cuda_kernels.h"
#include "headrace/compile/fusion.h"
#include "headrace/compile/host_launch.h"
#include "headrace/compile/step.h"

namespace headrace::compile {

class KernelStep final : public Step {
 public:
  KernelStep(const graph::Graph& graph, std::vector<graph::NodeId> nodes, KernelPlan plan);

  /// Builds or finds the code of all of them at once. They cannot run before that.
  static void link(std::span<KernelStep* const> steps);

  void run(Machine& machine) const override;
  [[nodiscard]] std::string text(const graph::Printer& print) const override;

 private:
  static void link_on(c10::Device device, std::span<KernelStep* const> steps);
  [[nodiscard]] c10::Device device() const { return graph_.type(writes[0]).device; }
  [[nodiscard]] bool may_overwrite(graph::ValueId input, graph::ValueId output) const;
  at::Tensor make_output(Machine& machine, size_t index) const;
  at::Tensor finish_sum(Machine& machine, size_t index, const at::Tensor& partial) const;

  const graph::Graph& graph_;
  std::vector<graph::NodeId> nodes_;
  KernelPlan plan_;
  std::vector<HostLaunch> launches_;
  std::vector<codegen::CudaFunction> gpu_functions_;  // in their place, on a GPU
  std::vector<std::vector<graph::ValueId>> donors_;   // for each output, whose buffer it could take
  at::Tensor positions_;
};

}  // namespace headrace::compile
