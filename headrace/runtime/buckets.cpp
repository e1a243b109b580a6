#include "headrace/runtime/buckets.h"

#include <ATen/ceil_div.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <utility>

#include "headrace/dispatch/interceptor.h"
#include "headrace/dispatch/phantom.h"
#include "headrace/plan/memory_plan.h"

namespace headrace::runtime {
namespace {

using CollectiveKind = schedule::Collective::Kind;

// Of each gradient in its bucket, in elements.
constexpr int64_t kAlignment = 16;

}  // namespace

schedule::Payload payload_for(CollectiveKind kind, size_t entry, const graph::TensorType& type) {
  return {.kind = kind,
          .entry = static_cast<int>(entry),
          .dtype = static_cast<int>(type.dtype),
          .device_type = static_cast<int>(type.device.type()),
          .bytes = type.extent_bytes()};
}

Buckets::Buckets(const comm::Communicator& replicas, std::vector<Entry> entries,
                 compile::Arena& arena)
    : replicas_(replicas),
      entries_(std::move(entries)),
      arena_(arena),
      has_term_(entries_.size()),
      accumulators_(entries_.size()),
      sums_(entries_.size()) {
  for (const Entry& entry : entries_) {
    places_.emplace(entry.tensor.unsafeGetTensorImpl(), is_absent_.size());
    is_absent_.push_back(entry.shard != nullptr && dispatch::is_placeholder(entry.tensor));
  }
}

const Chunked* Buckets::chunked(size_t entry) const {
  const ReplicaShards::Shard* shard = entries_[entry].shard;
  return shard != nullptr && shard->chunked ? &*shard->chunked : nullptr;
}

graph::TensorType Buckets::sum_type(size_t entry) const {
  return compile::accumulator_type(graph::TensorType::of(entries_[entry].tensor));
}

std::optional<schedule::Payload> Buckets::weight(size_t entry, c10::ScalarType dtype) const {
  if (!gathers(entry)) return std::nullopt;
  graph::TensorType type = chunked(entry)->whole;
  type.dtype = dtype;
  return payload_for(CollectiveKind::all_gather, entry, type);
}

std::optional<schedule::Payload> Buckets::gradient(size_t entry) const {
  if (!entries_[entry].is_summed) return std::nullopt;
  return payload_for(scatters(entry) ? CollectiveKind::reduce_scatter : CollectiveKind::all_reduce,
                     entry, sum_type(entry));
}

std::optional<size_t> Buckets::entry_of(const at::Tensor& tensor) const {
  const auto found = places_.find(tensor.unsafeGetTensorImpl());
  return found != places_.end() ? std::optional(found->second) : std::nullopt;
}

MemoryUse Buckets::shard_memory(const std::vector<size_t>& left_out) const {
  MemoryUse use;
  for (size_t entry = 0; entry < entries_.size(); ++entry) {
    if (chunked(entry) == nullptr || std::ranges::count(left_out, entry) > 0) continue;
    const graph::TensorType local = graph::TensorType::of(entries_[entry].shard->local);
    use.weights +=
        local.extent_bytes() + (gathers(entry) ? 0 : chunked(entry)->whole.extent_bytes());
    if (scatters(entry)) use.gradients += plan::gradient_bytes(local);
  }
  return use;
}

void Buckets::expect(std::vector<schedule::Use> own, int64_t spare_bytes, Gradients* gradients) {
  gradients_ = gradients != nullptr ? gradients : gradients_;
  own_ = std::move(own);
  is_done_.assign(own_.size(), false);
  ranges_.clear();
  for (size_t i = 0; i < own_.size(); ++i) {
    if (i == 0 || own_[i].action != own_[i - 1].action) ranges_[own_[i].action].first = i;
    if (i + 1 == own_.size() || own_[i].action != own_[i + 1].action)
      ranges_[own_[i].action].second = i + 1;
  }
  plan_for(own_, spare_bytes);
  for (const auto& [bucket, reduction] : reductions_) {
    auto sum = reduction.sums.begin();
    for (const schedule::Payload& payload : plan_.buckets[bucket].payloads)
      gradients_->offer(entries_[payload.entry].tensor, *sum++);
  }
}

void Buckets::plan_for(std::vector<schedule::Use> all, int64_t spare_bytes) {
  all_ = std::move(all);
  positions_ = schedule::locate_uses(own_, all_);
  spare_bytes_ = spare_bytes;
  plan_ = schedule::plan_buckets(all_, spare_bytes);
  next_ = end_ = passed_ = issued_ = 0;
  reductions_.clear();
  for (size_t i = 0; i < plan_.buckets.size(); ++i) {
    if (plan_.buckets[i].payloads[0].kind == CollectiveKind::all_reduce)
      reductions_[i] = lay_out(plan_.buckets[i]);
  }
  // Made between the buffers that come and go in a run, they would keep the heap from shrinking.
  for (const schedule::Use& use : all_) {
    compile::Accumulator& sum = sums_[use.payload.entry];
    if (use.payload.kind != CollectiveKind::reduce_scatter || sum.sum.defined()) continue;
    const ReplicaShards::Shard& shard = *entries_[use.payload.entry].shard;
    sum.sum = gradients_->bucket_buffer(
        shard.parameter, compile::accumulator_type(graph::TensorType::of(shard.local)));
  }
}

Buckets::Reduction Buckets::lay_out(const schedule::Bucket& bucket) {
  const dispatch::Bypass bypass;
  std::vector<graph::TensorType> types;
  int64_t size = 0;
  for (const schedule::Payload& payload : bucket.payloads) {
    types.push_back(sum_type(payload.entry).at_offset(size));
    size += at::round_up(types.back().numel(), kAlignment);
  }
  Reduction reduction{.buffer = gradients_->bucket_buffer(
                          entries_[bucket.payloads[0].entry].tensor,
                          graph::TensorType::contiguous({size}, types[0].dtype, types[0].device))};
  for (graph::TensorType& type : types) {
    type.device = types[0].device;
    reduction.sums.push_back(dispatch::view_of(reduction.buffer, type));
    // The gap up to the next one is summed too, and old bits there could be slow to add.
    if (const int64_t end = type.offset + type.numel(); end % kAlignment != 0)
      reduction.buffer.slice(0, end, at::round_up(end, kAlignment)).zero_();
  }
  return reduction;
}

void Buckets::begin(const Action& action) {
  const auto found = ranges_.find(action);
  std::tie(next_, end_) = found != ranges_.end() ? found->second : std::pair<size_t, size_t>();
}

// Comes to that one of all the uses, or past it.
void Buckets::advance(size_t use, bool is_over) {
  const auto is_due = [&](const schedule::Bucket& bucket) {
    return bucket.due < use || (bucket.due == use && (is_over || bucket.gathers()));
  };
  while (issued_ < plan_.buckets.size() && is_due(plan_.buckets[issued_])) issue_next();
  for (; passed_ < use; ++passed_) read(passed_, /*is_needed=*/false);
}

void Buckets::issue_next() {
  const schedule::Bucket& bucket = plan_.buckets[issued_];
  for (; passed_ < bucket.due; ++passed_) read(passed_, /*is_needed=*/false);
  const CollectiveKind kind = bucket.payloads[0].kind;
  if (kind == CollectiveKind::all_gather) all_gather(issued_);
  if (kind == CollectiveKind::all_reduce) all_reduce(issued_);
  if (kind == CollectiveKind::reduce_scatter) reduce_scatter(issued_);
  ++issued_;
}

void Buckets::all_gather(size_t bucket) {
  std::vector<Chunked> wholes;
  std::vector<at::Tensor> shards;
  for (const schedule::Payload& payload : plan_.buckets[bucket].payloads) {
    wholes.emplace_back(*chunked(payload.entry)).whole.dtype =
        static_cast<c10::ScalarType>(payload.dtype);
    shards.push_back(entries_[payload.entry].shard->local);
  }
  Gathering& gathering = gatherings_[bucket];
  gathering.wholes.resize(gathering.unread = shards.size());
  gathering.collective.emplace(replicas_, std::move(wholes), shards, arena_);
}

// A weight leaves the flat buffer at its first use, and is let go of at its last.
at::Tensor Buckets::read(size_t use, bool is_needed) {
  const auto& [bucket, payload, is_last] = plan_.origins[use];
  if (!all_[use].payload.is_weight() || !(is_needed || is_last)) return {};
  Gathering& gathering = gatherings_.at(bucket);
  at::Tensor& whole = gathering.wholes[payload];
  if (!whole.defined()) {
    gathering.collective.value().wait();
    if (is_needed) whole = gathering.collective.value().read(payload);
    if (--gathering.unread == 0) gathering.collective.reset();
  }
  return is_last ? std::exchange(whole, {}) : whole;
}

at::Tensor Buckets::take_sum(size_t entry) {
  const at::Tensor& tensor = entries_[entry].tensor;
  gradients_->offer(tensor, {});
  const compile::Accumulator own = std::exchange(accumulators_[entry], {});
  at::Tensor sum = own.is_empty ? gradients_->take_dense_sum(tensor) : own.sum;
  if (sum.defined()) has_term_[entry] = true;
  return sum;
}

void Buckets::all_reduce(size_t bucket) {
  const Reduction& reduction = reductions_.at(bucket);
  auto place = reduction.sums.begin();
  for (const schedule::Payload& payload : plan_.buckets[bucket].payloads) {
    const at::Tensor sum = take_sum(payload.entry);
    if (!sum.is_same(*place)) sum.defined() ? place->copy_(sum) : place->zero_();
    ++place;
  }
  requests_.push_back(replicas_.all_reduce(reduction.buffer));
}

void Buckets::reduce_scatter(size_t bucket) {
  finish_scattering();
  std::vector<Chunked> wholes;
  std::vector<at::Tensor> terms;
  for (const schedule::Payload& payload : plan_.buckets[bucket].payloads) {
    wholes.push_back({.whole = sum_type(payload.entry), .dim = chunked(payload.entry)->dim});
    terms.push_back(take_sum(payload.entry));
  }
  scattering_.emplace(bucket, ReduceScatter(replicas_, wholes, std::move(terms), arena_));
}

void Buckets::finish_scattering() {
  if (!scattering_) return;
  size_t place = 0;
  for (const schedule::Payload& payload : plan_.buckets[scattering_->bucket].payloads) {
    const at::Tensor term = scattering_->collective.read(place++);
    auto& [sum, is_empty] = sums_[payload.entry];
    std::exchange(is_empty, false) ? sum.copy_(term) : sum.add_(term);
  }
  scattering_.reset();
}

at::Tensor Buckets::next_weight() {
  const dispatch::Bypass bypass;
  at::Tensor whole;
  replicas_.or_abandon([&] {
    const size_t use = positions_.at(next_++);
    advance(use, /*is_over=*/false);
    whole = read(passed_++, /*is_needed=*/true);
  });
  return whole;
}

compile::Accumulator& Buckets::accumulator(size_t entry) {
  compile::Accumulator& accumulator = accumulators_[entry];
  if (!accumulator.sum.defined()) accumulator.sum = arena_.allocate(sum_type(entry));
  return accumulator;
}

// An eager stage's terms come in any order.
void Buckets::note_term(size_t entry) {
  size_t use = next_;
  while (use < end_ && (is_done_[use] || std::cmp_not_equal(own_[use].payload.entry, entry) ||
                        own_[use].payload.is_weight()))
    ++use;
  if (use == end_) return;
  is_done_[use] = true;
  if (use > next_) return;
  while (next_ < end_ && is_done_[next_]) ++next_;
  if (issued_ == plan_.buckets.size() || plan_.buckets[issued_].due > positions_[next_ - 1]) return;
  const dispatch::Bypass bypass;
  replicas_.or_abandon([&] { advance(positions_[next_ - 1], /*is_over=*/true); });
}

void Buckets::skip_uses(size_t collectives) {
  const size_t first = next_;
  while (next_ < end_ && std::cmp_less_equal(own_[next_].collectives_before, collectives)) ++next_;
  if (next_ == first) return;
  const dispatch::Bypass bypass;
  replicas_.or_abandon([&] { advance(positions_[next_ - 1], /*is_over=*/true); });
}

void Buckets::issue_through(size_t bucket) {
  const dispatch::Bypass bypass;
  replicas_.or_abandon([&] {
    while (issued_ <= bucket) issue_next();
  });
}

void Buckets::finish() {
  const dispatch::Bypass bypass;
  replicas_.or_abandon([&] {
    advance(all_.size(), /*is_over=*/true);
    gatherings_.clear();
    finish_scattering();
    for (const comm::Request& request : std::exchange(requests_, {})) replicas_.wait(request);
    for (auto& [bucket, reduction] : std::exchange(reductions_, {})) {
      auto term = reduction.sums.begin();
      for (const schedule::Payload& payload : plan_.buckets[bucket].payloads) {
        auto& [sum, is_empty] = sums_[payload.entry];
        sum = std::exchange(is_empty, false) ? *term : sum.add_(*term);
        ++term;
      }
    }
    replicas_.synchronize();
  });
}

at::Tensor Buckets::lacking() const {
  const dispatch::Bypass bypass;
  at::Tensor lacks = at::zeros({std::ssize(entries_)}, c10::kBool);
  for (size_t entry = 0; entry < entries_.size(); ++entry)
    lacks.mutable_data_ptr<bool>()[entry] = !has_term_[entry];
  return lacks;
}

void Buckets::hand_back(const std::vector<comm::Message>& heard) {
  const dispatch::Bypass bypass;
  for (size_t entry = 0; entry < entries_.size(); ++entry) {
    const auto lacks = [&](const comm::Message& message) {
      return message.tensors.back().const_data_ptr<bool>()[entry];
    };
    if (sums_[entry].is_empty || std::ranges::all_of(heard, lacks)) continue;
    gradients_->give_sum(scatters(entry) ? entries_[entry].shard->local : entries_[entry].tensor,
                         std::move(sums_[entry].sum));
  }
}

}  // namespace headrace::runtime
