#include "headrace/graph/capture.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "headrace/dispatch/autograd.h"
#include "headrace/dispatch/modes.h"
#include "headrace/dispatch/random.h"
#include "headrace/dispatch/sharded.h"
#include "headrace/graph/recorder.h"
#include "headrace/graph/relocation.h"
#include "headrace/graph/side_effects.h"

namespace headrace::graph {
namespace {

void check_capturable(const NamedTensor& entry) {
  if (!dispatch::is_plain(entry.tensor)) {
    fail<CaptureError>("\"", entry.name, "\" is a sparse, nested, quantized or subclassed tensor. ",
                       "Use plain dense tensors.");
  }
  if (entry.tensor.is_meta()) {
    fail<CaptureError>("\"", entry.name, "\" is on the meta device. Load its values first, ",
                       "or give a pipeline weights.");
  }
}

// A sharded tensor of the state enters the graph as this rank's shard.
at::Tensor shard_as_leaf(const at::Tensor& tensor) {
  const c10::NoGradGuard no_grad;
  return dispatch::shard_of(tensor).set_requires_grad(tensor.requires_grad());
}

// The graph would take the shard of any other for a constant, and lose its gradient.
void check_sharded_leaves(const Tensors& roots, const Tensors& leaves) {
  for (const at::Tensor& leaf : dispatch::leaves_behind_sharding(roots)) {
    const dispatch::Payload* payload = dispatch::payload_of(leaf);
    const auto is_it = [&](const at::Tensor& each) { return each.is_same(leaf); };
    if (dispatch::is_phantom(payload != nullptr ? payload->memory() : leaf) ||
        std::ranges::any_of(leaves, is_it)) {
      continue;
    }
    fail<CaptureError>("a sharded tensor that it reaches owes a gradient to one of shape ",
                       leaf.sizes(), " outside the model. Pass the sharded one as an argument.");
  }
}

constexpr std::string_view kKeptHistory =
    "The model kept this tensor from a call that Headrace ran, so it has its value and no backward "
    "pass. To take a gradient through it, return it from the model or use it in loss_fn.";

// One run of the model under a recorder.
class Session {
 public:
  Session(const Subject& subject, const std::vector<NamedTensor>& arguments, const Tracing& tracing)
      : subject_(subject),
        arguments_(arguments),
        tracing_(tracing),
        recorder_(trace_, subject, tracing,
                  [this](const Source& source) { return contents(source); }) {}

  void record() {
    // All threads share autocast's cache, so what it held would decide the graph. The model may
    // still turn it on.
    dispatch::clear_autocast_cache();
    const auto restore = c10::make_scope_exit([was_enabled = dispatch::set_autocast_cache(false)] {
      dispatch::set_autocast_cache(was_enabled);
      dispatch::clear_autocast_cache();
    });
    try {
      record_passes();
      recorder_.rethrow_refusal();
    } catch (const std::exception& error) {
      recorder_.rethrow_refusal();
      if (!dispatch::is_phantom_read(error)) throw;
      fail<CaptureError>("it reads a tensor's memory without calling an operator, as data_ptr(), ",
                         "packed sequences and work on other threads do. Use tensor operators.");
    }
  }

  Trace finish() && {
    for (Survivor& survivor : find_survivors()) {
      const Value& value = capture_.graph.values[survivor.value];
      if (value.depends_on_weights || value.depends_on_batch) {
        capture_.kept.push_back(survivor.value);
        trace_.survivors.push_back(std::move(survivor));
      } else {
        fill(survivor);
      }
    }
    capture_.updates = recorder_.memory().updates();
    return std::move(trace_);
  }

  /// Gives data to what the model has kept, as far as that depends on no weight.
  void abandon() {
    try {
      for (const Survivor& survivor : find_survivors()) {
        if (!capture_.graph.values[survivor.value].depends_on_weights) fill(survivor);
      }
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the first error matters
    }
  }

 private:
  // What is alive only as garbage, or for the history of another, does not count.
  std::vector<Survivor> find_survivors() {
    if (recorder_.memory().survivors().empty()) return {};
    subject_.collect_garbage();
    for (const Survivor& survivor : recorder_.memory().survivors()) {
      for (const at::Tensor& tensor : survivor.alive())
        dispatch::cut_history(tensor, std::string(kKeptHistory));
    }
    return recorder_.memory().survivors();
  }

  void fill(const Survivor& survivor) {
    const dispatch::Bypass bypass;
    survivor.fill(recorder_.evaluator().evaluate(capture_.graph.ref(survivor.value)));
  }

