// Takes back what eager layers have done to tensors and generators that outlive a call, unless that
// call is committed.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <mutex>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "headrace/dispatch/phantom.h"

namespace headrace::pipeline {

/// Any thread may use it.
class Rollback {
 public:
  Rollback() = default;
  Rollback(const Rollback&) = delete;
  Rollback& operator=(const Rollback&) = delete;
  ~Rollback();

  // These three before the change:

  /// All of its storage, for as long as that lives.
  void save(const at::Tensor& tensor);
  void save(const at::Generator& generator);
  /// Returns false for one of `sheltered`, whose `.grad` is the call's own meanwhile.
  bool save_gradient(const at::Tensor& leaf);

  [[nodiscard]] bool has_saved(const void* storage) const;
  void commit();

  std::unordered_set<const void*> sheltered;

 private:
  using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

  mutable std::mutex mutex_;
  std::unordered_map<const void*, std::pair<WeakStorage, at::Tensor>> storages_;  // with a copy
  std::unordered_map<const void*, std::pair<at::Generator, at::Tensor>> generators_;
  std::unordered_map<const void*, std::pair<dispatch::WeakTensor, at::Tensor>> gradients_;
};

}  // namespace headrace::pipeline
