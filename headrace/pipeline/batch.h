// One call's micro-batches on their way through the ranks, in stages of either kind.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "headrace/dispatch/random.h"
#include "headrace/graph/capture.h"
#include "headrace/pipeline/loss.h"
#include "headrace/pipeline/microbatch.h"
#include "headrace/pipeline/outputs.h"
#include "headrace/pipeline/settings.h"
#include "headrace/plan/plan.h"
#include "headrace/runtime/executor.h"
#include "headrace/runtime/loop.h"
#include "headrace/runtime/parameters.h"

namespace headrace::pipeline {

/// Call `step` or `forward`, once, and then `commit`. A batch that goes without that leaves the
/// model's buffers as it found them.
class Batch {
 public:
  Batch(std::shared_ptr<runtime::Executor> executor, std::shared_ptr<const Settings> settings,
        std::vector<Chunk> chunks)
      : executor_(std::move(executor)),
        settings_(std::move(settings)),
        chunks_(std::move(chunks)),
        streams_(settings_->devices) {}
  Batch(const Batch&) = delete;
  Batch& operator=(const Batch&) = delete;
  virtual ~Batch() = default;

  /// If replicas take part, the loss is over their rows too.
  virtual Loss step(double scale, runtime::Gradients& gradients) = 0;
  /// After `step`, and after the processes have added up its gradients: adds those of which each
  /// has the whole already, for what it holds.
  virtual void add_own_terms(runtime::Gradients& /*gradients*/,
                             const runtime::Parameters* /*parameters*/) {}
  virtual Gathered forward() = 0;
  /// Returns the buffers that it has written, as far as another process may not have.
  virtual std::vector<graph::NamedTensor> commit() = 0;

  // After `forward`:

  /// What the backward pass gives gradients to, and all else that must not change before it.
  virtual graph::Tensors differentiable_inputs() = 0;
  /// Takes a cotangent for each output that requires grad, undefined where it is unused.
  virtual void backward(const graph::Tensors& cotangents, runtime::Gradients& gradients) = 0;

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
  [[nodiscard]] runtime::Executor& executor() const { return *executor_; }
  [[nodiscard]] const Settings& settings() const { return *settings_; }

  /// The call as its stages see it, if that has shards in place of sharded tensors.
  std::optional<Call> local_shards;
  /// Of other processes, that this one reads.
  std::shared_ptr<void> fetched_weights;
  /// Null unless it has collectives with other replicas.
  std::shared_ptr<runtime::Buckets> buckets;

  /// Those on which all its passes run. By default the current ones of the ranks' devices.
  [[nodiscard]] const comm::Streams& streams() const { return streams_; }
  void set_streams(comm::Streams streams) { streams_ = std::move(streams); }

  /// By rank, if they can be predicted. Those of other processes are known once it has run.
  std::vector<int64_t>& peak_bytes() { return peak_bytes_; }

  /// Of the last run of the stages.
  [[nodiscard]] const schedule::Timeline& timeline() const { return timeline_; }

 protected:
  /// For other chunks, on the same ranks and streams.
  Batch(const Batch& like, std::vector<Chunk> chunks)
      : Batch(like.executor_, like.settings_, std::move(chunks)) {
    streams_ = like.streams_;
  }

  /// On its streams.
  void execute(runtime::Executor::Job job);
  /// After that, across processes. Returns each rank's message, and completes the timeline.
  runtime::Messages exchange_results(comm::Message own);

  [[nodiscard]] runtime::Coordinator* coordinator() const { return executor_->coordinator(); }
  /// Whether its loss is a part of a larger batch's.
  [[nodiscard]] bool is_divided() const { return chunks_.size() > 1 || executor().replicas() > 1; }
  /// How the micro-batches' losses add up, if they are batches of their own.
  [[nodiscard]] Reduction reduction() const {
    const bool is_weighed = settings().per_microbatch && chunks_[0].call == nullptr;
    return is_weighed ? settings().reduction : Reduction::sum;
  }
  /// Adds the other replicas' shares.
  [[nodiscard]] Loss loss_of(std::vector<LossShare> shares, double divisor) const;

  std::vector<int64_t> peak_bytes_;

 private:
  std::shared_ptr<runtime::Executor> executor_;  // both outlive a pipeline until its backward pass
  std::shared_ptr<const Settings> settings_;
  std::vector<Chunk> chunks_;
  comm::Streams streams_;
  schedule::Timeline timeline_;
};

/// For the outputs of its `forward`.
void make_differentiable(const std::shared_ptr<Batch>& batch, const Gathered& gathered);

/// The leaves of the state that require grad.
graph::Tensors weights_of(const graph::Subject& subject);

// A pipeline's stages, of either kind: they plan the model and bind each call to it.

class Stages {
 public:
  /// Refers to `parameters`.
  Stages(std::shared_ptr<runtime::Executor> executor, std::shared_ptr<const Settings> settings,
         runtime::Parameters& parameters)
      : executor_(std::move(executor)), settings_(std::move(settings)), parameters_(parameters) {}
  Stages(const Stages&) = delete;
  Stages& operator=(const Stages&) = delete;
  virtual ~Stages() = default;

  // These two plan and place the model if need be.

  /// The model's code sees the whole batch. `replicas_inputs` are as `offer_rows` gave them.
  virtual std::shared_ptr<Batch> bind_whole(const Call& call, graph::Goal goal, uint64_t seed,
                                            const runtime::Messages& replicas_inputs) = 0;
  /// Each chunk is a batch of its own.
  virtual std::shared_ptr<Batch> bind_separate(const Call& call, graph::Goal goal,
                                               std::vector<Chunk> chunks) = 0;

  /// The outputs' shapes for the batch's first `rows`. It runs the model's code.
  virtual OutputShapes probe(const Call& call, int64_t rows) = 0;

  /// Null before the first batch.
  [[nodiscard]] virtual const Plan* plan() const = 0;

 protected:
  /// Once the weights have been fetched. `local` is as in `Batch::local_shards`, or else the call.
  [[nodiscard]] std::shared_ptr<runtime::Buckets> make_buckets(const Call& call, const Call& local,
                                                               graph::Goal goal) const;

  const std::shared_ptr<runtime::Executor> executor_;
  const std::shared_ptr<const Settings> settings_;
  runtime::Parameters& parameters_;
};

}  // namespace headrace::pipeline
