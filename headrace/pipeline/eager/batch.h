// A batch in eager stages.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "headrace/pipeline/batch.h"
#include "headrace/pipeline/eager/arguments.h"
#include "headrace/pipeline/eager/buffers.h"
#include "headrace/pipeline/eager/task.h"
#include "headrace/pipeline/eager/whole_loss.h"

namespace headrace::pipeline {

class EagerBatch final : public Batch {
 public:
  /// `weights` are the model's distinct leaves that require grad. Throws `SkipError` if stashes and
  /// pops do not pair up.
  EagerBatch(std::shared_ptr<runtime::Executor> executor, std::shared_ptr<const Settings> settings,
             std::shared_ptr<const EagerLayout> layout, detail::Chain chain, graph::Tensors weights,
             std::vector<Chunk> chunks);
  ~EagerBatch() override;

  Loss step(double scale, runtime::Gradients& gradients) override;
  Gathered forward() override;
  std::vector<graph::NamedTensor> commit() override;
  graph::Tensors differentiable_inputs() override;
  void backward(const graph::Tensors& cotangents, runtime::Gradients& gradients) override;
  [[nodiscard]] bool is_random() const override;
  [[nodiscard]] bool uses_half_precision() const override;
  [[nodiscard]] graph::Tensors run_unsplit(const Call& call,
                                           const graph::Tensors& arguments) const override;
  void rewind() override;

  /// As `forward`, for a caller that joins the outputs itself. It leaves `follows_batch` empty,
  /// and so reads no output.
  Gathered forward_apart();
  /// Before `forward`. Each rank's forward passes go through `pace`.
  void set_pace(decltype(EagerContext::pace) pace) { context_.pace = std::move(pace); }
  void forbid_recomputation() { may_recompute_ = false; }
  /// Before `step` or `forward`. The chunks are parts of one batch, and together must compute what
  /// it would.
  struct Whole {
    std::vector<std::optional<int64_t>> dims;  // of the arguments
    std::vector<Input> targets;                // these four as in `WholeLoss`
    std::vector<int64_t> rows;
    std::vector<size_t> owners;
    bool are_apart = false;
    uint64_t seed = 0;
    LossTraces* traces = nullptr;
    std::vector<std::string>* barriers = nullptr;  // to which a step adds its loss's
    std::function<std::string()> locate;           // as in `Subject`
    std::shared_ptr<Checked> checked;
    /// Called after the stages have run, if they might count the rows.
    std::function<void(const RowRegistry&, bool keeps_rows)> check_forward;
  };
  void keep_exact(Whole whole);
  /// Likewise. Its one chunk is the whole batch, or each has a chain of its own.
  void keep_apart(std::vector<detail::Chain> chains = {});
  /// Likewise, after that. Its one chunk has its rows along `dims`, and must compute what `trial`
  /// has, unless that is null.
  void compare_with(const EagerBatch* trial, std::vector<std::optional<int64_t>> dims);
  /// Likewise. Lets each stage use the state that lives on other devices.
  void replicate(const graph::Subject& subject);
  /// Likewise, across processes.
  void restrict_access(const graph::Subject& subject, const runtime::Holdings& holdings);

  /// Its one chunk is the whole batch. Runs the forward pass only to see that the layers call what
  /// they did for the micro-batches.
  void dry_run(const RowRegistry& microbatches, bool keeps_rows);
  /// Runs the passes that a call with this goal would, and drops the results.
  void run_trial(graph::Goal goal);

 private:
  /// For `chunk`, which must compute with the numbers that `like` has.
  EagerBatch(const EagerBatch& like, Chunk chunk);

  Loss step_whole(double scale, runtime::Gradients& gradients);
  [[nodiscard]] bool checks_forward() const;
  void check_counting(bool has_backward) const;
  [[nodiscard]] bool may_count_in_backward() const;
  void check_backward() const;
  void run_backward_on_ones(const std::vector<bool>& used_outputs);
  void connect_stages();
  void watch_buffers();
  void make_tasks(const StageArguments& arguments);
  void give_inputs(size_t microbatch, const graph::Tensors& passed);
  void run(runtime::Passes passes, runtime::Gradients* gradients);
  void expect_terms(runtime::Passes passes, runtime::Gradients* gradients) const;
  std::pair<EagerReport, graph::Tensors> share(EagerReport own, graph::Tensors tensors);
  runtime::Messages take_outputs();
  [[nodiscard]] bool defers_statistics() const { return settings().deferred_batch_norm && !whole_; }
  [[nodiscard]] bool runs(int stage) const;
  [[nodiscard]] EagerTask& task(size_t microbatch, size_t stage) const;
  [[nodiscard]] EagerTask& last_task(size_t microbatch) const;
  [[nodiscard]] std::vector<const EagerTask*> all_tasks() const;

  EagerContext context_;
  graph::Tensors weights_;
  std::optional<Whole> whole_;
  std::vector<std::optional<int64_t>> dims_;  // of the arguments, if their rows are followed
  bool may_recompute_ = true;
  EagerReport elsewhere_;                           // what the stages of other processes have done
  std::vector<std::pair<size_t, size_t>> written_;  // arguments, until they have been told
  runtime::Tasks tasks_;
  std::vector<std::shared_ptr<const void>> output_notes_;
  BufferSnapshot buffers_;  // until they are committed
};

}  // namespace headrace::pipeline
