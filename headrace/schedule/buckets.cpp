#include "headrace/schedule/buckets.h"

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>
#include <set>
#include <utility>

namespace headrace::schedule {
namespace {

using Uses = std::span<const Use>;

// A payload that comes again within so many uses is kept for that.
constexpr size_t kNearUses = 8;

bool is_same_use(const Use& left, const Use& right) {
  return left.action == right.action && left.payload == right.payload;
}

// A list of which both are subsequences. If one is a subsequence of the other, it is that other.
std::vector<Use> supersequence(Uses left, Uses right) {
  if (left.size() < right.size()) std::swap(left, right);
  std::vector<Use> all;
  auto next = left.begin();
  for (const Use& use : right) {
    const auto found = std::find_if(next, left.end(), std::bind_front(is_same_use, use));
    if (found == left.end()) {
      all.push_back(use);
      continue;
    }
    all.insert(all.end(), next, found + 1);
    next = found + 1;
  }
  all.insert(all.end(), next, left.end());
  return all;
}

// Uses of a payload between which the rank holds it whole.
struct Span {
  Payload payload;
  std::vector<size_t> uses;
};

// In the order of their first uses.
std::vector<Span> spans_of(Uses uses, const std::set<Payload>& resident) {
  std::vector<Span> spans;
  std::map<Payload, size_t> latest;
  for (size_t i = 0; i < uses.size(); ++i) {
    const Use& use = uses[i];
    const auto continues = [&](size_t last) {
      return use.payload.kind == Collective::Kind::all_reduce || i - last <= kNearUses ||
             (uses[last].action == use.action && uses[last].is_recomputed == use.is_recomputed) ||
             resident.contains(use.payload);
    };
    const auto [found, is_new] = latest.try_emplace(use.payload);
    if (is_new || !continues(spans[found->second].uses.back())) {
      found->second = spans.size();
      spans.push_back({.payload = use.payload});
    }
    spans[found->second].uses.push_back(i);
  }
  return spans;
}

// Large enough that the latency does not show. An all-reduce's are small enough that most of the
// traffic overlaps the backward pass, and the others' that a few of them take little memory.
int64_t bucket_bytes(const std::vector<Span>& spans) {
  std::set<Payload> distinct;
  int64_t total = 0;
  for (const Span& span : spans) {
    if (distinct.insert(span.payload).second) total += span.payload.bytes;
  }
  if (spans[0].payload.kind == Collective::Kind::all_reduce)
    return std::clamp<int64_t>(total / 8, 4'000'000, 25'000'000);
  return std::clamp<int64_t>(total / 128, 4'000'000, 128'000'000);
}

struct Filled {
  std::vector<Span> spans;  // of distinct payloads
  int64_t bytes = 0;
  size_t ready = 0;  // the use at which the last of them begins, or for gradients ends
  size_t due = 0;

  [[nodiscard]] bool gathers() const { return spans[0].payload.is_weight(); }
};

// Takes those of one kind, in order.
std::vector<Filled> fill_buckets(std::vector<Span> spans) {
  std::vector<Filled> buckets;
  const int64_t most = spans.empty() ? 0 : bucket_bytes(spans);
  std::map<Payload, size_t> places;  // in the latest bucket
  for (Span& span : spans) {
    const Payload& payload = span.payload;
    const auto fits = [&](const Filled& bucket) {
      const Payload& first = bucket.spans[0].payload;
      return bucket.bytes + payload.bytes <= most && first.device_type == payload.device_type &&
             (payload.is_weight() || first.dtype == payload.dtype);
    };
    if (const auto known = places.find(payload); known != places.end()) {
      if (!payload.is_weight()) buckets.back().ready = span.uses.back();
      std::ranges::copy(span.uses, std::back_inserter(buckets.back().spans[known->second].uses));
      continue;
    }
    if (buckets.empty() || !fits(buckets.back())) {
      buckets.emplace_back();
      places.clear();
    }
    Filled& bucket = buckets.back();
    places[payload] = bucket.spans.size();
    bucket.bytes += payload.bytes;
    bucket.ready = payload.is_weight() ? span.uses.front() : span.uses.back();
    bucket.spans.push_back(std::move(span));
  }
  return buckets;
}

class HeldBytes {
 public:
  explicit HeldBytes(size_t uses) : changes_(uses + 1) {}

  void hold(int64_t bytes, size_t first, size_t last) {
    changes_[first] += bytes;
    changes_[last + 1] -= bytes;
  }

  [[nodiscard]] int64_t peak() && {
    std::partial_sum(changes_.begin(), changes_.end(), changes_.begin());
    return std::ranges::max(changes_);
  }

