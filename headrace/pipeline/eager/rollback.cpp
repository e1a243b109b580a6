#include "headrace/pipeline/eager/rollback.h"

#include <c10/core/InferenceMode.h>

#include "headrace/dispatch/interceptor.h"
#include "headrace/dispatch/phantom.h"
#include "headrace/dispatch/tensor_type.h"

namespace headrace::pipeline {

Rollback::~Rollback() {
  const dispatch::Bypass bypass;
  const c10::InferenceMode any_tensor;
  for (auto& [storage, saved] : storages_) saved.first.copy_(saved.second);
  for (auto& [identity, saved] : generators_) {
    const std::scoped_lock lock(saved.first.mutex());
    saved.first.set_state(saved.second);
  }
}

void Rollback::save(const at::Tensor& tensor) {
  const std::scoped_lock lock(mutex_);
  if (!tensor.defined() || has_saved(dispatch::memory_of(tensor))) return;
  const dispatch::Bypass bypass;
  const c10::Storage& storage = tensor.storage();
  const at::Tensor bytes = dispatch::tensor_over(
      storage, dispatch::TensorType::contiguous({static_cast<int64_t>(storage.nbytes())},
                                                c10::kByte, tensor.device()));
  storages_.try_emplace(dispatch::memory_of(tensor), bytes, bytes.clone());
}

void Rollback::save(const at::Generator& generator) {
  const std::scoped_lock lock(mutex_);
  const dispatch::Bypass bypass;
  generators_.try_emplace(generator.unsafeGetGeneratorImpl(), generator, generator.get_state());
}

void Rollback::commit() {
  storages_.clear();
  generators_.clear();
}

}  // namespace headrace::pipeline
