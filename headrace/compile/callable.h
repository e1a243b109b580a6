// Erases the type of a torch::nn module or a function of tensors. It includes none of torch::nn,
// which its caller already has. Internal, though `compile` and `Pipeline` need it in a header.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <sstream>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "headrace/base/error.h"

namespace headrace::graph {
struct Subject;
}  // namespace headrace::graph

namespace headrace::detail {

using Tensors = std::vector<at::Tensor>;
using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

inline constexpr size_t kMostArguments = 8;

struct Callable {
  std::function<NamedTensors()> parameters = [] { return NamedTensors(); };
  std::function<NamedTensors()> buffers = [] { return NamedTensors(); };
  /// Each module's training flag and printed options.
  std::function<std::string()> attributes = [] { return std::string(); };
  std::function<Tensors(Tensors)> forward;
};

/// A tied tensor stays under its first name.
NamedTensors without_repeats(NamedTensors tensors);

/// With its state as it is now, and nothing to run.
graph::Subject subject_of(const Callable& callable);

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
Tensors call_forward(std::string_view caller, Module& module, Tensors& arguments,
                     const Then& then) {
  if constexpr (sizeof...(Index) > 0 && requires { module->forward(arguments[Index]...); }) {
    if (arguments.size() == sizeof...(Index)) {
      Tensors flat;
      flatten(then(module->forward(arguments[Index]...)), flat);
      return flat;
    }
  }
  if constexpr (sizeof...(Index) < kMostArguments) {
    return call_forward<Index..., sizeof...(Index)>(caller, module, arguments, then);
  } else {
    fail<ArgumentError>(caller, ": the model's forward cannot be called with ",
                        counted(arguments.size(), "tensor"), ". It must take from 1 to ",
                        kMostArguments, ", and have defaults for its other parameters.");
  }
}

/// `caller` is a literal, for errors.
template <class Module>
Callable erase_module(std::string_view caller, Module module) {
  Callable model;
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
  model.forward = [caller, module](Tensors arguments) mutable {
    return call_forward(caller, module, arguments, [](auto output) { return output; });
  };
  return model;
}

/// Gives a function the `forward` of a module.
template <class Function>
struct Forwarder {
  template <class... Arguments>
  std::invoke_result_t<Function&, Arguments&...> forward(Arguments&... arguments) {
    return function(arguments...);
  }

  Function function;
};

template <class Function>
concept TakesVector = !std::is_invocable_v<Function&, at::Tensor&> &&
                      requires(Function function, Tensors tensors) { function(tensors); };

template <class Function>
Callable erase_callable(Function function) {
  if constexpr (requires { function->named_parameters(); }) {
    return erase_module("compile", std::move(function));
  } else {
    auto held = std::make_shared<Forwarder<Function>>(Forwarder<Function>{std::move(function)});
    return {.forward = [held](Tensors arguments) {
      if constexpr (TakesVector<Function>) {
        Tensors flat;
        flatten(held->function(arguments), flat);
        return flat;
      } else {
        return call_forward("compile", held, arguments, [](auto output) { return output; });
      }
    }};
  }
}

}  // namespace headrace::detail