 private:
  std::vector<int64_t> changes_;
};

// A reduce-scatter is waited for when the next is due.
int64_t peak_of(const std::vector<Filled>& gathers, const std::vector<Filled>& scatters,
                size_t uses) {
  HeldBytes held(uses);
  for (const Filled& bucket : gathers) {
    held.hold(bucket.bytes, bucket.due, bucket.ready);
    for (const Span& span : bucket.spans)
      held.hold(span.payload.bytes, span.uses.front(), span.uses.back());
  }
  for (size_t i = 0; i < scatters.size(); ++i) {
    const Filled& bucket = scatters[i];
    held.hold(bucket.bytes, bucket.due,
              i + 1 < scatters.size() ? std::max(bucket.due, scatters[i + 1].due - 1) : uses - 1);
    for (const Span& span : bucket.spans)
      held.hold(span.payload.bytes, span.uses.front(), bucket.due);
  }
  return std::move(held).peak();
}

BucketPlan plan_spans(std::vector<Span> spans, size_t uses) {
  std::map<Collective::Kind, std::vector<Span>> by_kind;
  for (Span& span : spans) by_kind[span.payload.kind].push_back(std::move(span));
  std::map<Collective::Kind, std::vector<Filled>> filled;
  for (auto& [kind, own] : by_kind) {
    if (kind != Collective::Kind::all_gather)
      std::ranges::sort(own, {}, [](const Span& span) { return span.uses.back(); });
    std::vector<Filled>& buckets = filled[kind] = fill_buckets(std::move(own));
    for (size_t i = 0; i < buckets.size(); ++i) {
      buckets[i].due =
          buckets[i].gathers() ? buckets[i > 0 ? i - 1 : 0].spans[0].uses[0] : buckets[i].ready;
    }
  }
  BucketPlan plan{.origins = std::vector<BucketPlan::Origin>(uses),
                  .peak_bytes = peak_of(filled[Collective::Kind::all_gather],
                                        filled[Collective::Kind::reduce_scatter], uses)};
  std::vector<Filled> all;
  for (auto& [kind, buckets] : filled) std::ranges::move(buckets, std::back_inserter(all));
  std::ranges::stable_sort(all, {}, &Filled::due);
  for (const Filled& each : all) {
    Bucket bucket{.due = each.due};
    for (const Span& span : each.spans) {
      for (const size_t use : span.uses)
        plan.origins[use] = {plan.buckets.size(), bucket.payloads.size(), use == span.uses.back()};
      bucket.payloads.push_back(span.payload);
    }
    plan.buckets.push_back(std::move(bucket));
  }
  return plan;
}

// Those that would travel most often come first.
std::set<Payload> choose_resident(const std::vector<Span>& spans, int64_t bytes) {
  std::map<Payload, int> counts;
  for (const Span& span : spans) ++counts[span.payload];
  std::vector<std::pair<Payload, int>> ordered(counts.begin(), counts.end());
  std::ranges::stable_sort(ordered, std::greater(), &std::pair<Payload, int>::second);
  std::set<Payload> resident;
  for (const auto& [payload, count] : ordered) {
    if (count == 1 || payload.bytes > bytes) continue;
    resident.insert(payload);
    bytes -= payload.bytes;
  }
  return resident;
}

}  // namespace

std::vector<Use> merge_uses(std::span<const Action> runs, std::span<const std::vector<Use>> lists) {
  std::vector<Uses> rests(lists.begin(), lists.end());
  std::vector<Use> all;
  for (const Action& action : runs) {
    std::vector<Use> merged;
    for (Uses& rest : rests) {
      const size_t count =
          std::ranges::find_if(rest, [&](const Use& use) { return use.action != action; }) -
          rest.begin();
      merged = supersequence(merged, rest.first(count));
      rest = rest.subspan(count);
    }
    all.insert(all.end(), merged.begin(), merged.end());
  }
  return all;
}

std::vector<size_t> locate_uses(Uses own, Uses all) {
  std::vector<size_t> places;
  for (size_t i = 0; i < all.size() && places.size() < own.size(); ++i) {
    if (is_same_use(own[places.size()], all[i])) places.push_back(i);
  }
  return places;
}

BucketPlan plan_buckets(Uses uses, int64_t spare_bytes) {
  const std::vector<Span> spans = spans_of(uses, {});
  BucketPlan least = plan_spans(spans, uses.size());
  // Buckets fill in another way once some payloads stay, so the first choice may not fit.
  for (int64_t bytes = spare_bytes - least.peak_bytes; bytes > 0;) {
    const std::set<Payload> resident = choose_resident(spans, bytes);
    if (resident.empty()) break;
    BucketPlan plan = plan_spans(spans_of(uses, resident), uses.size());
    if (plan.peak_bytes <= spare_bytes) return plan;
    bytes -= std::max(plan.peak_bytes - spare_bytes, bytes / 8);
  }
  return least;
}

}  // namespace headrace::schedule
