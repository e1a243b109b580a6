#include "headrace/pipeline/eager/rollback.h"

#include <c10/core/InferenceMode.h>

#include "headrace/dispatch/interceptor.h"
#include "headrace/dispatch/tensor_type.h"

namespace headrace::pipeline {
namespace {

at::Tensor all_bytes_of(const c10::Storage& storage) {
  return dispatch::tensor_over(
      storage, dispatch::TensorType::contiguous({static_cast<int64_t>(storage.nbytes())},
                                                c10::kByte, storage.device()));
}

}  // namespace

Rollback::~Rollback() {
  const dispatch::Bypass bypass;
  const c10::InferenceMode any_tensor;
  for (const auto& [address, saved] : storages_) {
    const c10::Storage storage(saved.first.lock());
    const int64_t bytes = saved.second.numel();
    if (storage && std::cmp_greater_equal(storage.nbytes(), bytes))
      all_bytes_of(storage).slice(0, 0, bytes).copy_(saved.second);
  }
  for (auto& [identity, saved] : generators_) {
    const std::scoped_lock lock(saved.first.mutex());
    saved.first.set_state(saved.second);
  }
  for (const auto& [identity, saved] : gradients_) {
    if (const at::Tensor leaf = saved.first.lock(); leaf.defined())
      leaf.mutable_grad() = saved.second;
  }
}

void Rollback::save(const at::Tensor& tensor) {
  const std::scoped_lock lock(mutex_);
  if (!tensor.defined() || storages_.contains(dispatch::memory_of(tensor))) return;
  std::erase_if(storages_, [](const auto& entry) { return entry.second.first.expired(); });
  const dispatch::Bypass bypass;
  storages_.try_emplace(dispatch::memory_of(tensor), tensor.storage().getWeakStorageImpl(),
                        all_bytes_of(tensor.storage()).clone());
}

void Rollback::save(const at::Generator& generator) {
  const std::scoped_lock lock(mutex_);
  const dispatch::Bypass bypass;
  generators_.try_emplace(generator.unsafeGetGeneratorImpl(), generator, generator.get_state());
}

bool Rollback::save_gradient(const at::Tensor& leaf) {
  if (sheltered.contains(leaf.unsafeGetTensorImpl())) return false;
  const std::scoped_lock lock(mutex_);
  gradients_.try_emplace(leaf.unsafeGetTensorImpl(), dispatch::WeakTensor(leaf), leaf.grad());
  return true;
}

bool Rollback::has_saved(const void* storage) const {
  const std::scoped_lock lock(mutex_);
  return storages_.contains(storage);
}

void Rollback::commit() {
  storages_.clear();
  generators_.clear();
  gradients_.clear();
}

}  // namespace headrace::pipeline
