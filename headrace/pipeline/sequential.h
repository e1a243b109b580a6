// Erases the types of a torch::nn::Sequential's layers, for eager stages. It includes none of
// torch::nn, which its caller already has. Internal, though `Pipeline`'s constructor needs it in a
// header.
#pragma once

#include <algorithm>
#include <memory>
#include <tuple>
#include <type_traits>
#include <unordered_map>
#include <utility>
#include <vector>

#include "headrace/base/error.h"
#include "headrace/compile/callable.h"
#include "headrace/pipeline/chain.h"

namespace headrace::detail {

/// A class that hides Sequential's `forward` with its own is none.
template <class Module>
concept IsSequential = requires(Module module, at::Tensor tensor) {
  module->begin()->any_forward(tensor);
  module->template forward<at::Tensor>(tensor);
};

/// Takes apart and puts together what passes between layers, as a `torch::nn::AnyValue`. Values of
/// other types than these cross between stages whole, and must then need no gradient.
template <class Any>
struct AnyValues {
  using Make = std::function<Any(const Tensors&)>;

  struct Structure {
    std::string kind;  // empty for another type
    Make make;
  };

  static Value take_apart(Any any) {
    if (auto* tensor = any.template try_get<at::Tensor>()) return {{*tensor}, read("tensor")};
    if (auto* list = any.template try_get<Tensors>()) return {*list, read("vector")};
    return take_apart_tuple<0, 1>(std::move(any));
  }

  static Any put_together(const Value& value) {
    return static_cast<const Structure*>(value.structure.get())->make(value.tensors);
  }

  static std::string write(const std::shared_ptr<const void>& structure) {
    const std::string& kind = static_cast<const Structure*>(structure.get())->kind;
    if (!kind.empty()) return kind;
    fail("Pipeline: a stage's last layer returns a type that cannot go to another process. Return ",
         "a tensor, a vector of them or a tuple of up to four.");
  }

  static std::shared_ptr<const void> read(const std::string& kind) {
    static const std::unordered_map<std::string, Make> kMakers{
        {"tensor", [](const Tensors& all) { return Any(all[0]); }},
        {"vector", [](const Tensors& all) { return Any(all); }},
        {"2", [](const Tensors& all) { return Any(std::tuple(all[0], all[1])); }},
        {"3", [](const Tensors& all) { return Any(std::tuple(all[0], all[1], all[2])); }},
        {"4", [](const Tensors& all) { return Any(std::tuple(all[0], all[1], all[2], all[3])); }}};
    return std::make_shared<const Structure>(Structure{kind, kMakers.at(kind)});
  }

 private:
  template <size_t... Index>
  static Value take_apart_tuple(Any any) {
    using Tuple = std::tuple<decltype(Index, at::Tensor())...>;
    if (auto* tuple = any.template try_get<Tuple>()) {
      return {{std::get<Index>(*tuple)...}, read(std::to_string(sizeof...(Index)))};
    }
    if constexpr (sizeof...(Index) < 4) {
      return take_apart_tuple<Index..., sizeof...(Index)>(std::move(any));
    } else {
      const Make make = [any](const Tensors& /*none*/) { return any; };
      return {.structure = std::make_shared<const Structure>(Structure{.make = make})};
    }
  }
};

template <size_t... Index, class AnyModule>
auto call_first_layer(AnyModule& layer, const Tensors& arguments) {
  if constexpr (sizeof...(Index) < kMostArguments) {
    if (arguments.size() > sizeof...(Index)) {
      return call_first_layer<Index..., sizeof...(Index)>(layer, arguments);
    }
  }
  return layer.any_forward(at::Tensor(arguments[Index])...);
}

template <class Module>
std::vector<Layer> layers_of(const Module& model) {
  std::unordered_map<const void*, std::string> names;  // a tied weight goes by its first
  std::vector<Layer> layers;
  for (const auto& child : model->named_children()) {
    Layer& layer = layers.emplace_back(
        Layer{.name = child.key(), .skips = skips_of(child.value(), child.key())});
    for (const auto& item : child.value()->named_parameters()) {
      const auto first =
          names.try_emplace(item.value().unsafeGetTensorImpl(), layer.name + '.' + item.key());
      layer.parameters.emplace_back(first.first->second, item.value());
    }
    layer.buffers = [prefix = layer.name + '.', module = child.value()] {
      NamedTensors buffers = module->named_buffers().pairs();
      for (auto& [name, tensor] : buffers) name.insert(0, prefix);
      return buffers;
    };
  }
  return layers;
}

/// Its `run` takes the first layer's arguments as they are. It has no loss.
template <IsSequential Module>
Chain chain_of(Module model) {
  using Values = AnyValues<decltype(model->begin()->any_forward())>;
  return {.layers = layers_of(model),
          .run =
              [model](size_t begin, size_t end, const Value& input) mutable {
                auto layer = model->begin() + static_cast<ptrdiff_t>(begin);
                auto any = input.structure ? layer->any_forward(Values::put_together(input))
                                           : call_first_layer(*layer, input.tensors);
                while (++begin < end) any = (++layer)->any_forward(std::move(any));
                return Values::take_apart(std::move(any));
              },
          .write_structure = Values::write,
          .read_structure = Values::read};
}

}  // namespace headrace::detail
