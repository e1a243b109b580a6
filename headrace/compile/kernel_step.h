// A step that runs a group of operators as one generated kernel.
#pragma once

#include <atomic>
#include <span>
#include <vector>

#include "headrace/compile/fusion.h"
#include "headrace/compile/kernel_check.h"
#include "headrace/compile/launchers.h"
#include "headrace/compile/step.h"

namespace headrace::compile {

/// On a GPU, a kernel's first launch is checked against ATen. If they differ it warns, and ATen
/// runs the operators from then on.
class KernelStep final : public Step {
 public:
  KernelStep(const graph::Graph& graph, std::vector<graph::NodeId> nodes, KernelPlan plan);

  /// Builds or finds the code of all of them at once. They cannot run before that.
  static void link(std::span<KernelStep* const> steps);

  void run(Machine& machine) const override;
  [[nodiscard]] bool can_be_captured() const override { return verdict_ == Verdict::agrees; }
  [[nodiscard]] std::string text(const graph::Printer& print) const override;

 private:
  using Buffers = c10::SmallVector<Buffer, 16>;
  using Outputs = c10::SmallVector<at::Tensor, 4>;
  enum class Verdict : std::uint8_t { unchecked, agrees, differs };

  static void link_on_host(std::span<KernelStep* const> steps);
  static void link_on(codegen::Gpu& gpu, std::span<KernelStep* const> steps);
  [[nodiscard]] c10::Device device() const { return graph_.type(writes[0]).device; }
  [[nodiscard]] FusedNodes fused() const { return {graph_, nodes_, reads, writes}; }
  [[nodiscard]] bool may_overwrite(graph::ValueId input, graph::ValueId output) const;
  [[nodiscard]] graph::TensorType buffer_type(size_t output) const;
  [[nodiscard]] bool is_aligned(const at::Tensor& tensor) const;
  Buffer buffer_of(graph::ValueId value, const at::Tensor& tensor, Outputs& copies) const;
  at::Tensor make_output(Machine& machine, size_t index) const;
  void launch(Buffers buffers, Outputs& outputs, Arena& arena) const;
  at::Tensor finish_sum(size_t index, const at::Tensor& parts, Arena& arena) const;
  [[nodiscard]] Verdict check(const graph::Tensors& inputs, Arena& arena) const;

  const graph::Graph& graph_;
  std::vector<graph::NodeId> nodes_;
  KernelPlan plan_;
  std::vector<HostLaunch> host_launches_;
  std::vector<GpuLaunch> gpu_launches_;  // in their place
  mutable std::atomic<Verdict> verdict_ = Verdict::unchecked;
};

}  // namespace headrace::compile
