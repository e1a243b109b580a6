#include "headrace/dispatch/sharded.h"

#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <utility>

#include "headrace/dispatch/keys.h"
#include "headrace/dispatch/nodes.h"
#include "headrace/dispatch/phantom.h"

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

at::Tensor assemble_like(const at::Tensor& like, const at::Tensor& local_shard) {
  const Payload* payload = payload_of(like);
  return payload != nullptr ? payload->distribution()->assemble(local_shard) : local_shard;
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

namespace {

class LayoutHook : public autograd::FunctionPreHook {
 public:
  LayoutHook(const at::Tensor& leaf, size_t index) : leaf_(leaf), index_(index) {}

  autograd::variable_list operator()(const autograd::variable_list& gradients) override {
    autograd::variable_list results = gradients;
    results[index_] = gradient_for(leaf_.lock(), gradients[index_]);
    return results;
  }

  [[nodiscard]] size_t index() const { return index_; }

 private:
  WeakTensor leaf_;
  size_t index_;
};

class PullbackNode : public autograd::Node {
 public:
  PullbackNode(const char* name, const at::Tensor& input, Pullback pullback)
      : Node(autograd::collect_next_edges(input)), name_(name), pullback_(std::move(pullback)) {}

  std::string name() const override { return name_; }

 protected:
  autograd::variable_list apply(autograd::variable_list&& gradients) override {
    return {gradients[0].defined() ? pullback_(gradients[0]) : at::Tensor()};
  }

 private:
  const char* name_;
  Pullback pullback_;
};

void add_layout_hook(std::vector<std::unique_ptr<autograd::FunctionPreHook>>& hooks,
                     const at::Tensor& leaf, size_t index) {
  const auto is_there = [&](const auto& hook) {
    const auto* ours = dynamic_cast<const LayoutHook*>(hook.get());
    return ours != nullptr && ours->index() == index;
  };
  if (std::ranges::any_of(hooks, is_there)) return;
  hooks.insert(hooks.begin(), std::make_unique<LayoutHook>(leaf, index));
}

}  // namespace

void keep_gradient_layout(const at::Tensor& tensor) {
  if (is_sharded(tensor)) {
    if (tensor.is_leaf()) add_layout_hook(autograd::impl::hooks(tensor), tensor, 0);
    return;
  }
  static std::mutex mutex;  // ranks that are threads may share a plain tensor
  const std::scoped_lock lock(mutex);
  if (tensor.is_leaf()) {
    add_layout_hook(autograd::impl::hooks(tensor), tensor, 0);
  } else {
    add_layout_hook(tensor.grad_fn()->tensor_pre_hooks(), {}, tensor.output_nr());
  }
}

bool keeps_gradient_layout(const at::Tensor& leaf) {
  return std::ranges::any_of(autograd::impl::hooks(leaf), [](const auto& hook) {
    return dynamic_cast<const LayoutHook*>(hook.get()) != nullptr;
  });
}

void attach_pullback(const char* name, const at::Tensor& input, const at::Tensor& output,
                     Pullback pullback, bool is_alias) {
  if (!c10::GradMode::is_enabled() || !input.requires_grad() || output.is_inference()) return;
  if (is_alias) {
    const at::Tensor base = input.is_view() ? at::Tensor(input._base()) : input;
    autograd::make_variable_differentiable_view(output, autograd::ViewInfo(base, nullptr, nullptr),
                                                std::nullopt, /*shared_view_info=*/false,
                                                autograd::CreationMeta::IN_CUSTOM_FUNCTION);
  }
  keep_gradient_layout(input);
  autograd::set_history(output, make_node<PullbackNode>(name, input, std::move(pullback)));
}

std::vector<at::Tensor> leaves_behind_sharding(const std::vector<at::Tensor>& tensors) {
  using Visit = std::pair<autograd::Node*, bool>;  // and whether a pullback led there
  std::vector<Visit> open;
  open.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) open.emplace_back(tensor.grad_fn().get(), false);
  std::set<Visit> seen;
  std::vector<at::Tensor> leaves;
  while (!open.empty()) {
    const auto [node, is_behind] = open.back();
    open.pop_back();
    if (node == nullptr || !seen.emplace(node, is_behind).second) continue;
    const auto* leaf = dynamic_cast<autograd::AccumulateGrad*>(node);
    if (leaf != nullptr && (is_behind || is_sharded(leaf->variable)))
      leaves.push_back(leaf->variable);
    const bool passes = is_behind || dynamic_cast<PullbackNode*>(node) != nullptr;
    for (const autograd::Edge& edge : node->next_edges())
      open.emplace_back(edge.function.get(), passes);
  }
  return leaves;
}

at::Tensor leaf_being_differentiated() {
  const auto node = autograd::get_current_node();
  if (!node || node->num_outputs() == 0) return {};
  const auto* leaf = dynamic_cast<autograd::AccumulateGrad*>(node->next_edge(0).function.get());
  return leaf != nullptr ? leaf->variable : at::Tensor();
}

}  // namespace headrace::dispatch
