#include "headrace/pipeline/local/sums.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <span>
#include <unordered_map>
#include <utility>

#include "headrace/dispatch/copies.h"
#include "headrace/pipeline/distributed/buckets.h"

namespace headrace::pipeline {
namespace {

using NamedByRank = std::vector<std::vector<graph::NamedTensor>>;

Messages swap_named(Coordinator& coordinator, std::string_view topic, const NamedByRank& by_rank,
                    const std::exception_ptr& error = nullptr) {
  Coordinator::SyncPoint point{.topic = topic};
  for (const auto& tensors : by_rank) {
    point.to_pipeline.push_back(error ? comm::Message{.error = error} : pack_named(tensors));
  }
  Messages gathered = coordinator.sync_pipeline(std::move(point));
  if (error) std::rethrow_exception(error);  // a rank that is alone hears nothing
  return gathered;
}

// A rank's own sum may still be on its way to the others, so it is not added to.
void give_copy(Gradients& gradients, const at::Tensor& weight, const at::Tensor& sum) {
  if (sum.defined()) gradients.give_sum(weight, dispatch::copy_to(sum, weight.device()));
}

}  // namespace

void scale_gradients(Gradients& gradients, const graph::Tensors& tensors, double factor) {
  if (factor == 1) return;
  const c10::NoGradGuard no_grad;
  for (const at::Tensor& tensor : tensors) {
    const at::Tensor sum = gradients.take_sum(tensor);
    if (sum.defined()) gradients.give_sum(tensor, sum.mul_(factor));
  }
}

void average_over_replicas(Coordinator& replicas, const std::vector<graph::NamedTensor>& weights,
                           Gradients& gradients, const std::exception_ptr& error) {
  const c10::NoGradGuard no_grad;
  Coordinator::SyncPoint opening{.topic = "averaging gradients", .to_pipeline = {{.error = error}}};
  graph::Tensors tensors;
  for (const graph::NamedTensor& weight : weights) {
    opening.facts.push_back(fact_of(weight));
    tensors.push_back(weight.tensor);
  }
  replicas.sync(std::move(opening));
  if (error) std::rethrow_exception(error);
  scale_gradients(gradients, tensors, 1.0 / replicas.ranks());
  Buckets buckets(replicas.pipeline_peers(), tensors, gradients);
  for (const at::Tensor& tensor : tensors) buckets.expect_terms(tensor, 1);
  buckets.finish();
  comm::Message sparse;
  for (const at::Tensor& tensor : tensors) sparse.tensors.push_back(gradients.take_sum(tensor));
  const Messages gathered =
      replicas.sync_pipeline({.topic = "summing sparse gradients", .to_pipeline = {sparse}});
  buckets.hand_back();
  for (const comm::Message& message : gathered) {
    for (size_t i = 0; i < tensors.size(); ++i)
      give_copy(gradients, tensors[i], message.tensors[i]);
  }
}

SharedWeights::SharedWeights(const std::vector<graph::NamedTensor>& own, int rank,
                             const std::vector<Declaration>& declarations) {
  std::unordered_map<std::string_view, std::vector<int>> holders;
  for (int each = 0; each < std::ssize(declarations); ++each) {
    for (const std::string& name : declarations[each].names) holders[name].push_back(each);
  }
  for (const auto& [name, weight] : own) {
    if (holders[name] != std::vector{rank}) shared_[name] = {weight, holders[name]};
  }
}

void SharedWeights::even_out(Coordinator& coordinator) const {
  const c10::NoGradGuard no_grad;
  NamedByRank by_rank(coordinator.ranks());
  for (const auto& [name, shared] : shared_) {
    if (shared.holders[0] != coordinator.rank()) continue;
    for (const int rank : std::span(shared.holders).subspan(1)) {
      by_rank[rank].push_back({.name = name, .tensor = shared.weight});
    }
  }
  for (const comm::Message& message : swap_named(coordinator, "copying shared weights", by_rank)) {
    for (const auto& [name, values] : unpack_named(message)) shared_.at(name).weight.copy_(values);
  }
}

void SharedWeights::sum(Coordinator& coordinator, Gradients& gradients,
                        const std::exception_ptr& error) const {
  const c10::NoGradGuard no_grad;
  NamedByRank by_rank(coordinator.ranks());
  for (const auto& [name, shared] : shared_) {
    const at::Tensor part = gradients.take_sum(shared.weight);
    if (!part.defined()) continue;
    for (const int rank : shared.holders) by_rank[rank].push_back({.name = name, .tensor = part});
  }
  for (const comm::Message& message :
       swap_named(coordinator, "summing gradients", by_rank, error)) {
    for (const auto& [name, part] : unpack_named(message)) {
      const at::Tensor& weight = shared_.at(name).weight;
      if (weight.requires_grad()) give_copy(gradients, weight, part);
    }
  }
}

}  // namespace headrace::pipeline
