// One call's micro-batches on their way through the ranks, in stages of either kind.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "headrace/dispatch/seeding.h"
#include "headrace/pipeline/loss.h"
#include "headrace/pipeline/microbatch.h"
#include "headrace/pipeline/outputs.h"
#include "headrace/pipeline/runtime.h"
#include "headrace/pipeline/site.h"

namespace headrace::pipeline {

class Buckets;

/// Call `step` or `forward`, once, and then `commit`. A batch that goes without that leaves the
/// model's buffers as it found them.
class Batch {
 public:
  Batch(std::shared_ptr<Site> site, std::vector<Chunk> chunks)
      : site_(std::move(site)), chunks_(std::move(chunks)), streams_(site_->settings.devices) {
    timeline_.ranks.resize(site_->settings.ranks);
  }
  Batch(const Batch&) = delete;
  Batch& operator=(const Batch&) = delete;
  virtual ~Batch() = default;

  /// `buckets` is null unless there are replicas, whose rows the loss is then over too.
  virtual Loss step(double scale, Gradients& gradients, Buckets* buckets) = 0;
  /// After `step`, and after the processes have added up its gradients: adds those of which each
  /// has the whole already.
  virtual void add_own_terms(Gradients& /*gradients*/) {}
  virtual Gathered forward() = 0;
  /// Returns the buffers that it has written, as far as another process may not have.
  virtual std::vector<graph::NamedTensor> commit() = 0;

  // After `forward`:

  /// What the backward pass gives gradients to, and all else that must not change before it.
  virtual graph::Tensors differentiable_inputs() = 0;
  /// Takes a cotangent for each output that requires grad, undefined where it is unused.
  virtual void backward(const graph::Tensors& cotangents, Gradients& gradients) = 0;

  // After `step` or `forward`:

  [[nodiscard]] virtual bool is_random() const = 0;
  [[nodiscard]] virtual bool uses_half_precision() const = 0;
  /// Gives a plain run of the whole batch the same random numbers. `seed` is the call's.
  [[nodiscard]] virtual dispatch::Seeding seeding(uint64_t seed) const;
  /// The plain model's loss, on this thread.
  [[nodiscard]] virtual graph::Tensors run_unsplit(const Call& call,
                                                   const graph::Tensors& arguments) const = 0;
  /// Takes back what the stages or `run_unsplit` have written to the model.
  virtual void rewind() = 0;

  /// The chunks' seeds were only peeked at, so that a model with no random operator consumes none.
  void consume_seed() const;

  /// Whether its one chunk is the whole batch, the same on all replicas.
  [[nodiscard]] virtual bool is_whole() const { return false; }
  /// Whether the model has kept tensors, which get their values only if the stages run.
  [[nodiscard]] virtual bool keeps_tensors() const { return false; }
  [[nodiscard]] virtual size_t microbatches() const { return chunks_.size(); }
  [[nodiscard]] const std::vector<Chunk>& chunks() const { return chunks_; }
  [[nodiscard]] Site& site() const { return *site_; }

  /// The call as its stages see it, if that has shards in place of sharded tensors.
  std::optional<Call> local_shards;

  /// Those on which all its passes run. By default the current ones of the ranks' devices.
  [[nodiscard]] const comm::Streams& streams() const { return streams_; }
  void set_streams(comm::Streams streams) { streams_ = std::move(streams); }
  void on_ranks(const comm::ThreadGroup::Job& job) const { site_->run(streams_, job); }

  /// By rank, if they can be predicted. Those of other processes are known after a `sync`.
  [[nodiscard]] const std::vector<int64_t>& peak_bytes() const { return peak_bytes_; }
  /// A sync point at which the processes also tell each other those.
  void sync(Coordinator::SyncPoint point);

  /// Of the last run of the stages.
  [[nodiscard]] const schedule::Timeline& timeline() const { return timeline_; }

 protected:
  struct Rows {
    const Schedule& schedule;
    const Tasks& tasks;
    Passes passes = Passes::both;
    Buckets* buckets = nullptr;
    Facts facts;                                           // that the processes must share
    std::function<std::shared_ptr<void>()> attach_thread;  // as in `Chain`
    bool runs_only_aten = false;
  };

  /// Runs the rows of this process's ranks. Ctrl-C stops them after their running actions.
  void run_rows(const Rows& rows);
  /// After that, across processes. Returns each rank's message, and completes the timeline.
  Messages compare_notes(comm::Message own);

  /// Whether its loss is a part of a larger batch's.
  [[nodiscard]] bool is_divided() const { return chunks_.size() > 1 || site_->replicas() > 1; }
  /// How the micro-batches' losses add up, if they are batches of their own.
  [[nodiscard]] Reduction reduction() const {
    const bool is_weighed = site_->settings.per_microbatch && chunks_[0].call == nullptr;
    return is_weighed ? site_->settings.reduction : Reduction::sum;
  }
  /// Adds the other replicas' shares.
  [[nodiscard]] Loss loss_of(std::vector<LossShare> shares, double divisor) const;

  std::vector<int64_t> peak_bytes_;

 private:
  void run_row(const Rows& rows, int rank,
               c10::function_ref<std::vector<schedule::Interval>()> run);
  void run_own_row(const Rows& rows, const schedule::Program& program, const Oversight& oversight,
                   const std::function<void()>& meanwhile);

  std::shared_ptr<Site> site_;
  std::vector<Chunk> chunks_;
  comm::Streams streams_;
  schedule::Timeline timeline_;
};

/// For the outputs of its `forward`.
void make_differentiable(const std::shared_ptr<Batch>& batch, const Gathered& gathered);

/// The leaves of the state that require grad.
graph::Tensors weights_of(const graph::Subject& subject);

}  // namespace headrace::pipeline
