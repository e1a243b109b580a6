#include "headrace/dispatch/phantom.h"

#include <mutex>
#include <string>
#include <string_view>
#include <utility>

#include "headrace/dispatch/sharded.h"

namespace headrace::dispatch {
namespace {

constexpr std::string_view kNoData =
    "This tensor was made while Headrace captured the model. It has a shape, and no data until the "
    "call has succeeded.";

constexpr std::string_view kNotGathered =
    "This tensor is sharded over the replicas, and the running call has not gathered it.";

// A storage makes its extra metadata when it is first asked for, and threads may share a weight.
std::mutex asking_for_metadata;

void release_data(const c10::Storage& storage, std::string_view error) {
  const std::scoped_lock lock(asking_for_metadata);
  storage.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(
      std::string(error));
}

at::Tensor without_data(const TensorType& type, std::string_view error) {
  const int64_t bytes = (type.offset * type.item_bytes()) + type.extent_bytes();
  c10::Storage storage(c10::Storage::use_byte_size_t(), bytes, c10::DataPtr(nullptr, type.device));
  release_data(storage, error);
  return tensor_over(std::move(storage), type);
}

bool throws_on_read(const at::Tensor& tensor, std::string_view error) {
  const std::scoped_lock lock(asking_for_metadata);
  return tensor.has_storage() &&
         tensor.storage().unsafeGetStorageImpl()->get_extra_meta().custom_data_ptr_error_msg_ ==
             error;
}

}  // namespace

at::Tensor make_phantom(const TensorType& type) { return without_data(type, kNoData); }

void withhold_data(const c10::Storage& storage) { release_data(storage, kNoData); }

bool is_phantom(const at::Tensor& tensor) { return throws_on_read(tensor, kNoData); }

at::Tensor make_placeholder(const TensorType& type) { return without_data(type, kNotGathered); }

bool is_placeholder(const at::Tensor& tensor) {
  const Payload* payload = payload_of(tensor);
  return throws_on_read(payload != nullptr ? payload->memory() : tensor, kNotGathered);
}

bool is_phantom_read(const std::exception& error) {
  return std::string_view(error.what()).find(kNoData) != std::string_view::npos;
}

at::Tensor WeakTensor::lock() const { return at::Tensor(impl_.lock()); }

}  // namespace headrace::dispatch
