// A micro-batch in a local stage, or only its edges if the stage is another rank's.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "headrace/comm/transport.h"
#include "headrace/dispatch/tape.h"
#include "headrace/pipeline/local/loss.h"
#include "headrace/pipeline/local/stage.h"
#include "headrace/runtime/gradients.h"
#include "headrace/runtime/loop.h"

namespace headrace::pipeline {

// A local stage's outputs as a message, and that message as a later stage's inputs.

/// Appends to `originals` the tensors that it packs, with their history.
comm::Message hand_over(const StageValue& value, const StageSource& wanted,
                        graph::Tensors& originals);

/// The inputs of one micro-batch in one stage.
class StageInputs {
 public:
  /// The tensors are no leaves, so the stage may write to them.
  StageValue admit(const comm::Message& message, c10::Device device);

  /// Throws `Error` if the stage has written to one that shared memory with another at its sender.
  void check_writes(int stage) const;

  /// For each tensor admitted, where its gradient ends. Undefined if it needs none.
  [[nodiscard]] const graph::Tensors& ends() const { return ends_; }

 private:
  graph::Tensors ends_;
  std::vector<std::pair<at::Tensor, int64_t>> overlapping_;  // with their versions
};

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
  runtime::Gradients* gradients = nullptr;  // null without a backward pass
  Weighing weighing{batch.averages};
};

class LocalTask final : public runtime::Task {
 public:
  LocalTask(LocalContext& context, int stage, int microbatch)
      : context_(context), stage_(context.stages[stage]), microbatch_(microbatch) {}

  [[nodiscard]] std::span<const int> senders(Pass pass) const override;
  [[nodiscard]] std::span<const int> receivers(Pass pass) const override;
  runtime::Messages run(Pass pass, runtime::Messages received) override;

  /// For one whose I and W the schedule runs apart.
  void split_backward() { is_whole_ = stage_.own->is_opaque || stage_.own->defer_weights; }

 private:
  class Watcher;

  runtime::Messages forward(const runtime::Messages& received);
  StageValue run_stage(std::vector<StageValue> inputs, Watcher& watcher);
  at::Tensor run_loss(Watcher& watcher);
  runtime::Messages input_gradients(runtime::Messages received);
  runtime::Messages send_back(const graph::Tensors& gradients);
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
