// Trains a torch::nn module as a pipeline, with the gradients that it would get unsplit.
#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "headrace/pipeline/model.h"
#include "headrace/pipeline/options.h"
#include "headrace/plan/cluster.h"
#include "headrace/plan/plan.h"

namespace torch::optim {
class Optimizer;
}  // namespace torch::optim

namespace headrace {

/// Called in a model's forward pass, ends one stage and begins the next. Otherwise does nothing.
void pipe_split();

class Pipeline {
 public:
  /// `model` is a module holder or a shared pointer to a module whose `forward` takes tensors.
  /// `loss_fn(output, target)` returns the loss, or a pair of a sum and a count. With `nullptr`
  /// in its place, the model's output is the loss.
  template <class Module, class Loss>
  Pipeline(Module model, Loss loss_fn, const PipelineOptions& options = {})
      : Pipeline(options, detail::erase_types(std::move(model), std::move(loss_fn))) {}

  Pipeline(Pipeline&&) noexcept;
  Pipeline& operator=(Pipeline&&) noexcept;
  ~Pipeline();

  /// Adds the batch's gradients, times `loss_scale`, to each `.grad()` and returns its loss. If it
  /// throws, it has changed no gradient and no buffer, unless a gradient hook threw.
  at::Tensor step(const std::vector<at::Tensor>& arguments, const at::Tensor& target = {},
                  double loss_scale = 1);

  /// Each batch is one micro-batch: the model's arguments and then, if there is a `loss_fn`, its
  /// target. Adds the gradients of the sum of their losses, in one step, and returns the losses.
  at::Tensor accumulate(const std::vector<std::vector<at::Tensor>>& batches, double loss_scale = 1);

  /// Plans and compiles for such a batch, as the first `step` would.
  void prepare(const std::vector<at::Tensor>& arguments, const at::Tensor& target = {});

  /// Runs the batch pipelined and unsplit, changes nothing, and throws `Error`, naming the
  /// parameter, if a gradient differs by more than `tolerance`, relative to its norm.
  void verify(const std::vector<at::Tensor>& arguments, const at::Tensor& target = {},
              std::optional<double> tolerance = {});

  /// The forward pass alone, with the tensors that it returns in order. In grad mode and within one
  /// process they are differentiable, and their backward pass is pipelined too.
  std::vector<at::Tensor> forward(const std::vector<at::Tensor>& arguments);

  /// `forward`, for a model that returns one tensor.
  at::Tensor operator()(const std::vector<at::Tensor>& arguments);
  at::Tensor operator()(const at::Tensor& argument);

  /// Throws before the first batch.
  [[nodiscard]] const Plan& plan() const;

  /// Writes the last step's measured timeline: `.svg` to look at, or `.json` for Perfetto.
  void trace(const std::filesystem::path& path) const;

  /// Those that this process holds. A tied weight comes once, under its first name. Across
  /// processes they throw before there is a plan.
  [[nodiscard]] std::vector<std::pair<std::string, at::Tensor>> named_parameters() const;
  [[nodiscard]] std::vector<at::Tensor> parameters() const;

  /// Scales the gradients down to that norm over all ranks, and returns the norm that they had.
  at::Tensor clip_grad_norm(double max_norm) const;

  /// Under `is_static`, has the next call trace the model's code again. The plan stays.
  void recapture();

  /// The steps that have succeeded, counted on from a loaded checkpoint's.
  [[nodiscard]] int64_t steps() const;

  /// Writes the model, the optimizer, `steps()` and the default generator to a folder. If it fails
  /// or is killed, the checkpoint that was there stays whole.
  void save(const std::filesystem::path& path) const;
  void save(const std::filesystem::path& path, const torch::optim::Optimizer& optimizer) const;
  /// Returns once it has copied them to the host. The next save or load waits for the rest.
  void save_in_background(const std::filesystem::path& path,
                          const torch::optim::Optimizer* optimizer = nullptr) const;
  /// So does this, and throws if that has failed. All ranks call it.
  void finish_save() const;
  /// Writes the model alone, as Hugging Face's safetensors files. No rank holds all of it.
  void export_weights(const std::filesystem::path& path) const;

  /// Restores them, whatever layout saved them, and returns `steps()`. A checkpoint that is damaged
  /// or of another model is refused before anything changes.
  int64_t load(const std::filesystem::path& path);
  int64_t load(const std::filesystem::path& path, torch::optim::Optimizer& optimizer);

 private:
  Pipeline(const PipelineOptions& options, detail::Model model);

  class Adapter;
  std::unique_ptr<Adapter> adapter_;
};

namespace detail {
Plan dry_run(const Model& model, const Cluster& cluster, const Tensors& arguments,
             const at::Tensor& target, const PipelineOptions& options);
}  // namespace detail

/// The fastest layout of such a step that fits the cluster, which need not exist. The model and the
/// batch may be on the meta device. `options` fix what the planner would otherwise choose. Throws
/// `ArgumentError` if nothing fits.
template <class Module, class Loss>
Plan dry_run(Module model, Loss loss_fn, const Cluster& cluster,
             const std::vector<at::Tensor>& arguments, const at::Tensor& target = {},
             const PipelineOptions& options = {}) {
  return detail::dry_run(detail::erase_types(std::move(model), std::move(loss_fn)), cluster,
                         arguments, target, options);
}

}  // namespace headrace
