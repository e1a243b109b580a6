// Erases the types of a torch::nn module and its loss. It includes none of torch::nn, which its
// caller already has. Internal, though `Pipeline`'s constructor needs it in a header.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <functional>
#include <sstream>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "headrace/base/error.h"
#include "headrace/pipeline/sequential.h"

namespace headrace::detail {

struct Model {
  std::function<NamedTensors()> parameters;
  std::function<NamedTensors()> buffers;
  /// Each module's training flag and printed options.
  std::function<std::string()> attributes;
  std::function<Tensors(Tensors)> forward;
  /// Empty if the model returns its own loss.
  std::function<Tensors(Tensors, const at::Tensor& target)> loss;
  /// For a Sequential: its layers, and the loss of their output.
  std::function<Chain()> chain;
  std::function<Tensors(const at::Tensor& output, const at::Tensor& target)> output_loss;
};

/// A tensor, a count, or tuples and vectors of them.
template <class Value>
void flatten(const Value& value, Tensors& flat) {
  if constexpr (std::is_convertible_v<Value, at::Tensor>) {
    if (value.defined()) flat.push_back(value);
  } else if constexpr (std::is_arithmetic_v<Value>) {
    flat.push_back(flat.at(0).new_full({}, value, at::dtype(c10::kDouble)));
  } else if constexpr (requires { typename std::tuple_size<Value>::type; }) {
    std::apply([&](const auto&... items) { (flatten(items, flat), ...); }, value);
  } else {
    for (const auto& item : value) flatten(item, flat);
  }
}

/// Calls `forward` with as many arguments as there are, and flattens `then` of its result.
template <size_t... Index, class Module, class Then>
Tensors call_forward(Module& module, Tensors& arguments, const Then& then) {
  if constexpr (sizeof...(Index) > 0 && requires { module->forward(arguments[Index]...); }) {
    if (arguments.size() == sizeof...(Index)) {
      Tensors flat;
      flatten(then(module->forward(arguments[Index]...)), flat);
      return flat;
    }
  }
  if constexpr (sizeof...(Index) < kMostArguments) {
    return call_forward<Index..., sizeof...(Index)>(module, arguments, then);
  } else {
    fail<ArgumentError>("Pipeline: the model's forward cannot be called with ",
                        counted(arguments.size(), "tensor"), ". It must take from 1 to ",
                        kMostArguments, ", and have defaults for its other parameters.");
  }
}

template <class Module, class Loss>
Model erase_types(Module module, Loss loss) {
  Model model;
  model.parameters = [module] { return module->named_parameters().pairs(); };
  model.buffers = [module] { return module->named_buffers().pairs(); };
  model.attributes = [module] {
    std::ostringstream text;
    text << module->is_training();
    for (const auto& child : module->modules(/*include_self=*/false)) {
      child->pretty_print(text << child->is_training());
    }
    return text.str();
  };
  model.forward = [module](Tensors arguments) mutable {
    return call_forward(module, arguments, [](auto output) { return output; });
  };
  if constexpr (!std::is_null_pointer_v<Loss>) {
    model.loss = [module, loss](Tensors arguments, const at::Tensor& target) mutable {
      return call_forward(module, arguments, [&](auto output) { return loss(output, target); });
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