  [[nodiscard]] at::Tensor contents(const Source& source) const {
    return dispatch::bring_to(real_tensor(source), capture_.graph.type(source.value).device);
  }

  [[nodiscard]] const at::Tensor& real_tensor(const Source& source) const {
    if (source.kind == Source::Kind::argument) return arguments_[source.index].tensor;
    if (source.kind == Source::Kind::constant) return trace_.constants[source.index];
    return real_[source.index].defined() ? real_[source.index]
                                         : subject_.state[source.index].tensor;
  }

  void record_passes() {
    const Relocation relocation(subject_.state, tracing_.device, dispatch::Twin::phantom);
    real_ = relocation.originals();
    const StateKeeper keeper(subject_.state);
    const Tensors inputs = add_sources();
    const dispatch::SingleThreaded single_threaded;  // a handler expects one operator at a time
    const dispatch::Interception interception(recorder_);
    Result result = subject_.run(inputs);
    trace_.structure = std::move(result.structure);
    keeper.record_replacements(result, recorder_.memory());
    const Tensors roots = add_outputs(result.outputs);
    const Inputs sources{
        .state = subject_.state, .arguments = inputs, .constants = trace_.constants};
    const bool has_user_code = outline_history(roots, sources);
    trace_.backward_varies |= has_user_code;
    if (!trace_.backward_varies && tracing_.knows_backward && tracing_.knows_backward(capture_))
      return;
    record_backward(roots, sources, has_user_code);
  }

  // The model gets phantoms for its arguments too, so that no read of them goes unseen.
  Tensors add_sources() {
    Memory& memory = recorder_.memory();
    Tensors inputs;
    for (const NamedTensor& argument : arguments_) {
      check_capturable(argument);
      TensorType type = TensorType::of(argument.tensor).at_offset(0);
      type.device = tracing_.device.value_or(type.device);
      at::Tensor input = dispatch::make_phantom(type);
      input.set_requires_grad(argument.tensor.requires_grad() && c10::GradMode::is_enabled());
      memory.add_source(
          {.kind = Source::Kind::argument, .index = inputs.size(), .name = argument.name}, input);
      // One that has no data yet is the output of some layers.
      capture_.graph.values.back().depends_on_weights = dispatch::is_phantom(argument.tensor);
      inputs.push_back(std::move(input));
    }
    for (size_t i = 0; i < subject_.state.size(); ++i) {
      NamedTensor entry = subject_.state[i];
      if (dispatch::has_own_shard(entry.tensor)) {
        entry.tensor = shard_as_leaf(entry.tensor);
        real_[i] = real_[i].defined() ? shard_as_leaf(real_[i]) : entry.tensor;
      }
      if (i < subject_.parameters) check_capturable(entry);
      // Others are refused if they are read.
      if (!dispatch::is_plain(entry.tensor) || !entry.tensor.is_leaf() ||
          (dispatch::is_phantom(entry.tensor) && !real_[i].defined())) {
        continue;
      }
      memory.add_source({.kind = Source::Kind::state,
                         .index = i,
                         .name = entry.name,
                         .is_parameter = i < subject_.parameters || entry.tensor.requires_grad()},
                        entry.tensor);
    }
    return inputs;
  }

  // Returns those that have a gradient.
  Tensors add_outputs(const Tensors& outputs) {
    if (tracing_.goal == Goal::loss) check_loss(outputs);
    Tensors roots;
    for (const at::Tensor& tensor : outputs) {
      capture_.outputs.push_back(
          {.ref = recorder_.memory().read(tensor),
           .requires_grad = tensor.requires_grad() && c10::GradMode::is_enabled()});
      if (capture_.outputs.back().requires_grad) roots.push_back(tensor);
    }
    return roots;
  }

  // Returns whether it holds code of the model's.
  bool outline_history(const Tensors& roots, const Inputs& sources) {
    std::unordered_map<const void*, int64_t> leaves;
    for (const Source& source : capture_.sources) {
      if (source.requires_grad) leaves.emplace(sources[source].unsafeGetTensorImpl(), source.value);
    }
    dispatch::GraphOutline outline = dispatch::outline_graph(
        roots,
        [&](const at::Tensor& leaf) {
          const auto found = leaves.find(leaf.unsafeGetTensorImpl());
          return found != leaves.end() ? found->second : -1;
        },
        [&](uint64_t number) { return recorder_.position_of(number); });
    capture_.history = std::move(outline.shape);
    return outline.has_user_code;
  }

