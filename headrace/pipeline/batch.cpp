#include "headrace/pipeline/batch.h"

#include <unordered_set>

#include "headrace/dispatch/autograd.h"
#include "headrace/dispatch/random.h"
#include "headrace/pipeline/partition_run.h"
#include "headrace/runtime/records.h"

namespace headrace::pipeline {
namespace {

graph::Tensors differentiate_batch(Batch& batch, const graph::Tensors& inputs,
                                   const graph::Tensors& cotangents) {
  const auto lock = batch.executor().lock();
  return batch.streams().run(cotangents, [&] {
    runtime::Gradients gradients(batch.executor().gradient_buffers());
    batch.backward(cotangents, gradients);
    graph::Tensors results;
    results.reserve(inputs.size());
    for (const at::Tensor& input : inputs) results.push_back(gradients.take(input));
    return results;
  });
}

}  // namespace

void Batch::consume_seed() const {
  const bool is_guest = coordinator() != nullptr && coordinator()->is_guest();
  if (!is_random() || is_guest) return;
  const auto turn = dispatch::lock_generator();  // or another thread's trace might take it back
  dispatch::draw(dispatch::default_generator());
}

dispatch::Seeding Batch::seeding(uint64_t seed) const {
  std::vector<int64_t> rows;
  rows.reserve(chunks_.size());
  for (const Chunk& chunk : chunks_) rows.push_back(chunk.rows);
  return dispatch::Seeding(chunks_[0].seed, divide_draws(rows, seed));
}

void Batch::execute(runtime::Executor::Job job) {
  job.buckets = buckets.get();
  job.streams = streams_;
  job.peak_bytes = peak_bytes_;
  executor_->run(job, timeline_);
}

runtime::Messages Batch::exchange_results(comm::Message own) {
  using Notes = std::pair<std::vector<schedule::Interval>, std::string>;
  runtime::Coordinator& coordinator = *executor_->coordinator();
  own.text =
      runtime::encode(Notes(timeline_.ranks[coordinator.rank()].intervals, std::move(own.text)));
  runtime::Messages gathered =
      coordinator.sync_pipeline({.topic = "sharing results", .to_pipeline = {std::move(own)}});
  for (int rank = 0; rank < coordinator.ranks(); ++rank) {
    std::tie(timeline_.ranks[rank].intervals, gathered[rank].text) =
        runtime::decode<Notes>(gathered[rank].text);
  }
  return gathered;
}

Loss Batch::loss_of(std::vector<LossShare> shares, double divisor) const {
  graph::Tensors each;
  each.reserve(shares.size());
  for (const LossShare& share : shares) each.push_back(share.value);
  if (executor().replicas() > 1) {
    comm::Message own{.text = runtime::encode(shares)};
    for (const LossShare& share : std::exchange(shares, {})) own.tensors.push_back(share.value);
    for (const comm::Message& message :
         coordinator()->sync({.topic = "sharing losses", .to_replicas = std::move(own)}).replicas) {
      auto value = message.tensors.begin();
      for (LossShare& share : runtime::decode<std::vector<LossShare>>(message.text)) {
        shares.emplace_back(std::move(share)).value = *value++;
      }
    }
  }
  Loss loss = combine(shares, reduction(), divisor);
  loss.each = std::move(each);
  return loss;
}

std::shared_ptr<runtime::Buckets> Stages::make_buckets(const Call& call, const Call& local,
                                                       graph::Goal goal) const {
  const runtime::Coordinator* coordinator = executor_->coordinator();
  if (coordinator == nullptr) return nullptr;
  return parameters_.make_buckets(call.subject.state, local.subject.state,
                                  goal == graph::Goal::loss && coordinator->replicas() > 1,
                                  executor_->arena(coordinator->rank()));
}

void make_differentiable(const std::shared_ptr<Batch>& batch, const Gathered& gathered) {
  graph::Tensors differentiable;
  for (const Outputs& outputs : gathered.microbatches) {
    for (const Output& output : outputs.tensors) {
      if (output.requires_grad) differentiable.push_back(output.tensor);
    }
  }
  if (differentiable.empty()) return;
  graph::Tensors inputs = batch->differentiable_inputs();
  std::unordered_set<const void*> seen;
  std::erase_if(inputs, [&](const at::Tensor& input) {
    return input.is_inference() || !seen.insert(input.unsafeGetTensorImpl()).second;
  });
  dispatch::attach_backward("PipelineBackward", inputs, differentiable,
                            [batch, inputs](const graph::Tensors& cotangents) {
                              return differentiate_batch(*batch, inputs, cotangents);
                            });
}

graph::Tensors weights_of(const graph::Subject& subject) {
  graph::Tensors weights;
  for (const graph::NamedTensor& entry : subject.state) {
    if (entry.tensor.requires_grad() && entry.tensor.is_leaf()) weights.push_back(entry.tensor);
  }
  return weights;
}

}  // namespace headrace::pipeline
