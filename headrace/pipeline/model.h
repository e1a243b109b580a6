// Erases the types of a torch::nn module and its loss. It includes none of torch::nn, which its
// caller already has. Internal, though `Pipeline`'s constructor needs it in a header.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <functional>
#include <type_traits>
#include <utility>

#include "headrace/compile/callable.h"
#include "headrace/pipeline/sequential.h"

namespace headrace::detail {

struct Model : Callable {
  /// Empty if the model returns its own loss.
  std::function<Tensors(Tensors, const at::Tensor& target)> loss;
  /// For a Sequential: its layers, and the loss of their output.
  std::function<Chain()> chain;
  std::function<Tensors(const at::Tensor& output, const at::Tensor& target)> output_loss;
};

template <class Module, class Loss>
Model erase_types(Module module, Loss loss) {
  Model model{erase_module("Pipeline", module)};
  if constexpr (!std::is_null_pointer_v<Loss>) {
    model.loss = [module, loss](Tensors arguments, const at::Tensor& target) mutable {
      return call_forward("Pipeline", module, arguments,
                          [&](auto output) { return loss(output, target); });
    };
  }
  if constexpr (IsSequential<Module>) {
    model.chain = [module] { return chain_of(module); };
    if constexpr (!std::is_null_pointer_v<Loss>) {
      model.output_loss = [loss](const at::Tensor& output, const at::Tensor& target) mutable {
        Tensors flat;
        flatten(loss(at::Tensor(output), target), flat);
        return flat;
      };
    }
  }
  return model;
}

}  // namespace headrace::detail
