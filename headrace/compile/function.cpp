#include "headrace/compile/function.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "headrace/base/environment.h"
#include "headrace/base/error.h"
#include "headrace/compile/binding.h"
#include "headrace/compile/function_variant.h"
#include "headrace/compile/tracer.h"
#include "headrace/dispatch/compiled_node.h"
#include "headrace/dispatch/random.h"
#include "headrace/graph/recorder.h"

namespace headrace::compile {
namespace {

bool holds_sharded(const std::vector<graph::NamedTensor>& tensors) {
  return std::ranges::any_of(tensors, dispatch::is_sharded, &graph::NamedTensor::tensor);
}

std::shared_ptr<const dispatch::Distribution> distribution_of(const at::Tensor& tensor) {
  const dispatch::Payload* payload = dispatch::payload_of(tensor);
  return payload != nullptr ? payload->distribution() : nullptr;
}

// A graph would see the write to the shard, and not the history that the whole was given.
void check_untouched(const std::string& name, const at::Tensor& argument,
                     const dispatch::Payload* payload, const void* history) {
  if (dispatch::payload_of(argument) == payload && argument.grad_fn().get() == history) return;
  fail<CaptureError>("it changes the sharded argument \"", name, "\" in place, in its shape or ",
                     "with a gradient. Use the operator without the underscore.");
}

bool moves_data(const at::Tensor& tensor) {
  const dispatch::Payload* payload = dispatch::payload_of(tensor);
  return payload != nullptr && !payload->holds_elements();
}

// The shard of a view that moves data is a copy, so a graph cannot tell what that view aliases.
bool shares_base(const at::Tensor& view, const at::Tensor& other) {
  const dispatch::Payload* payload = dispatch::payload_of(other);
  if (payload == nullptr || &view == &other) return false;
  return dispatch::payload_of(view)->memory().is_same(payload->memory());
}

// The name of an input or a tensor of the state with the same base, or null.
const std::string* relative_of(const at::Tensor& view, const FunctionCall& call) {
  for (const auto* tensors : {&call.inputs, &call.subject.state}) {
    for (const auto& [name, tensor] : *tensors) {
      if (shares_base(view, tensor)) return &name;
    }
  }
  return nullptr;
}

void check_inputs_apart(const FunctionCall& call) {
  for (const auto& [name, tensor] : call.inputs) {
    const std::string* other = moves_data(tensor) ? relative_of(tensor, call) : nullptr;
    if (other == nullptr) continue;
    fail<CaptureError>("compile: \"", name, "\" is a view for which data must move, and shares ",
                       "memory with \"", *other, "\". Pass a clone() of it, or take the view ",
                       "inside the function.");
  }
}

void check_outputs_apart(const std::vector<at::Tensor>& outputs,
                         const std::vector<at::Tensor>& arguments, const FunctionCall& call) {
  for (const at::Tensor& output : outputs) {
    if (!moves_data(output)) continue;
    const auto is_related = [&](const at::Tensor& other) { return shares_base(output, other); };
    if (std::ranges::any_of(arguments, is_related) || std::ranges::any_of(outputs, is_related) ||
        relative_of(output, call) != nullptr) {
      fail<CaptureError>("it returns a view for which data must move, and which shares memory ",
                         "with an argument, its state or another result. Return a clone() of it.");
    }
  }
}

}  // namespace

graph::Result Assembly::restore(std::vector<at::Tensor> local_shards) const {
  for (size_t i = 0; i < local_shards.size(); ++i) {
    if (outputs[i]) local_shards[i] = outputs[i]->assemble(local_shards[i]);
  }
  dispatch::guard_links(local_shards, links);
  return {.outputs = std::move(local_shards), .structure = structure};
}

std::optional<FunctionCall> with_shards(const FunctionCall& call) {
  if (!holds_sharded(call.inputs) && !holds_sharded(call.subject.state)) return std::nullopt;
  check_inputs_apart(call);
  FunctionCall local = call;
  const auto& holder = holds_sharded(call.inputs) ? call.inputs : call.subject.state;
  const auto mesh = distribution_of(
      std::ranges::find_if(holder, dispatch::is_sharded, &graph::NamedTensor::tensor)->tensor);
  for (const auto& [name, tensor] : call.inputs) {
    if (!dispatch::is_sharded(tensor)) mesh->expect_replicated(tensor);
  }
  for (auto& [name, tensor] : local.inputs) {
    if (const auto whole = distribution_of(tensor)) local.key += name + '@' + whole->key();
    tensor = dispatch::shard_of(tensor);
  }
  for (auto& [name, tensor] : local.subject.state) {
    if (const auto whole = distribution_of(tensor)) local.key += name + '@' + whole->key();
    if (dispatch::is_sharded(tensor) && tensor.is_leaf() && !dispatch::has_own_shard(tensor)) {
      fail<CaptureError>("compile: \"", name,
                         "\" is a view of a sharded tensor for which data must ",
                         "move. Keep a clone() of it, or take the view inside the function.");
    }
    if (dispatch::has_own_shard(tensor)) tensor = dispatch::shard_of(tensor);
  }
  return local;
}

graph::Result run_on_shards(const FunctionCall& call, const std::vector<at::Tensor>& local_shards) {
  std::vector<at::Tensor> arguments = local_shards;
  std::vector<std::pair<const dispatch::Payload*, const void*>> before;
  for (size_t i = 0; i < local_shards.size(); ++i) {
    const auto whole = distribution_of(call.inputs[i].tensor);
    if (whole) arguments[i] = whole->assemble(local_shards[i]);
    before.emplace_back(dispatch::payload_of(arguments[i]), arguments[i].grad_fn().get());
  }
  dispatch::RandomMeshes random;
  graph::Result result = call.subject.run(arguments);
  for (size_t i = 0; i < local_shards.size(); ++i) {
    const auto [payload, history] = before[i];
    if (payload != nullptr) check_untouched(call.inputs[i].name, arguments[i], payload, history);
  }
  check_outputs_apart(result.outputs, arguments, call);
  if (random.found.size() > 1) {
    fail<CaptureError>("it draws random numbers on several meshes, which cannot share one seed. ",
                       "Compile the part for each mesh on its own.");
  }
  auto assembly = std::make_shared<Assembly>(
      Assembly{.links = dispatch::find_links(result.outputs, arguments),
               .random = random.found.empty() ? nullptr : random.found[0],
               .structure = result.structure});
  for (at::Tensor& output : result.outputs) {
    assembly->outputs.push_back(distribution_of(output));
    output = dispatch::shard_of(output);
  }
  result.structure = std::move(assembly);
  return result;
}

namespace {

constexpr std::string_view kCaller = "compile";

CompileOptions checked(CompileOptions options) {
  if (options.partition != "min-cut" && options.partition != "save-all") {
    fail<ArgumentError>(kCaller, ": partition is \"", options.partition,
                        R"(". Choose "min-cut" or "save-all".)");
  }
  if (!options.memory_budget) return options;
  if (const double budget = *options.memory_budget; !(budget >= 0) || budget > 1) {
    fail<ArgumentError>(kCaller, ": memory_budget is ", budget, ", but it is a share of the bytes ",
                        "that min-cut saves. Pass a number from 0 to 1.");
  }
  if (options.partition != "min-cut") {
    fail<ArgumentError>(kCaller, R"(: partition="save-all" computes nothing again, so it cannot )",
                        R"(meet a memory_budget. Use "min-cut", or leave the budget out.)");
  }
  return options;
}

void refuse_tangents(std::string_view kind, const std::vector<graph::NamedTensor>& tensors) {
  for (const auto& [name, tensor] : tensors) {
    if (!tensor._fw_grad(/*level=*/0).defined()) continue;
    fail<ArgumentError>(kCaller, ": ", kind, " \"", name, "\" has a tangent, but a compiled ",
                        "function has no forward-mode derivative. Call the original function.");
  }
}

graph::Tensors tensors_of(const FunctionCall& call) {
  refuse_tangents("argument", call.inputs);
  refuse_tangents("weight", call.subject.state);
  graph::Tensors tensors;
  tensors.reserve(call.inputs.size());
  for (const graph::NamedTensor& input : call.inputs) tensors.push_back(input.tensor);
  return tensors;
}

// A call as it was made, and as its graphs see it.
class Request {
 public:
  explicit Request(const FunctionCall& call)
      : given(call), local_shards_(with_shards(call)), arguments_(tensors_of(local())) {}

