// Sums gradients over the replicas, a bucket at a time, while the backward pass goes on.
#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <vector>

#include "headrace/comm/peers.h"
#include "headrace/comm/streams.h"
#include "headrace/graph/graph.h"
#include "headrace/pipeline/gradients.h"

namespace headrace::pipeline {

/// One step's. A gradient joins its bucket once it has had the terms that were expected. That need
/// only be a guess: a later term stays in `gradients`, and so does a sparse gradient.
class Buckets {
 public:
  /// All replicas pass the same parameters, in the model's order.
  Buckets(comm::Peers& replicas, const graph::Tensors& parameters, Gradients& gradients);
  Buckets(const Buckets&) = delete;
  Buckets& operator=(const Buckets&) = delete;
  ~Buckets();

  /// Before `start`.
  void expect_terms(const at::Tensor& tensor, int64_t count);
  /// All replicas call this and then `finish`, whatever happens between the two.
  void start(const comm::Streams& streams);
  /// On the thread that has added the term.
  void note_term(const at::Tensor& tensor);
  /// If any replica `has_failed`, the sums mean nothing.
  void finish(bool has_failed);

  /// Adds the sums to the gradients.
  void hand_back();

 private:
  struct Member {
    at::Tensor parameter;
    size_t bucket = 0;
    int64_t awaited = 0;  // terms
    at::Tensor sum;
  };
  struct Bucket {
    std::vector<Member*> members;
    size_t awaited = 0;  // members
  };

  void take(Member& member);
  void reduce_all();
  bool reduce(const Bucket& bucket, bool has_failed);

  comm::Peers& replicas_;
  Gradients& gradients_;
  std::unordered_map<const void*, Member> members_;
  std::vector<Bucket> buckets_;  // in the order of the backward pass
  std::mutex mutex_;
  std::condition_variable changed_;
  bool has_failed_ = false;
  std::thread reducer_;
};

}  // namespace headrace::pipeline
