#include "headrace/pipeline/stash.h"

#include <utility>

namespace headrace::pipeline {
namespace {

thread_local Stash* innermost_stash = nullptr;

}  // namespace

Stash::Stash() : outer_(std::exchange(innermost_stash, this)) {}

Stash::~Stash() { innermost_stash = outer_; }

Stash& Stash::current() {
  if (innermost_stash == nullptr) {
    thread_local Stash outermost;
    innermost_stash = &outermost;
  }
  return *innermost_stash;
}

void Stash::put(const SkipName& skip, at::Tensor tensor) { tensors_[skip] = std::move(tensor); }

at::Tensor Stash::take(const SkipName& skip) {
  const auto entry = tensors_.extract(skip);
  if (!entry) {
    fail<SkipError>("'", skip.name, "' has not been stashed. An earlier layer must stash it on ",
                    "every branch, in the same namespace.");
  }
  return std::move(entry.mapped());
}

}  // namespace headrace::pipeline
