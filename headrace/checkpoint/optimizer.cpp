// The optimizers of torch::optim, whose fields have the names that Python gives them.
#include "headrace/checkpoint/optimizer.h"

#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <algorithm>
#include <array>
#include <memory>
#include <tuple>
#include <variant>

#include "headrace/checkpoint/file.h"

namespace headrace::checkpoint {
namespace {

namespace optim = torch::optim;

using Betas = std::tuple<double, double>;
using Place = std::variant<double*, bool*, int64_t*, Betas*, at::Tensor*>;
using Places = std::vector<std::pair<std::string, Place>>;

Places places_of(optim::SGDOptions& o) {
  return {{"lr", &o.lr()},
          {"momentum", &o.momentum()},
          {"dampening", &o.dampening()},
          {"weight_decay", &o.weight_decay()},
          {"nesterov", &o.nesterov()}};
}

Places places_of(optim::SGDParamState& s) { return {{"momentum_buffer", &s.momentum_buffer()}}; }

template <class Options>
  requires requires(Options o) { o.betas(); }
Places places_of(Options& o) {
  return {{"lr", &o.lr()},
          {"betas", &o.betas()},
          {"eps", &o.eps()},
          {"weight_decay", &o.weight_decay()},
          {"amsgrad", &o.amsgrad()}};
}

template <class State>
  requires requires(State s) { s.exp_avg(); }
Places places_of(State& s) {
  return {{"step", &s.step()},
          {"exp_avg", &s.exp_avg()},
          {"exp_avg_sq", &s.exp_avg_sq()},
          {"max_exp_avg_sq", &s.max_exp_avg_sq()}};
}

Places places_of(optim::RMSpropOptions& o) {
  return {{"lr", &o.lr()},
          {"alpha", &o.alpha()},
          {"eps", &o.eps()},
          {"weight_decay", &o.weight_decay()},
          {"momentum", &o.momentum()},
          {"centered", &o.centered()}};
}

Places places_of(optim::RMSpropParamState& s) {
  return {{"step", &s.step()},
          {"square_avg", &s.square_avg()},
          {"momentum_buffer", &s.momentum_buffer()},
          {"grad_avg", &s.grad_avg()}};
}

Places places_of(optim::AdagradOptions& o) {
  return {{"lr", &o.lr()},
          {"lr_decay", &o.lr_decay()},
          {"weight_decay", &o.weight_decay()},
          {"initial_accumulator_value", &o.initial_accumulator_value()},
          {"eps", &o.eps()}};
}

Places places_of(optim::AdagradParamState& s) { return {{"step", &s.step()}, {"sum", &s.sum()}}; }

struct TorchKind {
  std::string_view name;
  bool (*matches)(const optim::Optimizer&);
  Places (*options)(optim::OptimizerOptions&);
  Places (*state)(optim::OptimizerParamState&);
  std::unique_ptr<optim::OptimizerParamState> (*new_state)();
};

template <class Class, class Options, class State>
constexpr TorchKind torch_kind(std::string_view name) {
  return {
      .name = name,
      .matches =
          [](const optim::Optimizer& o) { return dynamic_cast<const Class*>(&o) != nullptr; },
      .options = [](optim::OptimizerOptions& o) { return places_of(dynamic_cast<Options&>(o)); },
      .state = [](optim::OptimizerParamState& s) { return places_of(dynamic_cast<State&>(s)); },
      .new_state = []() -> std::unique_ptr<optim::OptimizerParamState> {
        return std::make_unique<State>();
      }};
}

constexpr std::array kTorchKinds{
    torch_kind<optim::SGD, optim::SGDOptions, optim::SGDParamState>("SGD"),
    torch_kind<optim::Adam, optim::AdamOptions, optim::AdamParamState>("Adam"),
    torch_kind<optim::AdamW, optim::AdamWOptions, optim::AdamWParamState>("AdamW"),
    torch_kind<optim::RMSprop, optim::RMSpropOptions, optim::RMSpropParamState>("RMSprop"),
    torch_kind<optim::Adagrad, optim::AdagradOptions, optim::AdagradParamState>("Adagrad"),
};

const TorchKind& kind_of(const optim::Optimizer& optimizer) {
  for (const TorchKind& kind : kTorchKinds) {
    if (kind.matches(optimizer)) return kind;
  }
  refuse("the optimizer is a ", c10::demangle(typeid(optimizer).name()),
         ", but only SGD, Adam, AdamW, RMSprop and Adagrad are known. Leave it out.");
}

Fields fields_at(const Places& places) {
  Fields fields;
  for (const auto& [name, place] : places) {
    const c10::IValue value = std::visit([](auto* each) { return c10::IValue(*each); }, place);
    if (!value.isTensor() || value.toTensor().defined()) fields[name] = value;
  }
  return fields;
}

// Python is looser about types: 0 for 0.0, a list for a tuple, a tensor for the step.
void convert(const c10::IValue& value, double& to) { to = value.toScalar().toDouble(); }
void convert(const c10::IValue& value, bool& to) { to = value.toScalar().toBool(); }
void convert(const c10::IValue& value, at::Tensor& to) { to = value.toTensor(); }

void convert(const c10::IValue& value, int64_t& to) {
  if (value.isTensor() && value.toTensor().is_meta()) return;
  to = (value.isTensor() ? value.toTensor().item() : value.toScalar()).toLong();
}

void convert(const c10::IValue& value, Betas& to) {
  const c10::ArrayRef<c10::IValue> pair =
      value.isTuple() ? value.toTupleRef().elements().asArrayRef() : value.toListRef();
  convert(pair.at(0), std::get<0>(to));
  convert(pair.at(1), std::get<1>(to));
}

void assign(const Places& places, const Fields& fields) {
  for (const auto& [name, place] : places) {
    const auto found = fields.find(name);
    if (found == fields.end() || found->second.isNone()) continue;
    try {
      std::visit([&](auto* each) { convert(found->second, *each); }, place);
    } catch (const c10::Error&) {
      refuse("the saved optimizer's \"", name, "\" is a ", found->second.tagKind(),
             ", which this one cannot use. Load without an optimizer.");
    }
  }
}

void assign_options(const TorchKind& kind, optim::OptimizerOptions& options, const Fields& fields) {
  for (const std::string_view name : {"maximize", "decoupled_weight_decay"}) {
    const auto found = fields.find(std::string(name));
    const bool is_implied = name != "maximize" && kind.name == "AdamW";
    if (found == fields.end() || found->second != c10::IValue(true) || is_implied) continue;
    refuse("the saved optimizer has ", name, "=True, which torch::optim::", kind.name,
           " lacks. Load without an optimizer.");
  }
  assign(kind.options(options), fields);
}

OptimizerState get_state(const optim::Optimizer& optimizer) {
  const TorchKind& kind = kind_of(optimizer);
  OptimizerState result;
  for (const optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    result.groups.push_back({.options = fields_at(kind.options(*group.options().clone())),
                             .kind = std::string(kind.name)});
    for (const at::Tensor& parameter : group.params()) {
      const auto found = optimizer.state().find(parameter.unsafeGetTensorImpl());
      const bool has_state = found != optimizer.state().end() && found->second;
      result.groups.back().members.push_back(
          {.parameter = parameter,
           .state = has_state ? fields_at(kind.state(*found->second)) : Fields()});
    }
  }
  return result;
}

void check_state(const optim::Optimizer& optimizer, const OptimizerState& state) {
  const TorchKind& kind = kind_of(optimizer);
  for (const OptimizerState::Group& group : state.groups) {
    if (group.options) assign_options(kind, *optimizer.defaults().clone(), *group.options);
    for (const OptimizerState::Member& member : group.members) {
      if (member.state) assign(kind.state(*kind.new_state()), *member.state);
    }
  }
}

void set_member(optim::Optimizer& optimizer, const OptimizerState::Member& member) {
  void* key = member.parameter.unsafeGetTensorImpl();
  optimizer.state().erase(key);
  const auto is_none = [](const auto& field) { return field.second.isNone(); };
  if (std::ranges::all_of(*member.state, is_none)) return;
  const TorchKind& kind = kind_of(optimizer);
  assign(kind.state(*(optimizer.state()[key] = kind.new_state())), *member.state);
}

void set_state(optim::Optimizer& optimizer, const OptimizerState& state) {
  for (size_t i = 0; i < state.groups.size(); ++i) {
    const OptimizerState::Group& group = state.groups[i];
    if (group.options) {
      assign_options(kind_of(optimizer), optimizer.param_groups()[i].options(), *group.options);
    }
    for (const OptimizerState::Member& member : group.members) {
      if (member.state) set_member(optimizer, member);
    }
  }
}

}  // namespace

Optimizer adapt(const optim::Optimizer* optimizer) {
  if (optimizer == nullptr) return {};
  return {.get = [optimizer] { return get_state(*optimizer); }};
}

Optimizer adapt(optim::Optimizer* optimizer) {
  if (optimizer == nullptr) return {};
  return {.get = [optimizer] { return get_state(*optimizer); },
          .check = [optimizer](const OptimizerState& state) { check_state(*optimizer, state); },
          .set = [optimizer](const OptimizerState& state) { set_state(*optimizer, state); }};
}

}  // namespace headrace::checkpoint
