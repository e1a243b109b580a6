// Lets an eager stage use weights and buffers that live on another stage's device: each operator
// that it calls is given a copy in their place.
#pragma once

#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "headrace/dispatch/interceptor.h"
#include "headrace/pipeline/eager/planner.h"
#include "headrace/pipeline/gradients.h"
#include "headrace/pipeline/placement.h"

namespace headrace::pipeline {

/// Each tensor lives with the first layer that holds it, and the loss's own with the last.
Homes homes_of(const graph::Subject& subject, const detail::Chain& chain,
               const EagerLayout& layout);

/// One stage's, for one call. A copy is made when it is first read.
class Replicas {
 public:
  Replicas(const graph::Subject& subject, c10::Device device);

  void substitute(dispatch::Stack& arguments) {
    if (!entries_.empty()) substitute_all(arguments);
  }
  /// The tensor itself unless it is a copy.
  [[nodiscard]] const at::Tensor& original_of(const at::Tensor& tensor) const;

  /// Hands on what a nested `backward()` has left in the copies' `.grad`.
  void collect(Gradients& gradients, int stage, int rank) const;
  /// Throws `Error` if a tensor or its copy has been written to.
  void check_unwritten() const;

 private:
  struct Entry {
    std::string name;
    at::Tensor original;
    bool is_buffer = false;
    int64_t version = 0;
    at::Tensor copy;
  };

  void substitute_all(dispatch::Stack& arguments);

  c10::Device device_;
  std::unordered_map<const void*, Entry> entries_;         // by original
  std::unordered_map<const void*, at::Tensor> originals_;  // by copy
};

}  // namespace headrace::pipeline
