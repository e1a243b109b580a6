// A compiled function as one node to autograd: the tensors that it saves, and how its outputs link.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <string>
#include <vector>

namespace headrace::dispatch {

// What autograd needs to know of a compiled function: the tensors that it saves, and its aliases.

using Tensors = std::vector<at::Tensor>;

/// Takes a gradient per output, undefined where there is none, and returns one per input. Unless
/// the graph is retained, autograd has let go of `saved`.
using SavingBackward = std::function<Tensors(const Tensors& gradients, Tensors saved)>;

/// Makes `outputs` the results of a function of `inputs`. Autograd treats `saved` as it does any
/// operator's saved tensors: it checks their versions, and passes them through the user's hooks.
void attach_saving_backward(std::string name, const Tensors& inputs, const Tensors& outputs,
                            const Tensors& saved, SavingBackward backward);

/// A tensor over the same memory and with the same gradient, which is neither a leaf nor a view,
/// so that autograd lets it be written to.
at::Tensor writable_alias(const at::Tensor& tensor);

/// Whether `as_strided` on its base gives the same view with the same gradient. A custom function
/// or a hook on the way may change that.
bool is_strided_view(const at::Tensor& tensor);

/// Sets aside this thread's hooks for saved tensors, for as long as it lives.
class NoSavedTensorHooks {
 public:
  NoSavedTensorHooks();
  NoSavedTensorHooks(const NoSavedTensorHooks&) = delete;
  NoSavedTensorHooks& operator=(const NoSavedTensorHooks&) = delete;
  ~NoSavedTensorHooks() { restore_(); }

 private:
  std::function<void()> restore_;
};

// A compiled function is one node to autograd. If it computes one output from another, the
// gradient that flows between the two stays inside, where no hook and no autograd.grad sees it.

struct OutputLink {
  size_t output = 0;
  std::vector<size_t> sources;  // the outputs that it is computed from, with none in between
};

/// For the outputs of the original function: those at either end of a link, sources first.
std::vector<OutputLink> find_links(const std::vector<at::Tensor>& outputs,
                                   const std::vector<at::Tensor>& arguments);

/// For those of the compiled one. A backward pass then throws if it would show only a part of an
/// output's gradient.
void guard_links(const std::vector<at::Tensor>& outputs, const std::vector<OutputLink>& links);

}  // namespace headrace::dispatch