  [[nodiscard]] const FunctionCall& local() const { return local_shards_ ? *local_shards_ : given; }
  [[nodiscard]] const graph::Tensors& arguments() const { return arguments_; }

  const FunctionCall& given;

 private:
  std::optional<FunctionCall> local_shards_;
  graph::Tensors arguments_;
};

graph::Trace trace_function(const Request& request, const graph::Tracing& tracing) {
  graph::Subject inner = request.given.subject;
  graph::Subject subject = inner;
  inner.run = [&](const graph::Tensors& local_shards) {
    return run_on_shards(request.given, local_shards);
  };
  subject.run = [&](const graph::Tensors& local_shards) {
    return run_without_aliases(inner, local_shards);
  };
  const dispatch::NoSavedTensorHooks no_hooks;  // they are for the tensors that a real call saves
  return graph::trace(subject, request.local().inputs, tracing);
}

const Aliases& aliases_of(const Traced& traced) {
  return *static_cast<const Aliases*>(traced.structure.get());
}

const Assembly& assembly_of(const Traced& traced) {
  return *static_cast<const Assembly*>(aliases_of(traced).structure.get());
}

const FunctionVariant& variant_of(const Traced& traced) {
  return *static_cast<const FunctionVariant*>(traced.known->compiled.get());
}

uint64_t draw_seed() {
  const auto turn = dispatch::lock_generator();
  return dispatch::draw(dispatch::default_generator());
}

}  // namespace

class Function::State {
 public:
  explicit State(CompileOptions options) : options_(checked(std::move(options))) {}

