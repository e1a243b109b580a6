// Where stashed tensors wait to be popped.
#pragma once

#include <map>

#include "headrace/pipeline/skip.h"

namespace headrace::pipeline {

/// The thread's current one for as long as it lives.
class Stash {
 public:
  Stash();
  Stash(const Stash&) = delete;
  Stash& operator=(const Stash&) = delete;
  ~Stash();

  /// A thread has one of its own for models that run outside a pipeline.
  static Stash& current();

  void put(const SkipName& skip, at::Tensor tensor);
  /// Throws `SkipError` if nothing was put.
  at::Tensor take(const SkipName& skip);

 private:
  Stash* outer_;
  std::map<SkipName, at::Tensor> tensors_;
};

}  // namespace headrace::pipeline
