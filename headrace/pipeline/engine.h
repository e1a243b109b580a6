// A pipeline behind either front end: binds each call to stages and runs it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "headrace/checkpoint/team.h"
#include "headrace/pipeline/call.h"
#include "headrace/pipeline/options.h"
#include "headrace/pipeline/plan.h"

namespace headrace::pipeline {

struct Forwarded {
  std::vector<at::Tensor> outputs;
  std::shared_ptr<const void> structure;  // as `graph::Result` gave it
};

/// Calls may come from any thread, and run one at a time.
class Engine {
 public:
  explicit Engine(const PipelineOptions& options);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  /// For these three, the subject returns the loss.
  void prepare(const Call& call);
  at::Tensor step(const Call& call, double loss_scale);
  void verify(const Call& call);

  /// Differentiable in grad mode.
  Forwarded forward(const Call& call);

  /// Throws before the first call.
  [[nodiscard]] const Plan& plan() const;

  /// Writes the last step's timeline.
  void trace(const std::filesystem::path& path) const;

  /// Forgets the captures and keeps the plan.
  void recapture();

  /// The steps that have succeeded.
  [[nodiscard]] int64_t steps() const;
  void set_steps(int64_t steps);

  /// Marks the entries that this process holds and saves, and runs `work` with the other ranks.
  void with_team(const std::string& caller, std::vector<checkpoint::Entry>& entries,
                 const std::function<void(const checkpoint::Team&)>& work);

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace headrace::pipeline