  Traced trace(const Request& request, uint64_t seed) {
    const FunctionCall& call = request.local();
    const std::scoped_lock lock(mutex_);
    try {
      const auto run = [&](const graph::Tracing& tracing) {
        return trace_function(request, tracing);
      };
      Traced traced = tracer_.trace({.state = call.subject.state,
                                     .arguments = request.arguments(),
                                     .tracing = {.seed = seed},
                                     .trace = run,
                                     .key = call.key});
      if (!traced.known->compiled) {
        traced.known->compiled =
            std::make_shared<FunctionVariant>(traced.capture(), aliases_of(traced), options_);
        if (dumping(Dump::graph)) dump("graph", concat(variant_of(traced).report(), '\n'));
      }
      // Calls of one kind need the same memory, however many come before their backward pass.
      if (std::exchange(latest_, traced.known.get()) != traced.known.get()) arena->begin_step();
      return traced;
    } catch (const CaptureError& error) {
      fail<CaptureError>(kCaller, ": ", error.what());
    }
  }

  void forget_captures() {
    const std::scoped_lock lock(mutex_);
    tracer_.clear();
  }

  const std::shared_ptr<Arena> arena = std::make_shared<Arena>();

 private:
  const CompileOptions options_;
  std::recursive_mutex mutex_;
  Tracer tracer_{options_.is_static};
  const void* latest_ = nullptr;
};

bool is_capturing() { return graph::Recorder::current() != nullptr; }

Function::Function(CompileOptions options) : state_(std::make_unique<State>(std::move(options))) {}

Function::~Function() = default;

graph::Result Function::call(const FunctionCall& call) {
  const Request request(call);
  uint64_t seed = dispatch::next_seed();
  Traced traced = state_->trace(request, seed);
  // What the code has read of its random numbers came from this seed.
  const bool has_guards = !traced.capture().guards.empty();
  if (const auto mesh = assembly_of(traced).random) {
    seed = mesh->draw_seed();
    if (has_guards) {
      call.subject.rewind();
      traced = state_->trace(request, seed);
    }
  } else if (variant_of(traced).is_random()) {
    const uint64_t drawn = draw_seed();  // the same, unless another thread has taken that one
    if (!has_guards) seed = drawn;
  }
  const FunctionCall& local = request.local();
  check_unshared(kCaller, traced.capture(), local.inputs, local.subject.state, traced.constants);
  const graph::Inputs inputs{.state = local.subject.state,
                             .arguments = request.arguments(),
                             .constants = traced.constants};
  return assembly_of(traced).restore(
      variant_of(traced).call(inputs, aliases_of(traced), traced.survivors, seed, state_->arena));
}

CompileReport Function::explain(const FunctionCall& call) {
  return variant_of(state_->trace(Request(call), dispatch::next_seed())).report();
}

void Function::recapture() { state_->forget_captures(); }

}  // namespace headrace::compile
