#include "headrace/pipeline/gradient_sums.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "headrace/dispatch/copies.h"
#include "headrace/dispatch/tape.h"

namespace headrace::pipeline {
namespace {

// No name of the model's begins with one of these.
constexpr char kRowsSign = '.';
constexpr char kWholeSign = ' ';
constexpr char kShardSign = '\t';

at::Tensor entries_of(const at::Tensor& sum) { return sum.is_sparse() ? sum._values() : sum; }

}  // namespace

GradientSums::GradientSums(runtime::Coordinator& coordinator, const runtime::Holdings& holdings,
                           const Call& call, const Batch& batch, runtime::Gradients& gradients)
    : coordinator_(coordinator),
      holdings_(holdings),
      call_(call),
      gradients_(gradients),
      buckets_(coordinator.replicas() > 1 ? batch.buckets.get() : nullptr) {
  for (size_t i = 0; i < call.subject.state.size(); ++i) {
    const auto& [own_name, tensor] = call.subject.state[i];
    if (!tensor.is_leaf() || !tensor.requires_grad()) continue;
    name(own_name, tensor);
    const auto* shard = batch.buckets ? batch.buckets->entries()[i].shard : nullptr;
    if (shard != nullptr) name(kShardSign + own_name, shard->local);
  }
  const std::vector<Chunk>& chunks = batch.chunks();
  for (size_t i = 0; i < chunks.size(); ++i) {
    for (size_t j = 0; j < chunks[i].views.size(); ++j) {
      if (!chunks[i].views[j].requires_grad()) continue;
      // An argument that is not split is the same for all replicas, as a parameter is.
      const bool has_rows =
          chunks[i].call != nullptr ||
          (call.inputs[j].dim && !batch.is_whole() &&
           (chunks.size() == 1 || !chunks[0].views[j].is_same(chunks[1].views[j])));
      const std::string place = has_rows ? concat(kRowsSign, i, ' ', j) : concat(kWholeSign, j);
      name(place, chunks[i].views[j]);
      name(place + " dense", chunks[i].arguments[j]);
    }
  }
  if (coordinator.replicas() == 1) return;
  for (const Input& input : call.inputs) check_history(input);
}

// The gradient of a replica's rows would go on, unsummed, to whatever they were computed from.
void GradientSums::check_history(const Input& input) {
  if (!input.dim || input.tensor.is_leaf()) return;
  const dispatch::Tape history({input.tensor}, {});
  for (const at::Tensor& leaf : history.weights()) {
    if (const graph::NamedTensor* parameter = holdings_.find(leaf)) {
      fail<ArgumentError>(call_.name, ": argument \"", input.name, "\" was computed from \"",
                          parameter->name, "\", whose gradient would not be summed over the ",
                          "replicas. Compute it inside the model.");
    }
    if (input.tensor.is_view() && input.tensor._base().is_same(leaf)) continue;
    fail<ArgumentError>(
        call_.name, ": argument \"", input.name, "\" was computed from tensors that require grad, ",
        "which would get only this replica's share of their gradient. Compute it inside the "
        "model. ",
        "Or pass its detach().requires_grad_(), and take that one's grad back to them yourself.");
  }
}

void GradientSums::name(const std::string& name, const at::Tensor& tensor) {
  names_.try_emplace(tensor.unsafeGetTensorImpl(), name);
  tensors_.emplace(name, tensor);
}

// The tensors that have a gradient so far.
std::vector<graph::NamedTensor> GradientSums::named_gradients() const {
  std::vector<graph::NamedTensor> named;
  for (const at::Tensor& tensor : gradients_.tensors()) {
    const auto found = names_.find(tensor.unsafeGetTensorImpl());
    if (found == names_.end()) {
      fail(call_.name, ": the model computes with a tensor that requires grad, ",
           graph::TensorType::of(tensor), ", which is neither a parameter nor an argument, so the ",
           "processes cannot tell each other its gradient. Register it in the model or in a ",
           "loss_fn that is a module, compute it in forward, or pass it as an argument.");
    }
    named.push_back({.name = found->second, .tensor = tensor});
  }
  return named;
}

// A rank's own sum may still be on its way to the others, so it is not added to.
void GradientSums::add_in_order(const runtime::Messages& gathered) {
  for (const comm::Message& message : gathered) {
    for (const auto& [name, sum] : runtime::unpack_named(message)) {
      gradients_.give_sum(tensors_.at(name), dispatch::copy_to(sum, sum.device()));
    }
  }
}

void GradientSums::sum_over_replicas() {
  std::vector<graph::NamedTensor> late = named_gradients();
  std::erase_if(late, [](const auto& each) {
    return each.name.starts_with(kRowsSign) || each.name.starts_with(kShardSign);
  });
  for (graph::NamedTensor& each : late) each.tensor = gradients_.take_sum(each.tensor);
  comm::Message own = runtime::pack_named(late);
  own.tensors.push_back(buckets_->lacking());
  const runtime::Messages gathered =
      coordinator_.sync({.topic = "summing gradients", .to_replicas = std::move(own)}).replicas;
  buckets_->hand_back(gathered);
  add_in_order(gathered);
}

void GradientSums::sum_over_ranks() {
  std::vector<std::vector<graph::NamedTensor>> by_holder(coordinator_.ranks());
  for (const auto& [name, tensor] : named_gradients()) {
    const std::vector<int>& holders =
        holdings_.holders(name.starts_with(kShardSign) ? name.substr(1) : name);
    if (holders == std::vector{coordinator_.rank()}) continue;
    const at::Tensor sum = gradients_.take_sum(tensor);
    for (const int rank : holders) by_holder[rank].push_back({.name = name, .tensor = sum});
  }
  runtime::Coordinator::SyncPoint point{.topic = "summing shared gradients"};
  for (const auto& sums : by_holder) point.to_pipeline.push_back(runtime::pack_named(sums));
  add_in_order(coordinator_.sync(std::move(point)).pipeline);
}

void GradientSums::complete() {
  const c10::NoGradGuard no_grad;
  if (buckets_ != nullptr) sum_over_replicas();
  if (buckets_ == nullptr || coordinator_.ranks() > 1) sum_over_ranks();
}

void GradientSums::keep_shards() {
  if (buckets_ == nullptr) return;
  const dispatch::Bypass bypass;
  for (const auto& [tensor, shard, is_summed] : buckets_->entries()) {
    at::Tensor sum = shard != nullptr ? gradients_.take_sum(tensor) : at::Tensor();
    if (!sum.defined()) continue;
    sum = sum.to_dense();
    if (shard->chunked)
      sum = shard->chunked->shard_in(sum, coordinator_.replica(), coordinator_.replicas());
    gradients_.add(shard->local, runtime::Gradients::kNoStage, 0, sum.view_as(shard->local));
  }
}

void GradientSums::spread_overflow() {
  if (coordinator_.ranks() * coordinator_.shards() == 1) return;
  const c10::NoGradGuard no_grad;
  graph::Tensors sums;
  graph::Tensors verdicts;
  for (const auto& [name, tensor] : named_gradients()) {
    if (name.starts_with(kRowsSign) || name.starts_with(kWholeSign)) continue;
    sums.push_back(gradients_.take_sum(tensor));
    gradients_.give_sum(tensor, sums.back());
    verdicts.push_back(entries_of(sums.back()).sum().isfinite());
  }
  const auto is_true = [](const at::Tensor& verdict) { return verdict.item<bool>(); };
  const bool is_finite = std::ranges::all_of(verdicts, is_true);
  const std::vector<std::string> said =
      coordinator_.tell_all("looking for overflow", is_finite ? "" : "overflow");
  if (!sums.empty() && !std::ranges::all_of(said, &std::string::empty)) {
    // A shard of a sharded gradient may be empty.
    const at::Tensor largest = entries_of(std::ranges::max(sums, {}, &at::Tensor::numel));
    largest.fill_(std::numeric_limits<double>::infinity());
  }
}

}  // namespace headrace::pipeline
