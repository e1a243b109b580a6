// The few things Headrace asks of autograd, kept here because its headers are slow to compile.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace headrace::dispatch {

using Tensors = std::vector<at::Tensor>;

/// The gradient of each input, undefined where it is unused. The inputs' own hooks stay silent:
/// they are due once, for the whole batch.
Tensors differentiate(const Tensors& outputs, const Tensors& cotangents, const Tensors& inputs);

/// The same by a whole `backward()`, inside which the graph's own code may run other ones.
Tensors differentiate_nested(const Tensors& outputs, const Tensors& cotangents,
                             const Tensors& inputs);

struct GraphOutline {
  std::vector<int64_t> shape;  // equal for graphs of the same nodes and edges
  bool has_user_code = false;  // a hook or a custom function
};

/// Of the graph behind `roots`. The two functions number its leaves, and its other nodes by their
/// sequence numbers.
GraphOutline outline_graph(const Tensors& roots,
                           c10::function_ref<int64_t(const at::Tensor&)> number_leaf,
                           c10::function_ref<int64_t(uint64_t)> number_node);

/// Whether this thread is in the backward pass of one of PyTorch's own operators, with no hook.
bool runs_own_formula();

/// Lets go of the tensor's history, if it has one. A backward pass that reaches it then throws.
void cut_history(const at::Tensor& tensor, const std::string& message);

/// While it lives, this thread's backward passes stay on it, where autograd would give each device
/// a thread.
class SingleThreaded {
 public:
  SingleThreaded();
  SingleThreaded(const SingleThreaded&) = delete;
  SingleThreaded& operator=(const SingleThreaded&) = delete;
  ~SingleThreaded();

 private:
  bool was_enabled_;
};

/// `torch.autograd.backward`.
void backpropagate(const Tensors& tensors, const Tensors& gradients);

/// Whether a gradient must reach this tensor through autograd, not by a write to `.grad`: it is
/// no leaf, or has hooks.
/// A gradient that `is_laid_out` as a sharded tensor needs no hook for that.
bool needs_autograd(const at::Tensor& tensor, bool is_laid_out = false);

/// The number of the backward node that this thread is running, if any.
std::optional<uint64_t> running_backward_node();
/// The leaf to whose `.grad` that node adds, or an undefined tensor.
at::Tensor running_accumulation();

/// Whether the backward pass that this thread is running was asked to retain its graph.
bool is_retaining_graph();

/// The writes that autograd has counted. It counts none for an inference tensor.
inline int64_t version_of(const at::Tensor& tensor) {
  return tensor.is_inference() ? 0 : tensor._version();
}

/// Makes autograd treat the tensor as changed in place.
void mark_written(const at::Tensor& tensor);

/// For a leaf that has changed its device, which the node that writes its `.grad` remembers.
void forget_accumulator(const at::Tensor& leaf);

/// Takes a gradient per output, undefined where there is none, and returns one per input.
using BackwardFunction = std::function<Tensors(const Tensors&)>;

/// Makes `outputs` the results of a function of `inputs`. Autograd drops `backward` after one
/// use, unless asked to retain the graph, and throws if an input has been changed in place.
void attach_backward(std::string name, const Tensors& inputs, const Tensors& outputs,
                     BackwardFunction backward);

/// Sets aside the `.grad` and the hooks of distinct leaves that require grad, and puts them back
/// when it goes. What a nested `backward()` writes to `.grad` meanwhile can be read before that.
class GradientShelter {
 public:
  explicit GradientShelter(const Tensors& weights);
  GradientShelter(const GradientShelter&) = delete;
  GradientShelter& operator=(const GradientShelter&) = delete;
  ~GradientShelter();

  /// Whether one has got a hook meanwhile, which would be lost.
  [[nodiscard]] bool has_new_hooks() const;

 private:
  struct Entry;
  std::vector<Entry> entries_;
};

}  // namespace headrace::dispatch
