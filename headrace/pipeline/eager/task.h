// A micro-batch in an eager stage: its layers run as they are, under autograd.
#pragma once

#include <ATen/ThreadLocalState.h>

#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <vector>

#include "headrace/pipeline/eager/message.h"
#include "headrace/pipeline/eager/observer.h"
#include "headrace/pipeline/eager/planner.h"
#include "headrace/pipeline/eager/recomputation.h"
#include "headrace/pipeline/loss.h"
#include "headrace/runtime/gradients.h"
#include "headrace/runtime/loop.h"

namespace headrace::pipeline {

class WholeLoss;

/// What has been seen of the calls of one kind, with the same rows.
struct Checked {
  bool has_run = false;
  bool forward = false;  // these two: a run on other rows has computed the same
  bool backward = false;
  std::atomic<bool> measures = false;  // these four as in `CodeTraits`, for this process's stages
  std::atomic<bool> computes = false;
  std::atomic<bool> has_threshold = false;  // in a backward pass
  std::atomic<bool> has_counter = false;
  std::mutex mutex;
  /// With a counter, what the first micro-batch has computed with, by its stage, sizes and modes.
  std::map<std::string, uint64_t> computations;
};

/// What all tasks of a batch share.
struct EagerContext {
  struct Stage {
    std::vector<int> earlier;  // those it receives from, in order
    std::vector<int> later;
    std::vector<SkipRoute> stashes;
  };

  detail::Chain chain;
  std::vector<detail::Chain> own_chains;  // by micro-batch, in `accumulate`
  std::shared_ptr<const EagerLayout> layout;
  std::vector<Stage> stages;
  std::vector<Replicas> replicas;  // by stage, or empty
  std::unordered_set<const void*> deferred_statistics;
  std::unordered_set<const void*> buffer_memory;
  at::ThreadLocalState forward_state;  // grad mode, autocast and the like
  at::ThreadLocalState backward_state;
  /// Shared by every pass but one that may rewind the default generator.
  std::shared_mutex generator;
  /// In a step, one of these two gives the cotangents: of each micro-batch's own loss, or of its
  /// part of the whole batch's outputs.
  std::function<at::Tensor(const LossShare&)> weigh;
  bool divides_losses = false;  // a (sum, count) stands for its own quotient
  WholeLoss* whole_loss = nullptr;
  std::optional<RowRegistry> rows;  // if the micro-batches must compute what the whole batch would
  Checked* checked = nullptr;       // if the batch is split
  bool is_dry_run = false;          // of the whole batch, to see what its layers call
  bool needs_values = false;        // there, since they keep some of what they compute
  /// If set, it is given each forward pass to run.
  std::function<void(int microbatch, int stage, dispatch::Proceed)> pace;
  runtime::Gradients* gradients = nullptr;
  runtime::Buckets* buckets = nullptr;
  std::optional<HeaderCodec> serializer;  // across processes
  std::optional<ParameterAccess> access;  // likewise
  StageArguments* arguments = nullptr;    // during the forward pass
  bool retain_graph = false;

  [[nodiscard]] const detail::Chain& chain_of(size_t microbatch) const {
    return own_chains.empty() ? chain : own_chains[microbatch];
  }
};

class EagerTask final : public runtime::Task {
 public:
  struct Options {
    int stage = 0;
    int microbatch = 0;
    int64_t rows = 0;
    uint64_t seed = 0;
    bool recompute = false;
    bool is_whole_batch = false;  // or one of `accumulate`'s
  };

  EagerTask(EagerContext& context, const Options& options);

  [[nodiscard]] std::span<const int> senders(Pass pass) const override;
  [[nodiscard]] std::span<const int> receivers(Pass pass) const override;
  runtime::Messages run(Pass pass, runtime::Messages received) override;

  /// The first stage needs the arguments and then the last stage the targets. `origins` are the
  /// tensors that get their gradients, and `dims` where they have their rows, if they are followed.
  void add_inputs(const detail::Tensors& tensors, const detail::Tensors& origins,
                  std::span<const std::optional<int64_t>> dims = {});
  /// Leaves nothing for W, which saves work if the schedule runs that straight after I.
  void keep_backward_whole() { is_whole_ = true; }
  [[nodiscard]] Pass pass_with_terms() const {
    return is_whole_ ? Pass::input_gradient : Pass::weight_gradient;
  }

  [[nodiscard]] const StageObserver& observer() const { return observer_; }
  /// As `Tape::weights`, after F.
  [[nodiscard]] const detail::Tensors& weights() const { return weights_; }
  [[nodiscard]] bool is_random() const { return is_random_; }
  /// As `Tape::has_user_code`, after F.
  [[nodiscard]] bool has_user_code() const { return has_user_code_; }
  /// After I, by output: whether it had a cotangent.
  [[nodiscard]] const std::vector<bool>& used_outputs() const { return used_outputs_; }

  // For the last stage:

  /// The model's output, outside a step.
  comm::Message take_output() { return std::move(output_); }
  void set_cotangents(detail::Tensors cotangents) {
    cotangents_ = std::move(cotangents);
    awaits_loss_ = false;
  }
  [[nodiscard]] const LossShare& loss() const { return loss_; }

 private:
  struct Ran {
    runtime::Messages sent;
    detail::Tensors outputs;  // the same tensors, with their history
    RunDigest digest;
  };

  runtime::Messages run_pass(Pass pass, runtime::Messages received);
  runtime::Messages forward(runtime::Messages received);
  runtime::Messages dry_run(runtime::Messages received);
  void finish_tracking(RowTracker& rows, const detail::Tensors& outputs);
  void leave_to_recomputation(const Ran& ran);
  void take_output(runtime::Messages& sent);
  Ran run_layers(runtime::Messages& inputs, RowTracker* rows, Run run);
  Ran pack(const detail::Value& value, const runtime::Messages& inputs, Stash& stash,
           RowTracker* rows) const;
  void check_attributes(RowTracker& rows) const;
  void observe_backward(Pass pass, c10::function_ref<void()> run);
  detail::CodeTraits watch_code(const std::function<void()>& run) const;
  void check_counter(const RowTracker& rows) const;
  [[nodiscard]] bool watch_layers() const;
  void check_unchanged() const;
  void note_loss(const detail::Tensors& outputs);
  [[nodiscard]] std::function<void()> save_attributes() const;
  void recompute();
  runtime::Messages input_gradients(runtime::Messages received);
  runtime::Messages send_back(detail::Tensors gradients);
  void weight_gradients();
  void collect(const at::Tensor& tensor, const at::Tensor& term) const;
  [[nodiscard]] bool is_last() const;

  EagerContext& context_;
  Options options_;
  StageObserver observer_;
  bool is_whole_ = false;
  bool is_random_ = false;
  bool has_user_code_ = false;
  bool awaits_loss_ = false;  // so that its backward pass is still to come
  runtime::Messages own_inputs_;
  detail::Tensors origins_;
  std::vector<size_t> received_counts_;  // of tensors, by sender
  std::vector<c10::Device> output_devices_;
  std::vector<bool> used_outputs_;
  ForwardRows forward_rows_;  // if it has user code
  uint64_t first_stream_ = 0;
  std::optional<dispatch::Tape> tape_;
  std::optional<Recomputation> recomputation_;
  std::function<void()> rewind_attributes_;  // for that
  detail::Tensors weights_;
  comm::Message output_;
  LossShare loss_;
  detail::Tensors cotangents_;
};

}  // namespace headrace::pipeline
