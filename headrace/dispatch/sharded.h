// Sharded tensors as PyTorch sees them: the whole tensor's shape, no storage, and a payload that is
// handed every operator below autograd.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "headrace/dispatch/interceptor.h"

namespace headrace::dispatch {

/// All of a sharded tensor but its values.
class Distribution {
 public:
  Distribution() = default;
  Distribution(const Distribution&) = delete;
  Distribution& operator=(const Distribution&) = delete;
  virtual ~Distribution() = default;

  /// The inverse of `shard_of`: a sharded tensor over the same memory. Differentiable.
  [[nodiscard]] virtual at::Tensor assemble(const at::Tensor& local_shard) const = 0;
  /// Equal for the same mesh, rank, shape, strides and layout.
  [[nodiscard]] virtual std::string key() const = 0;
  /// Equal for the same mesh and rank.
  [[nodiscard]] virtual const void* mesh() const = 0;
  /// One number from the first rank's default generator. All ranks of the mesh call it together.
  [[nodiscard]] virtual uint64_t draw_seed() const = 0;
  /// The mesh's next collective fails unless all its ranks have passed the same values here.
  virtual void expect_replicated(const at::Tensor& plain) const = 0;
};

/// It is a tensor's backend metadata, which `detach`, `.data` and `set_data` carry along. So a
/// plain parameter can become sharded and stay the same object. `tensor` is always one that holds
/// it.
class Payload : public c10::BackendMeta {
 public:
  /// In place of the kernel of an operator with this among its arguments.
  virtual void call(const Operator& op, Stack& stack) const = 0;

  [[nodiscard]] virtual std::shared_ptr<const Distribution> distribution() const = 0;
  [[nodiscard]] virtual at::Tensor local_shard(const at::Tensor& tensor) const = 0;
  [[nodiscard]] virtual at::Tensor gather(const at::Tensor& tensor) const = 0;
  /// A plain or sharded gradient in this layout, with nothing pending.
  [[nodiscard]] virtual at::Tensor lay_out(const at::Tensor& gradient) const = 0;
  /// False for a view whose elements are fetched from other ranks when it is read.
  [[nodiscard]] virtual bool holds_elements() const = 0;
  /// This rank's memory behind the tensor and all its views.
  [[nodiscard]] virtual const at::Tensor& memory() const = 0;
};

struct Geometry {
  c10::IntArrayRef sizes;
  c10::IntArrayRef strides;
  int64_t offset = 0;
};

/// Call before the first sharded tensor is made, and again to cover operators defined since.
void intercept_sharded_tensors();

/// A view passes its `base`, and is then an inference tensor only if that is one.
at::Tensor make_sharded(c10::intrusive_ptr<Payload> payload, const Geometry& geometry,
                        caffe2::TypeMeta dtype, c10::Device device, const at::Tensor& base = {});

/// Gives `tensor` the payload and geometry of the sharded `source`, and keeps its history.
void take_over(const at::Tensor& tensor, const at::Tensor& source);

/// Null for a plain or undefined tensor.
Payload* payload_of(const at::Tensor& tensor);

/// That of the first sharded tensor among these values and their lists, or null.
Payload* first_payload(c10::ArrayRef<c10::IValue> values);

inline bool is_sharded(const at::Tensor& tensor) { return payload_of(tensor) != nullptr; }

/// Whether it is a sharded leaf that holds its elements, as a parameter is.
inline bool has_own_shard(const at::Tensor& tensor) {
  const Payload* payload = payload_of(tensor);
  return payload != nullptr && payload->holds_elements() && tensor.is_leaf();
}

/// This rank's shard of a sharded tensor, over the same memory, and any other tensor itself. Its
/// gradient is this rank's shard of the whole's.
at::Tensor shard_of(const at::Tensor& tensor);

/// The inverse of that: sharded as `like` is, or else `local_shard` itself.
at::Tensor assemble_like(const at::Tensor& like, const at::Tensor& local_shard);

/// A plain copy of all of a sharded tensor, and any other tensor itself. Differentiable.
at::Tensor whole_of(const at::Tensor& tensor);

/// The gradient as `tensor` keeps it: plain for a plain or undefined one, and else in its layout.
at::Tensor gradient_for(const at::Tensor& tensor, const at::Tensor& gradient);

/// Operators are still recorded, but autograd and autocast do not see them.
class BelowAutograd {
 public:
  BelowAutograd()
      : keys_(c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset) {}

 private:
  c10::impl::ExcludeDispatchKeyGuard keys_;
};

/// Whether the operator takes a shard from one layout to another. Its kernel for the meta device
/// gives its shapes.
bool is_move(const Operator& op);

/// Whether it is a move that waits for other ranks.
bool is_collective(const Operator& op);

/// What carries out a move, in the capsule that is its operator's last argument.
class AsyncCollective : public torch::CustomClassHolder {
 public:
  /// The new shard is in `result` once the returned function has been called, which must come
  /// before the next start. `result` is dense, and may be `shard` itself.
  [[nodiscard]] virtual std::function<void()> start(const at::Tensor& shard,
                                                    const at::Tensor& result) const = 0;
};

inline const AsyncCollective& collective_of(const c10::IValue& capsule) {
  return *static_cast<const AsyncCollective*>(capsule.toCapsule().get());
}

/// While it lives, lists the meshes on which this thread records random operators. The graph's seed
/// must be the same on all their ranks.
class RandomMeshes {
 public:
  RandomMeshes();
  RandomMeshes(const RandomMeshes&) = delete;
  RandomMeshes& operator=(const RandomMeshes&) = delete;
  ~RandomMeshes();

  static void note(std::shared_ptr<const Distribution> distribution);

  /// One for each mesh.
  std::vector<std::shared_ptr<const Distribution>> found;

 private:
  RandomMeshes* outer_;
};

// What autograd must know of sharded tensors: where a gradient changes its layout.

/// From now on, the gradient of a leaf or a plain tensor passes through `gradient_for`, ahead of
/// any hook of the user's. Does nothing for other tensors.
void keep_gradient_layout(const at::Tensor& tensor);
/// Whether a leaf has the hook that this adds.
bool keeps_gradient_layout(const at::Tensor& leaf);

using Pullback = std::function<at::Tensor(const at::Tensor& gradient)>;

/// If autograd is following `input`, makes `output` a linear function of it, which saves nothing.
/// `name` is a literal. For an output that `is_alias`, autograd then refuses writes that it could
/// not follow.
void attach_pullback(const char* name, const at::Tensor& input, const at::Tensor& output,
                     Pullback pullback, bool is_alias = false);

/// The leaves whose gradients come from these tensors by way of a sharded one that is a leaf, or of
/// a pullback.
std::vector<at::Tensor> leaves_behind_sharding(const std::vector<at::Tensor>& tensors);

/// The leaf that gets the first gradient of the backward node that this thread is running, if any.
at::Tensor leaf_being_differentiated();

}  // namespace headrace::dispatch
