#include "headrace/compile/function.h"

#include <mutex>
#include <set>
#include <utility>

#include "headrace/base/dump.h"
#include "headrace/compile/function_variant.h"
#include "headrace/compile/pieces.h"
#include "headrace/compile/variant_cache.h"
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
      : given(call), pieces_(with_pieces(call)), arguments_(tensors_of(local())) {}

  [[nodiscard]] const FunctionCall& local() const { return pieces_ ? *pieces_ : given; }
  [[nodiscard]] const graph::Tensors& arguments() const { return arguments_; }

  const FunctionCall& given;

 private:
  std::optional<FunctionCall> pieces_;
  graph::Tensors arguments_;
};

graph::Capture capture_function(const Request& request, uint64_t seed) {
  graph::Subject inner = request.given.subject;
  graph::Subject subject = inner;
  inner.run = [&](const graph::Tensors& pieces) { return run_on_pieces(request.given, pieces); };
  subject.run = [&](const graph::Tensors& pieces) { return run_without_aliases(inner, pieces); };
  const dispatch::NoSavedTensorHooks no_hooks;  // they are for the tensors that a real call saves
  return graph::capture(subject, request.local().inputs, graph::Goal::outputs, seed);
}

const Assembly& assembly_of(const FunctionVariant& variant) {
  return *static_cast<const Assembly*>(variant.aliases().structure.get());
}

uint64_t draw_seed() {
  const auto turn = dispatch::lock_generator();
  return dispatch::draw(dispatch::default_generator());
}

}  // namespace

class Function::State {
 public:
  explicit State(CompileOptions options) : options_(checked(std::move(options))) {}

  // One whose guards hold for that seed.
  std::shared_ptr<const FunctionVariant> choose(const Request& request, uint64_t seed) {
    const FunctionCall& call = request.local();
    const graph::Tensors& arguments = request.arguments();
    const CallKey key(call.subject.state, call.arguments, call.attributes, graph::Goal::outputs);
    const std::scoped_lock lock(mutex_);
    variants_.begin_call();
    auto variant = variants_.find<FunctionVariant>(key, call.subject.state, arguments, seed);
    if (!variant) {
      variant = make_variant(request, seed);
      variants_.add(key, arguments, variant);
    }
    // Calls of one kind ask for the same buffers, however many come before their backward pass.
    if (std::exchange(latest_, variant.get()) != variant.get()) pool->age();
    return variant;
  }

  void forget_captures() {
    const std::scoped_lock lock(mutex_);
    variants_.clear();
  }

  const std::shared_ptr<BufferPool> pool = std::make_shared<BufferPool>();

 private:
  std::shared_ptr<const FunctionVariant> make_variant(const Request& request, uint64_t seed) {
    std::shared_ptr<const FunctionVariant> variant;
    try {
      variant = std::make_shared<FunctionVariant>(capture_function(request, seed), options_);
    } catch (const CaptureError& error) {
      fail<CaptureError>(kCaller, ": ", error.what());
    }
    for (const std::string& warning : variant->capture().warnings) {
      if (warnings_.insert(warning).second) warn(concat(kCaller, ": ", warning));
    }
    if (dumping(Dump::graph)) dump("graph", concat(variant->report(), '\n'));
    return variant;
  }

  const CompileOptions options_;
  std::recursive_mutex mutex_;
  VariantCache variants_{kCaller};
  const void* latest_ = nullptr;
  std::set<std::string> warnings_;
};

bool is_capturing() { return graph::Recorder::current() != nullptr; }

Function::Function(CompileOptions options) : state_(std::make_unique<State>(std::move(options))) {}

Function::~Function() = default;

graph::Result Function::call(const FunctionCall& call) {
  const Request request(call);
  uint64_t seed = dispatch::next_seed();
  std::shared_ptr<const FunctionVariant> variant = state_->choose(request, seed);
  const bool has_guards = !variant->capture().guards.empty();
  if (const auto& mesh = assembly_of(*variant).random) {
    seed = mesh->draw_seed();
    if (has_guards) variant = state_->choose(request, seed);
  } else if (variant->is_random()) {
    const uint64_t drawn = draw_seed();  // the same, unless another thread has taken that one
    if (!has_guards) seed = drawn;
  }
  check_unshared(kCaller, variant->capture(), request.local().inputs,
                 request.local().subject.state);
  return assembly_of(*variant).restore(
      variant->call(request.arguments(), request.local().subject.state, seed, state_->pool));
}

CompileReport Function::explain(const FunctionCall& call) {
  return state_->choose(Request(call), dispatch::next_seed())->report();
}

void Function::recapture() { state_->forget_captures(); }

}  // namespace headrace::compile
