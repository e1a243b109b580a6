#include "headrace/dispatch/sharded.h"

#include <algorithm>
#include <utility>

#include "headrace/dispatch/keys.h"

namespace headrace::dispatch {
namespace {

constexpr const char* kNoStorage =
    "A sharded tensor has no memory of its own to read or save. Use full_tensor or to_local.";

// Only a subclass may decide for itself whether it is an inference tensor.
class ShardedImpl final : public c10::TensorImpl {
 public:
  ShardedImpl(caffe2::TypeMeta dtype, c10::Device device, const at::Tensor& base)
      : TensorImpl(c10::DispatchKeySet(c10::computeDispatchKey(std::nullopt, c10::kStrided, device))
                       .add(kKernelKey),
                   dtype, device) {
    release_storage_and_set_meta_custom_data_ptr_error_msg_(kNoStorage);
    if (!base.defined() || base.is_inference() == is_inference()) return;
    key_set_ = base.key_set();
    version_counter_ = is_inference() ? c10::VariableVersion(c10::VariableVersion::DISABLED)
                                      : c10::VariableVersion(0);
  }
};

RandomMeshes*& innermost_listing() {
  thread_local RandomMeshes* listing = nullptr;
  return listing;
}

}  // namespace

void intercept_sharded_tensors() { register_kernels(); }

at::Tensor make_sharded(c10::intrusive_ptr<Payload> payload, const Geometry& geometry,
                        caffe2::TypeMeta dtype, c10::Device device, const at::Tensor& base) {
  at::Tensor tensor = at::detail::make_tensor<ShardedImpl>(dtype, device, base);
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  impl.set_sizes_and_strides(geometry.sizes, geometry.strides, geometry.offset);
  impl.set_backend_meta(std::move(payload));
  return tensor;
}

void take_over(const at::Tensor& tensor, const at::Tensor& source) {
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  impl.set_sizes_and_strides(source.sizes(), source.strides(), source.storage_offset());
  impl.set_backend_meta(source.unsafeGetTensorImpl()->get_backend_meta_intrusive_ptr());
}

Payload* payload_of(const at::Tensor& tensor) {
  if (!tensor.key_set().has(kKernelKey)) return nullptr;
  return static_cast<Payload*>(tensor.unsafeGetTensorImpl()->get_backend_meta());
}

Payload* first_payload(c10::ArrayRef<c10::IValue> values) {
  for (const c10::IValue& value : values) {
    Payload* payload = nullptr;
    if (value.isTensor()) payload = payload_of(value.toTensor());
    if (value.isList()) payload = first_payload(value.toListRef());
    if (payload != nullptr) return payload;
  }
  return nullptr;
}

at::Tensor shard_of(const at::Tensor& tensor) {
  const Payload* payload = payload_of(tensor);
  return payload != nullptr ? payload->local_shard(tensor) : tensor;
}

at::Tensor whole_of(const at::Tensor& tensor) {
  const Payload* payload = payload_of(tensor);
  return payload != nullptr ? payload->gather(tensor) : tensor;
}

at::Tensor gradient_for(const at::Tensor& tensor, const at::Tensor& gradient) {
  if (!gradient.defined()) return gradient;
  if (const Payload* payload = payload_of(tensor)) return payload->lay_out(gradient);
  const Payload* payload = payload_of(gradient);
  return payload != nullptr ? payload->gather(gradient) : gradient;
}

bool is_move(const Operator& op) {
  return is_collective(op) || op.schema().name() == "headrace::take";
}

bool is_collective(const Operator& op) {
  return op.schema().name().starts_with("headrace_collectives::");
}

RandomMeshes::RandomMeshes() : outer_(std::exchange(innermost_listing(), this)) {}

RandomMeshes::~RandomMeshes() { innermost_listing() = outer_; }

void RandomMeshes::note(std::shared_ptr<const Distribution> distribution) {
  RandomMeshes* listing = innermost_listing();
  const auto is_same = [&](const auto& each) { return each->mesh() == distribution->mesh(); };
  if (listing == nullptr || std::ranges::any_of(listing->found, is_same)) return;
  listing->found.push_back(std::move(distribution));
}

}  // namespace headrace::dispatch
