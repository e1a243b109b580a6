// How an eager stage reaches weights and buffers that live in other processes or on other devices.
#pragma once

#include <memory>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "headrace/dispatch/interceptor.h"
#include "headrace/pipeline/eager/planner.h"
#include "headrace/pipeline/placement.h"
#include "headrace/runtime/coordinator.h"
#include "headrace/runtime/gradients.h"
#include "headrace/runtime/holdings.h"

namespace headrace::pipeline {

// What eager stages may do with parameters, where other processes hold some of them.

/// For one call.
class ParameterAccess {
 public:
  ParameterAccess(const graph::Subject& subject, const runtime::Coordinator& coordinator,
                  const runtime::Holdings& holdings);

  /// Throws if an operator's arguments read what only other processes hold.
  void check_reads(const dispatch::Stack& arguments) const;
  /// Throws if a parameter of which they have copies has been written to since.
  void check_unwritten() const;

 private:
  std::unordered_map<const void*, std::string> absent_;         // names, by storage
  std::vector<std::pair<graph::NamedTensor, int64_t>> shared_;  // with their versions
};

// Lets an eager stage use weights and buffers that live on another stage's device: each operator
// that it calls is given a copy in their place.

/// Each tensor lives with the first layer that holds it, and the loss's own with the last.
runtime::Homes homes_of(const graph::Subject& subject, const detail::Chain& chain,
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
  void collect(runtime::Gradients& gradients, int stage, int rank) const;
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
