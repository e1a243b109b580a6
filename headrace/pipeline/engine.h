// A pipeline behind either front end: binds each call to stages and runs it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "headrace/checkpoint/checkpoint.h"
#include "headrace/checkpoint/weights.h"
#include "headrace/graph/capture.h"
#include "headrace/pipeline/call.h"
#include "headrace/pipeline/options.h"
#include "headrace/plan/plan.h"
#include "headrace/schedule/simulate.h"

namespace headrace::pipeline {

// A step's measured timeline, and its picture.

struct StepTrace {
  schedule::Timeline timeline;
  int microbatches = 0;  // a small batch has fewer than its schedule

  /// As `schedule::write_trace`, with each stage named for its parameters.
  void write(const std::filesystem::path& path, const Plan& plan) const;
};

struct Forwarded {
  std::vector<at::Tensor> outputs;
  std::shared_ptr<const void> structure;  // as `graph::Result` gave it
};

/// Calls may come from any thread, and run one at a time.
class Engine {
 public:
  /// `launched` is as for `Settings`, and `conversion` is for the option `weights`.
  explicit Engine(const PipelineOptions& options, const std::optional<Group>& launched = {},
                  checkpoint::Conversion conversion = nullptr);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  /// For these four, the subject returns the loss.
  void prepare(const Call& given);
  at::Tensor step(const Call& call, double loss_scale);
  /// Returns each one's loss. There is at least one.
  at::Tensor accumulate(const std::vector<Call>& batches, double loss_scale);
  void verify(const Call& call, std::optional<double> tolerance = {});

  /// Differentiable in grad mode, within one process.
  Forwarded forward(const Call& call);

  /// In place of a call that this process cannot even describe, so that the others do not wait.
  /// `is_apart` is for `forward` and `verify`, which a replica may call without the others.
  void withdraw(const std::string& caller, const std::string& reason, bool is_apart);

  /// Those of the parameters that this process holds. Throws if that is not known yet.
  [[nodiscard]] std::vector<graph::NamedTensor> held(
      std::string_view caller, std::vector<graph::NamedTensor> parameters) const;

  at::Tensor clip_grad_norm(std::vector<graph::NamedTensor> parameters, double max_norm) const;

  /// While the result lives, this process has the other ranks' parameters too.
  [[nodiscard]] std::shared_ptr<void> gather(const Call& call);
  /// Whether some of its stages are another process's.
  [[nodiscard]] bool spans_processes() const;
  /// Whether `step` makes one batch of several replicas' rows.
  [[nodiscard]] bool joins_replicas() const;
  /// Each replica's bytes, for a front end that joins the arguments that are no tensors.
  std::vector<std::string> tell_replicas(const std::string& caller, const std::string& bytes);

  /// Throws before the first call.
  [[nodiscard]] const Plan& plan() const;

  /// Writes the last step's timeline.
  void trace(const std::filesystem::path& path) const;

  /// Forgets the captures and keeps the plan.
  void recapture();

  /// The steps that have succeeded.
  [[nodiscard]] int64_t steps() const;

  /// Marks the entries that this process holds and saves, and runs `work` with the other ranks.
  void with_team(const std::string& caller, std::vector<checkpoint::Entry>& entries,
                 const std::function<void(const checkpoint::Team&)>& work);

  /// These two first finish a save that is in the background.
  void save(checkpoint::Request request, bool in_background = false);
  /// Returns the steps, from which it counts on.
  int64_t load(checkpoint::Request request);
  /// Waits for a save that is in the background, and throws on all ranks if it has failed.
  void finish_save(const std::string& caller);
  /// The same for this rank alone, as its process ends. It only warns.
  void leave_save(bool has_lost_rank) noexcept;

  using NamedTensors = std::vector<graph::NamedTensor>;
  /// As `runtime::Parameters::show`, for tensors of the call's state.
  void show(const Call& call, const std::vector<NamedTensors>& groups,
            const std::function<void(size_t, const NamedTensors&)>& visit);

 private:
  class State;

  /// In the first call under `mesh="auto"`, puts the chosen layout in the provisional one's place.
  void choose_layout(const Call& call, graph::Goal goal);

  std::optional<PipelineOptions> open_options_;  // until then
  bool picks_mesh_;
  checkpoint::Conversion conversion_;
  std::shared_ptr<State> state_;
  std::optional<checkpoint::BackgroundSave> saving_;
};

}  // namespace headrace::pipeline
