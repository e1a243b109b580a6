// Carries out a call's collectives with the other replicas, a bucket at a time, as the stages run:
// it gathers sharded weights ahead of their use, and sums gradients as they finish.
#pragma once

#include <map>
#include <optional>
#include <unordered_map>
#include <vector>

#include "headrace/comm/transport.h"
#include "headrace/plan/plan.h"
#include "headrace/runtime/gradients.h"
#include "headrace/runtime/replica_shards.h"
#include "headrace/schedule/buckets.h"

namespace headrace::runtime {

schedule::Payload payload_for(schedule::Collective::Kind kind, size_t entry,
                              const graph::TensorType& type);

/// The uses that it expects need only be a guess as far as they are terms. One that comes later
/// stays in the gradients, and so does a sparse gradient.
class Buckets {
 public:
  /// One of the model's state. All replicas list the same.
  struct Entry {
    at::Tensor tensor;  // as the stages have it
    const ReplicaShards::Shard* shard = nullptr;
    bool is_summed = false;  // its gradient, over the replicas
  };

  Buckets(const comm::Communicator& replicas, std::vector<Entry> entries, compile::Arena& arena);
  Buckets(const Buckets&) = delete;
  Buckets& operator=(const Buckets&) = delete;

  [[nodiscard]] const std::vector<Entry>& entries() const { return entries_; }
  [[nodiscard]] bool gathers(size_t entry) const { return is_absent_[entry]; }
  [[nodiscard]] bool scatters(size_t entry) const {
    return entries_[entry].is_summed && chunked(entry) != nullptr;
  }
  /// Nothing unless it gathers that, or sums it.
  [[nodiscard]] std::optional<schedule::Payload> weight(size_t entry, c10::ScalarType dtype) const;
  [[nodiscard]] std::optional<schedule::Payload> gradient(size_t entry) const;
  [[nodiscard]] std::optional<size_t> entry_of(const at::Tensor& tensor) const;
  /// This rank's shards and their gradients, but for the entries that are `left_out`.
  [[nodiscard]] MemoryUse shard_memory(const std::vector<size_t>& left_out) const;

  // Before each run of the stages:

  /// Plans as if all replicas had these uses. Gradients that are all-reduced are then accumulated
  /// in their buckets. `gradients` may be null if there are no terms.
  void expect(std::vector<schedule::Use> own, int64_t spare_bytes, Gradients* gradients);
  /// If they have not.
  void plan_for(std::vector<schedule::Use> all, int64_t spare_bytes);

  [[nodiscard]] const std::vector<schedule::Use>& own_uses() const { return own_; }
  [[nodiscard]] const std::vector<schedule::Use>& all_uses() const { return all_; }
  [[nodiscard]] int64_t spare_bytes() const { return spare_bytes_; }
  [[nodiscard]] const schedule::BucketPlan& plan() const { return plan_; }

  // During it, on the rank's thread. Each issues the collectives that are due, in their order.

  void begin(const Action& action);
  /// For the next use, which is of a weight.
  at::Tensor next_weight();
  /// Of a gradient that it scatters.
  compile::Accumulator& accumulator(size_t entry);
  void note_term(size_t entry);
  /// For an action that has failed, and has issued so many collectives with its other shards.
  void skip_uses(size_t collectives);
  void issue_through(size_t bucket);
  /// Issues the rest and waits for all. Once one replica has begun, all must call it. If any has
  /// failed, the sums mean nothing.
  void finish();

  // After the last:

  /// The last tensor of a message to the other replicas: to which sums this one has added nothing.
  [[nodiscard]] at::Tensor lacking() const;
  /// Adds the sums to the gradients, a shard's under its `local`. One that all lack stays
  /// undefined.
  void hand_back(const std::vector<comm::Message>& heard);

 private:
  struct Gathering {
    std::optional<AllGather> collective;  // until nothing is left to read from it
    std::vector<at::Tensor> wholes;
    size_t unread = 0;
  };
  struct Reduction {
    at::Tensor buffer;
    std::vector<at::Tensor> sums;  // in it
  };
  struct Scattering {
    size_t bucket = 0;
    ReduceScatter collective;
  };

  [[nodiscard]] const Chunked* chunked(size_t entry) const;
  [[nodiscard]] graph::TensorType sum_type(size_t entry) const;
  Reduction lay_out(const schedule::Bucket& bucket);
  void advance(size_t use, bool is_over);
  void issue_next();
  void all_gather(size_t bucket);
  void all_reduce(size_t bucket);
  void reduce_scatter(size_t bucket);
  void finish_scattering();
  at::Tensor take_sum(size_t entry);
  at::Tensor read(size_t use, bool is_needed);

  const comm::Communicator& replicas_;
  std::vector<Entry> entries_;
  compile::Arena& arena_;
  std::unordered_map<const void*, size_t> places_;  // among the entries
  // By entry:
  std::vector<bool> is_absent_;
  std::vector<bool> has_term_;
  std::vector<compile::Accumulator> accumulators_;  // of this replica's terms, until they leave
  std::vector<compile::Accumulator> sums_;          // over the replicas

  // Of one run:
  Gradients* gradients_ = nullptr;
  std::vector<schedule::Use> own_;
  std::vector<schedule::Use> all_;
  std::vector<size_t> positions_;                       // of its own uses among all
  std::vector<bool> is_done_;                           // by own use
  std::map<Action, std::pair<size_t, size_t>> ranges_;  // of its own uses
  int64_t spare_bytes_ = 0;
  schedule::BucketPlan plan_;
  size_t next_ = 0;  // own uses, of the running action
  size_t end_ = 0;
  size_t passed_ = 0;  // of all uses
  size_t issued_ = 0;
  std::map<size_t, Gathering> gatherings_;  // these two by bucket
  std::map<size_t, Reduction> reductions_;
  std::vector<comm::Request> requests_;  // of the reductions
  std::optional<Scattering> scattering_;
};

}  // namespace headrace::runtime
