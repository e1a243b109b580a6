#include "headrace/compile/function.h"

#include <mutex>
#include <utility>

#include "headrace/base/dump.h"
#include "headrace/compile/function_variant.h"
#include "headrace/compile/shards.h"
#include "headrace/compile/tracer.h"
#include "headrace/compile/writes.h"
#include "headrace/dispatch/random.h"
#include "headrace/dispatch/saving_node.h"
#include "headrace/graph/recorder.h"

namespace headrace::compile {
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
