// Sums gradients over the replicas, a bucket at a time, while the backward pass goes on.
#pragma once

#include <unordered_map>
#include <vector>

#include "headrace/comm/communicator.h"
#include "headrace/graph/graph.h"
#include "headrace/pipeline/gradients.h"

namespace headrace::pipeline {

/// One step's. A bucket is one buffer, in which its gradients are accumulated and then summed in
/// place. A gradient joins it once it has had the terms that were expected. That need only be a
/// guess: a later term stays in `gradients`, and so does a sparse gradient.
class Buckets {
 public:
  /// All replicas pass the same parameters, in the model's order.
  Buckets(const comm::Communicator& replicas, const graph::Tensors& parameters,
          Gradients& gradients);
  Buckets(const Buckets&) = delete;
  Buckets& operator=(const Buckets&) = delete;

  /// Before the first term.
  void expect_terms(const at::Tensor& tensor, int64_t count);
  /// On the rank's thread. It issues the all-reduces that are due, in their order.
  void note_term(const at::Tensor& tensor);
  /// Issues the rest and waits for all. Once one replica has begun, all must call it. If any has
  /// failed, the sums mean nothing.
  void finish();

  /// Adds the sums to the gradients.
  void hand_back();

 private:
  struct Member {
    at::Tensor parameter;
    size_t bucket = 0;
    int64_t awaited = 0;  // terms
    at::Tensor sum;       // in the bucket's buffer
    bool has_sum = false;
  };
  struct Bucket {
    std::vector<Member*> members;
    size_t awaited = 0;  // members
    at::Tensor buffer;
    at::Tensor counts;  // at its end: of the replicas that have each sum
  };

  void lay_out(Bucket& bucket);
  void take(Member& member);
  void issue(const Bucket& bucket);

  const comm::Communicator& replicas_;
  Gradients& gradients_;
  std::unordered_map<const void*, Member> members_;
  std::vector<Bucket> buckets_;          // in the order of the backward pass
  std::vector<comm::Request> requests_;  // of the first ones
};

}  // namespace headrace::pipeline