  Tensors add_cotangents() {
    Tensors cotangents;
    for (size_t i = 0; i < capture_.outputs.size(); ++i) {
      if (!capture_.outputs[i].requires_grad) continue;
      const TensorType& type = capture_.outputs[i].ref.type;
      recorder_.memory().add_source(
          {.kind = Source::Kind::cotangent, .index = i, .name = concat("cotangent", i)},
          cotangents.emplace_back(
              dispatch::make_phantom(TensorType::contiguous(type.sizes, type.dtype, type.device))));
    }
    return cotangents;
  }

  void record_backward(const Tensors& roots, const Inputs& inputs, bool has_user_code) {
    recorder_.begin_backward();
    const Tensors cotangents = add_cotangents();
    Tensors leaves;
    std::vector<size_t> sources;
    for (size_t i = 0; i < capture_.sources.size(); ++i) {
      if (!capture_.sources[i].requires_grad) continue;
      leaves.push_back(inputs[capture_.sources[i]]);
      sources.push_back(i);
    }
    check_sharded_leaves(roots, leaves);
    if (roots.empty() || leaves.empty()) return;
    const Tensors gradients = has_user_code
                                  ? dispatch::differentiate_nested(roots, cotangents, leaves)
                                  : dispatch::differentiate(roots, cotangents, leaves);
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (!gradients[i].defined()) continue;
      const at::Tensor gradient =
          dispatch::shard_of(dispatch::gradient_for(leaves[i], gradients[i]));
      capture_.gradients.push_back(
          {.source = sources[i], .ref = recorder_.memory().read(gradient)});
    }
  }

  const Subject& subject_;
  const std::vector<NamedTensor>& arguments_;
  const Tracing& tracing_;
  Tensors real_;  // behind the entries of the state that are sharded or shown as phantoms
  Trace trace_;
  Capture& capture_ = trace_.capture;
  Recorder recorder_;
};

Trace trace_or_refuse(const Subject& subject, const std::vector<NamedTensor>& arguments,
                      const Tracing& tracing) {
  if (Recorder::current() != nullptr) fail<CaptureError>("it holds a pipeline of its own.");
  const c10::OptionalDeviceGuard current(tracing.device);
  Session session(subject, arguments, tracing);
  try {
    session.record();
  } catch (...) {
    session.abandon();
    throw;
  }
  return std::move(session).finish();
}

}  // namespace

const Source& Capture::source_of(ValueId value) const {
  return *std::ranges::lower_bound(sources, value, {}, &Source::value);
}

bool Capture::is_random() const {
  return std::ranges::any_of(graph.nodes, [](const Node& node) { return node.random.has_value(); });
}

int64_t Capture::parameter_bytes() const {
  int64_t bytes = 0;
  for (const Source& source : sources)
    bytes += source.is_parameter ? graph.type(source.value).extent_bytes() : 0;
  return bytes;
}

const at::Tensor& Inputs::operator[](const Source& source) const {
  if (source.kind == Source::Kind::argument) return arguments[source.index];
  return source.kind == Source::Kind::state ? state[source.index].tensor : constants[source.index];
}

Trace trace(const Subject& subject, const std::vector<NamedTensor>& arguments,
            const Tracing& tracing) {
  constexpr std::string_view kPreface = "Headrace cannot capture this model: ";
  try {
    return trace_or_refuse(subject, arguments, tracing);
  } catch (const CarriedState& error) {
    fail<CarriedState>(kPreface, error.what());
  } catch (const NeedsWeights& error) {
    fail<NeedsWeights>(kPreface, error.what());
  } catch (const CaptureError& error) {
    fail<CaptureError>(kPreface, error.what());
  }
}

void check_loss(const Tensors& outputs) {
  if (outputs.empty() || outputs.size() > 2 || outputs.back().numel() != 1 ||
      outputs[0].numel() != 1 || !outputs[0].is_floating_point()) {
    std::vector<TensorType> types;
    for (const at::Tensor& output : outputs) types.push_back(TensorType::of(output));
    fail<ArgumentError>("Pipeline.step: the loss must be one floating-point number, or (sum, ",
                        "count), but is (", join(types), "). Pass a loss_fn that reduces it.");
  }
  if (!outputs[0].requires_grad()) {
    fail<ArgumentError>("Pipeline.step: the loss depends on nothing that requires grad. Unfreeze ",
                        "a parameter, or call the pipeline itself to evaluate.");
  }
  if (outputs.size() == 2 && outputs[1].requires_grad()) {
    fail<ArgumentError>("Pipeline.step: the count of (sum, count) requires grad. Detach it.");
  }
}

}  // namespace headrace::graph
