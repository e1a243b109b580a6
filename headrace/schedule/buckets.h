// Plans a rank's collectives with its replicas: which weights it gathers and which gradients it
// sums, in which buckets, and when.
#pragma once

#include <compare>
#include <cstdint>
#include <span>
#include <vector>

#include "headrace/schedule/program.h"

namespace headrace::schedule {

/// A weight to gather in one precision, or a gradient to sum.
struct Payload {
  Collective::Kind kind = Collective::Kind::all_reduce;
  int entry = 0;  // of the model's state
  int dtype = 0;
  int device_type = 0;
  int64_t bytes = 0;  // of all of it

  [[nodiscard]] bool is_weight() const { return kind == Collective::Kind::all_gather; }
  auto operator<=>(const Payload&) const = default;
};

/// A step of an action reads a weight, or adds to a gradient.
struct Use {
  Action action;
  Payload payload;
  bool is_recomputed = false;  // it belongs to the F that an I runs again
  int collectives_before = 0;  // with the stage's other shards, in this action
};

/// Replicas may have other micro-batches and graphs, and must still issue the same collectives. The
/// result has each replica's uses in their order. `runs` has all their actions, in order.
std::vector<Use> merge_uses(std::span<const Action> runs, std::span<const std::vector<Use>> lists);

/// Where in `all` each of `own` is.
std::vector<size_t> locate_uses(std::span<const Use> own, std::span<const Use> all);

/// One collective. It is issued before the use `due` if it gathers, and else after it.
struct Bucket {
  std::vector<Payload> payloads;
  size_t due = 0;

  [[nodiscard]] bool gathers() const { return payloads[0].is_weight(); }
};

struct BucketPlan {
  /// Where a use finds its weight.
  struct Origin {
    size_t bucket = 0;
    size_t payload = 0;
    bool is_last = false;  // to read it there
  };

  std::vector<Bucket> buckets;  // in the order in which they are issued
  std::vector<Origin> origins;  // by use
  int64_t peak_bytes = 0;       // of whole weights and gradients, and of their buckets
};

/// A weight is gathered one bucket ahead of its use, and a sharded gradient is reduce-scattered at
/// the end of each backward pass. As many of them as fit in `spare_bytes` stay whole from their
/// first use to their last, and so travel once. Other gradients are all-reduced after their last.
BucketPlan plan_buckets(std::span<const Use> uses, int64_t spare_bytes);

}  // namespace headrace::schedule
