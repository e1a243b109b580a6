// A micro-batch in a local stage, or only its edges if the stage is another rank's.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "headrace/dispatch/tape.h"
#include "headrace/pipeline/gradients.h"
#include "headrace/pipeline/local/stage.h"
#include "headrace/pipeline/local/weighing.h"
#include "headrace/pipeline/runtime.h"

namespace headrace::pipeline {

/// What all tasks of a call share.
struct LocalContext {
  struct Stage {
    std::vector<int> earlier;  // those it receives from, in order
    std::vector<int> later;
    std::vector<StageSource> wanted;  // by each of the later ones
    const LocalStage* own = nullptr;
  };

  const LocalBatch& batch;
  std::vector<Stage> stages;
  Gradients* gradients = nullptr;  // null without a backward pass
  Weighing weighing{batch.averages};
};

class LocalTask final : public Task {
 public:
  LocalTask(LocalContext& context, int stage, int microbatch)
      : context_(context), stage_(context.stages[stage]), microbatch_(microbatch) {}

  [[nodiscard]] std::span<const int> senders(Pass pass) const override;
  [[nodiscard]] std::span<const int> receivers(Pass pass) const override;
  Messages run(Pass pass, Messages received) override;

  /// For one whose I and W the schedule runs apart.
  void split_backward() { is_whole_ = stage_.own->is_opaque || stage_.own->defer_weights; }

 private:
  class Watcher;

  Messages forward(const Messages& received);
  StageValue run_stage(std::vector<StageValue> inputs, Watcher& watcher);
  at::Tensor run_loss(Watcher& watcher);
  Messages input_gradients(Messages received);
  Messages send_back(const graph::Tensors& gradients);
  void weight_gradients();
  void collect(const at::Tensor& tensor, const at::Tensor& term) const;
  [[nodiscard]] bool is_last() const { return &stage_ == &context_.stages.back(); }
  [[nodiscard]] bool follows_loss() const;

  LocalContext& context_;
  const LocalContext::Stage& stage_;
  int microbatch_;
  bool is_whole_ = true;
  std::vector<size_t> received_counts_;  // of tensors, by sender
  graph::Tensors origins_;               // of the caller's tensors that have a history
  std::vector<c10::Device> output_devices_;
  at::Tensor loss_cotangent_;
  std::optional<dispatch::Tape> tape_;
  std::function<void()> deferred_;
};

}  // namespace headrace::pipeline
