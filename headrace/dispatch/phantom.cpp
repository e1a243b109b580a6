#include "headrace/dispatch/phantom.h"

#include <mutex>
#include <string>
#include <string_view>
#include <utility>

namespace headrace::dispatch {
namespace {

constexpr std::string_view kNoData =
    "This tensor was made while Headrace captured the model. It has a shape, and no data until the "
    "call has succeeded.";

// A storage makes its extra metadata when it is first asked for, and threads may share a weight.
std::mutex asking_for_metadata;

}  // namespace

at::Tensor make_phantom(const TensorType& type) {
  const int64_t bytes = (type.offset * type.item_bytes()) + type.extent_bytes();
  c10::Storage storage(c10::Storage::use_byte_size_t(), bytes, c10::DataPtr(nullptr, type.device));
  withhold_data(storage);
  return tensor_over(std::move(storage), type);
}

void withhold_data(const c10::Storage& storage) {
  const std::scoped_lock lock(asking_for_metadata);
  storage.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(
      std::string(kNoData));
}

bool is_phantom(const at::Tensor& tensor) {
  const std::scoped_lock lock(asking_for_metadata);
  return tensor.has_storage() &&
         tensor.storage().unsafeGetStorageImpl()->get_extra_meta().custom_data_ptr_error_msg_ ==
             kNoData;
}

bool is_phantom_read(const std::exception& error) {
  return std::string_view(error.what()).find(kNoData) != std::string_view::npos;
}

at::Tensor WeakTensor::lock() const { return at::Tensor(impl_.lock()); }

}  // namespace headrace::dispatch
