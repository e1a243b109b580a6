// Compiles a function of tensors or a torch::nn module, forward and backward.
#pragma once

#include <ATen/core/Tensor.h>

#include <concepts>
#include <memory>
#include <utility>
#include <vector>

#include "headrace/compile/callable.h"
#include "headrace/compile/options.h"
#include "headrace/compile/report.h"

namespace headrace {

/// What `compile` returns. Copies share their graphs, and may be called from several threads.
class Compiled {
 public:
  Compiled(detail::Callable callable, const CompileOptions& options);

  /// The tensors that the function returns, in order. In grad mode they are differentiable. Throws
  /// `CaptureError` if no graph can reproduce the function.
  std::vector<at::Tensor> forward(const std::vector<at::Tensor>& arguments) const;

  /// `forward`, for a function that returns one tensor.
  template <std::convertible_to<at::Tensor>... Arguments>
  at::Tensor operator()(const Arguments&... arguments) const {
    return only_output(forward({at::Tensor(arguments)...}));
  }

  /// The graphs, kernels and saved bytes of such a call, which it does not make.
  [[nodiscard]] CompileReport explain(const std::vector<at::Tensor>& arguments) const;

  /// Call after changing something that the function reads and a capture cannot watch, such as a
  /// variable that a lambda refers to.
  void recapture() const;

 private:
  static at::Tensor only_output(std::vector<at::Tensor> outputs);

  class Adapter;
  std::shared_ptr<Adapter> adapter_;
};

// Apart, because the layer's internals have a namespace of the function's name. Clang could not
// open that again if this one were inline.
namespace api {

/// `function` is a module holder, a shared pointer to a module, or anything that can be called
/// with tensors or with a vector of them. It returns a tensor, or tuples and vectors of them. A
/// module's parameters and buffers stay its own. Throws `ArgumentError` for bad options.
template <class Function>
Compiled compile(Function function, const CompileOptions& options = {}) {
  return {detail::erase_callable(std::move(function)), options};
}

}  // namespace api

using namespace api;

}  // namespace headrace
