#include "headrace/pipeline/distributed/buckets.h"

#include <ATen/ops/cat.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include "headrace/comm/collectives.h"

namespace headrace::pipeline {
namespace {

constexpr char kHasSum = '1';

graph::TensorType sum_type(const at::Tensor& parameter) {
  return compile::accumulator_type(graph::TensorType::of(parameter));
}

// Small enough that most of the traffic overlaps the backward pass, and large enough that the
// latency does not show.
int64_t bucket_bytes(const graph::Tensors& parameters) {
  constexpr int64_t kBuckets = 8;
  constexpr int64_t kLeastBytes = 256'000;
  constexpr int64_t kMostBytes = 25'000'000;
  int64_t total = 0;
  for (const at::Tensor& parameter : parameters) total += sum_type(parameter).extent_bytes();
  return std::clamp<int64_t>(total / kBuckets, kLeastBytes, kMostBytes);
}

void sum_together(comm::Peers& replicas, const graph::Tensors& flat) {
  if (flat.empty()) return;
  const at::Tensor all = flat.size() == 1 ? flat[0] : at::cat(flat);
  comm::all_reduce(replicas, all);
  int64_t start = 0;
  for (size_t i = 0; i < flat.size() && flat.size() > 1; start += flat[i++].numel()) {
    flat[i].copy_(all.narrow(0, start, flat[i].numel()));
  }
}

}  // namespace

Buckets::Buckets(comm::Peers& replicas, const graph::Tensors& parameters, Gradients& gradients)
    : replicas_(replicas), gradients_(gradients) {
  const int64_t most = bucket_bytes(parameters);
  int64_t bytes = most;
  graph::TensorType last;
  for (const at::Tensor& parameter : std::views::reverse(parameters)) {
    graph::TensorType type = sum_type(parameter);
    if (bytes >= most || type.dtype != last.dtype || type.device != last.device) {
      buckets_.emplace_back();
      bytes = 0;
    }
    Member& member = members_[parameter.unsafeGetTensorImpl()];
    member = {.parameter = parameter, .bucket = buckets_.size() - 1};
    buckets_.back().members.push_back(&member);
    bytes += type.extent_bytes();
    last = std::move(type);
  }
}

Buckets::~Buckets() { finish(/*has_failed=*/true); }

void Buckets::expect_terms(const at::Tensor& tensor, int64_t count) {
  const auto found = members_.find(tensor.unsafeGetTensorImpl());
  if (found == members_.end()) return;
  if (found->second.awaited == 0) ++buckets_[found->second.bucket].awaited;
  found->second.awaited += count;
}

void Buckets::start(const comm::Streams& streams) {
  reducer_ = std::thread([this, streams] {
    try {
      if (!streams.empty()) streams.adopt();
      reduce_all();
    } catch (...) {
      replicas_.abandon(std::current_exception());
    }
  });
}

void Buckets::note_term(const at::Tensor& tensor) {
  const auto found = members_.find(tensor.unsafeGetTensorImpl());
  if (found == members_.end() || found->second.awaited == 0) return;
  if (--found->second.awaited == 0) take(found->second);
}

void Buckets::take(Member& member) {
  member.sum = gradients_.take_dense_sum(member.parameter);
  const std::scoped_lock lock(mutex_);
  if (--buckets_[member.bucket].awaited == 0) changed_.notify_one();
}

void Buckets::finish(bool has_failed) {
  if (!reducer_.joinable()) return;
  if (has_failed) {
    const std::scoped_lock lock(mutex_);
    has_failed_ = true;
    changed_.notify_one();
  } else {
    for (auto& [identity, member] : members_) {
      if (std::exchange(member.awaited, 0) > 0) take(member);
    }
  }
  reducer_.join();
}

void Buckets::reduce_all() {
  const dispatch::Bypass bypass;
  for (const Bucket& bucket : buckets_) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return bucket.awaited == 0 || has_failed_; });
    const bool has_failed = has_failed_;
    lock.unlock();
    if (!reduce(bucket, has_failed)) return;
  }
}

// The replicas first say which sums they have, so that a gradient that none has stays undefined.
bool Buckets::reduce(const Bucket& bucket, bool has_failed) {
  comm::Message own;
  for (size_t i = 0; i < bucket.members.size() && !has_failed; ++i) {
    own.text += bucket.members[i]->sum.defined() ? kHasSum : '0';
  }
  const std::vector<comm::Message> all = comm::all_gather(replicas_, own);
  if (std::ranges::any_of(all, &std::string::empty, &comm::Message::text)) return false;
  graph::Tensors flat;
  for (size_t i = 0; i < bucket.members.size(); ++i) {
    if (std::ranges::none_of(all, [&](const auto& each) { return each.text[i] == kHasSum; }))
      continue;
    at::Tensor& sum = bucket.members[i]->sum;
    if (!sum.defined()) sum = dispatch::allocate(sum_type(bucket.members[i]->parameter)).zero_();
    flat.push_back(sum.as_strided({sum.numel()}, {1}));
  }
  sum_together(replicas_, flat);
  return true;
}

void Buckets::hand_back() {
  for (auto& [identity, member] : members_) {
    if (member.sum.defined()) gradients_.give_sum(member.parameter, std::move(member.sum));
  }
}

}  // namespace headrace::pipeline
