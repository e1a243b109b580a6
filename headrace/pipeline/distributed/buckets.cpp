#include "headrace/pipeline/distributed/buckets.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "headrace/dispatch/interceptor.h"

namespace headrace::pipeline {
namespace {

// Of each gradient in its bucket, in elements.
constexpr int64_t kAlignment = 16;

graph::TensorType sum_type(const at::Tensor& parameter) {
  return compile::accumulator_type(graph::TensorType::of(parameter));
}

// Small enough that most of the traffic overlaps the backward pass, and large enough that the
// latency does not show.
int64_t bucket_bytes(const graph::Tensors& parameters) {
  constexpr int64_t kBuckets = 8;
  constexpr int64_t kLeastBytes = 4'000'000;
  constexpr int64_t kMostBytes = 25'000'000;
  int64_t total = 0;
  for (const at::Tensor& parameter : parameters) total += sum_type(parameter).extent_bytes();
  return std::clamp<int64_t>(total / kBuckets, kLeastBytes, kMostBytes);
}

}  // namespace

Buckets::Buckets(const comm::Communicator& replicas, const graph::Tensors& parameters,
                 Gradients& gradients)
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
  for (Bucket& bucket : buckets_) lay_out(bucket);
}

void Buckets::lay_out(Bucket& bucket) {
  const dispatch::Bypass bypass;
  std::vector<graph::TensorType> types;
  int64_t size = 0;
  for (const Member* member : bucket.members) {
    types.push_back(sum_type(member->parameter).at_offset(size));
    size += (types.back().numel() + kAlignment - 1) / kAlignment * kAlignment;
  }
  const int64_t count = std::ssize(types);
  bucket.buffer = gradients_.bucket_buffer(
      bucket.members[0]->parameter,
      graph::TensorType::contiguous({size + count}, types[0].dtype, types[0].device));
  bucket.counts = bucket.buffer.narrow(0, size, count);
  for (Member* member : std::views::reverse(bucket.members)) {
    const graph::TensorType& type = types.back();
    member->sum = dispatch::view_of(bucket.buffer, type);
    // The gap up to the next one is summed too, and old bits there could be slow to add.
    const int64_t end = std::exchange(size, type.offset);
    if (type.offset + type.numel() < end)
      bucket.buffer.slice(0, type.offset + type.numel(), end).zero_();
    types.pop_back();
  }
}

void Buckets::expect_terms(const at::Tensor& tensor, int64_t count) {
  const auto found = members_.find(tensor.unsafeGetTensorImpl());
  if (found == members_.end()) return;
  if (count == 0) return;
  if (found->second.awaited == 0) {
    ++buckets_[found->second.bucket].awaited;
    gradients_.offer(tensor, found->second.sum);  // only one that will be taken may be summed there
  }
  found->second.awaited += count;
}

void Buckets::note_term(const at::Tensor& tensor) {
  const auto found = members_.find(tensor.unsafeGetTensorImpl());
  if (found == members_.end() || found->second.awaited == 0) return;
  if (--found->second.awaited > 0) return;
  replicas_.or_abandon([&] {
    take(found->second);
    while (requests_.size() < buckets_.size() && buckets_[requests_.size()].awaited == 0)
      issue(buckets_[requests_.size()]);
  });
}

void Buckets::take(Member& member) {
  const dispatch::Bypass bypass;
  gradients_.offer(member.parameter, {});
  const at::Tensor sum = gradients_.take_dense_sum(member.parameter);
  member.has_sum = sum.defined();
  if (member.has_sum && !sum.is_same(member.sum)) member.sum.copy_(sum);
  --buckets_[member.bucket].awaited;
}

// A gradient that no replica has stays undefined.
void Buckets::issue(const Bucket& bucket) {
  const dispatch::Bypass bypass;
  bucket.counts.fill_(1);
  for (size_t i = 0; i < bucket.members.size(); ++i) {
    const Member& member = *bucket.members[i];
    if (member.has_sum) continue;
    member.sum.zero_();
    bucket.counts.select(0, static_cast<int64_t>(i)).zero_();
  }
  requests_.push_back(replicas_.all_reduce(bucket.buffer));
}

void Buckets::finish() {
  replicas_.or_abandon([&] {
    for (auto& [identity, member] : members_) {
      if (std::exchange(member.awaited, 0) > 0) take(member);
    }
    while (requests_.size() < buckets_.size()) issue(buckets_[requests_.size()]);
    for (const comm::Request& request : requests_) replicas_.wait(request);
    replicas_.synchronize();
  });
}

void Buckets::hand_back() {
  const dispatch::Bypass bypass;
  for (const Bucket& bucket : buckets_) {
    const bool has_all = std::ranges::all_of(bucket.members, &Member::has_sum);
    const at::Tensor exists = has_all ? at::Tensor() : bucket.counts.ne(0).cpu();
    for (size_t i = 0; i < bucket.members.size(); ++i) {
      Member& member = *bucket.members[i];
      if (has_all || exists.const_data_ptr<bool>()[i])
        gradients_.give_sum(member.parameter, std::move(member.sum));
    }
  }
}

}  // namespace headrace::pipeline
