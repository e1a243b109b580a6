#include "headrace/dispatch/withholding.h"

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <cstring>
#include <memory>
#include <utility>

#include "headrace/dispatch/sharded.h"
#include "headrace/dispatch/tensor_type.h"

namespace headrace::dispatch {
namespace {

// The empty storage owns the data that it stands for.
void delete_original(void* original) {
  const std::unique_ptr<at::Tensor> owned(static_cast<at::Tensor*>(original));
}

const at::Tensor* original_of(const at::Tensor& tensor) {
  const Payload* payload = payload_of(tensor);
  const at::Tensor memory = payload != nullptr ? payload->memory() : tensor;
  if (!memory.has_storage()) return nullptr;
  return memory.storage()
      .unsafeGetStorageImpl()
      ->_mutable_data_ptr_no_checks()
      .cast_context<at::Tensor>(&delete_original);
}

// `numpy()` fixes the size of a storage. One over memory from elsewhere has no allocator.
bool may_have_array(c10::StorageImpl& storage) {
  return storage.device().is_cpu() && !storage.resizable() && storage.allocator() != nullptr &&
         storage.allocator()->is_simple_data_ptr(storage._mutable_data_ptr_no_checks());
}

}  // namespace

void withhold(const at::Tensor& tensor, const std::string& error) {
  const c10::InferenceMode same_kind(tensor.is_inference());
  const c10::NoGradGuard no_grad;
  const at::Tensor local_shard = shard_of(tensor);
  if (!is_plain(local_shard) || local_shard.is_meta() || is_withheld(tensor)) return;
  const TensorType type = TensorType::of(local_shard).at_offset(0);
  const c10::Storage storage(c10::Storage::use_byte_size_t(), type.extent_bytes(),
                             c10::DataPtr(nullptr, type.device));
  c10::StorageImpl& empty = *storage.unsafeGetStorageImpl();
  empty.release_data_and_set_meta_custom_data_ptr_error_msg_(error);
  empty._mutable_data_ptr_no_checks() = {
      nullptr, std::make_unique<at::Tensor>(tensor.variable_data()).release(), &delete_original,
      type.device};
  tensor.set_data(assemble_like(tensor, tensor_over(storage, type)));
}

void withdraw(c10::StorageImpl& storage, const std::string& error) {
  constexpr int kNotANumber = 0xFF;  // in each byte of any float
  if (may_have_array(storage))
    std::memset(storage._mutable_data_ptr_no_checks().get(), kNotANumber, storage.nbytes());
  storage.release_data_and_set_meta_custom_data_ptr_error_msg_(error);
}

void withdraw_from_aliases(std::span<const at::Tensor> tensors, const std::string& error) {
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): the tensors get another below
  const c10::Storage shared = tensors[0].storage();
  const bool copies = may_have_array(*shared.unsafeGetStorageImpl());
  const c10::Storage own(c10::Storage::use_byte_size_t(), shared.nbytes(),
                         copies ? shared.allocator()->clone(shared.data(), shared.nbytes())
                                : shared.set_data_ptr({nullptr, shared.device()}),
                         shared.allocator(), copies || shared.resizable());
  for (const at::Tensor& tensor : tensors) rebind(tensor, own, TensorType::of(tensor));
  withdraw(*shared.unsafeGetStorageImpl(), error);
}

bool is_withheld(const at::Tensor& tensor) { return original_of(tensor) != nullptr; }

void give_back(const at::Tensor& tensor) {
  if (const at::Tensor* original = original_of(tensor)) tensor.set_data(at::Tensor(*original));
}

}  // namespace headrace::dispatch
