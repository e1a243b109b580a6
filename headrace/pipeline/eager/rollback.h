// Takes back what eager layers have done to tensors and generators that outlive a call, unless that
// call is committed.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <mutex>
#include <unordered_map>
#include <utility>

namespace headrace::pipeline {

/// Any thread may use it.
class Rollback {
 public:
  Rollback() = default;
  Rollback(const Rollback&) = delete;
  Rollback& operator=(const Rollback&) = delete;
  ~Rollback();

  /// Both before the change. The first saves all of the tensor's storage.
  void save(const at::Tensor& tensor);
  void save(const at::Generator& generator);

  [[nodiscard]] bool has_saved(const void* storage) const { return storages_.contains(storage); }
  void commit();

 private:
  std::mutex mutex_;
  std::unordered_map<const void*, std::pair<at::Tensor, at::Tensor>> storages_;  // with a copy
  std::unordered_map<const void*, std::pair<at::Generator, at::Tensor>> generators_;
};

}  // namespace headrace::pipeline
