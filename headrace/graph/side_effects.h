// What a model does besides computing its outputs: each effect is reproduced, undone or refused.
#pragma once

#include <string>
#include <vector>

#include "headrace/graph/capture.h"
#include "headrace/graph/memory.h"

namespace headrace::graph {

/// Undoes, when it goes, what the dispatcher does not see being done to the model's own tensors:
/// `.data = ...`, a change of shape, a buffer drawn into autograd.
class StateKeeper {
 public:
  explicit StateKeeper(const std::vector<NamedTensor>& state);
  StateKeeper(const StateKeeper&) = delete;
  StateKeeper& operator=(const StateKeeper&) = delete;
  ~StateKeeper();

  /// Records each `.data = ...` so far, and each entry that `result` says was replaced, as an
  /// update of the tensor's own memory.
  void record_replacements(const Result& result, Memory& memory) const;

 private:
  struct Entry {
    const NamedTensor* state;
    at::Tensor data;
    bool was_leaf;
  };
  const std::vector<NamedTensor>& state_;
  std::vector<Entry> entries_;
};

/// For micro-batches that are batches of their own: decides which updates are chained. Returns why
/// several such micro-batches cannot run at once, or nothing.
std::string classify_updates(Capture& capture);

}  // namespace headrace::graph
