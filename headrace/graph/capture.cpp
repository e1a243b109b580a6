#include "headrace/graph/capture.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <utility>

#include "headrace/dispatch/autograd.h"
#include "headrace/dispatch/modes.h"
#include "headrace/dispatch/random.h"
#include "headrace/dispatch/sharded.h"
#include "headrace/dispatch/sharded_gradients.h"
#include "headrace/graph/recorder.h"
#include "headrace/graph/reductions.h"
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

// A sharded tensor of the state enters the graph as this rank's piece.
at::Tensor piece_as_leaf(const at::Tensor& tensor) {
  const c10::NoGradGuard no_grad;
  return dispatch::piece_of(tensor).set_requires_grad(tensor.requires_grad());
}

// The graph would take the piece of any other for a constant, and lose its gradient.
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

// One run of the model under a recorder.
class Session {
 public:
  Session(std::optional<c10::Device> device, const Subject& subject,
          const std::vector<NamedTensor>& arguments, uint64_t seed)
      : device_(device),
        subject_(subject),
        arguments_(arguments),
        recorder_(capture_, [this](const Source& source) { return contents(source); }, seed) {}

  /// Returns the attributes in which the model kept tensors.
  std::vector<std::string> record(Goal goal) {
    // All threads share autocast's cache, so what it held would decide the graph. The model may
    // still turn it on.
    dispatch::clear_autocast_cache();
    const auto restore = c10::make_scope_exit([was_enabled = dispatch::set_autocast_cache(false)] {
      dispatch::set_autocast_cache(was_enabled);
      dispatch::clear_autocast_cache();
    });
    try {
      std::vector<std::string> kept = record_passes(goal);
      recorder_.rethrow_refusal();
      return kept;
    } catch (const std::exception& error) {
      recorder_.rethrow_refusal();
      if (std::string_view(error.what()).find("use_reentrant=True") != std::string_view::npos) {
        fail<CaptureError>(
            "it runs a backward pass of its own, in a checkpoint. Pass use_reentrant=False.");
      }
      if (!dispatch::is_phantom_read(error)) throw;
      fail<CaptureError>("it reads a tensor's memory without calling an operator, as data_ptr(), ",
                         "packed sequences and work on other threads do. Use tensor operators.");
    }
  }

  Capture finish() {
    if (fill_survivors(subject_, recorder_)) {
      fail<CaptureError>(
          "it keeps a tensor after it returns, in a list, a hook or a member, and a ",
          "graph would not do so again. Return the tensor, or copy it to a buffer.");
    }
    capture_.updates = recorder_.memory().updates();
    classify_updates(capture_);
    return std::move(capture_);
  }

  /// Leaves the model with no tensor that lacks its data, as far as those can be computed.
  void abandon() {
    try {
      fill_survivors(subject_, recorder_);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the first error matters
    }
  }

 private:
  [[nodiscard]] at::Tensor contents(const Source& source) const {
    const TensorType& type = capture_.graph.type(source.value);
    if (source.kind == Source::Kind::cotangent) return dispatch::allocate(type).fill_(1);
    return dispatch::bring_to(real_tensor(source), type.device);
  }

  [[nodiscard]] const at::Tensor& real_tensor(const Source& source) const {
    if (source.kind == Source::Kind::argument) return arguments_[source.index].tensor;
    const bool is_relocated = source.kind == Source::Kind::state && real_[source.index].defined();
    return is_relocated ? real_[source.index] : tensor_of(source, subject_.state, {});
  }

  std::vector<std::string> record_passes(Goal goal) {
    const Relocation relocation(subject_.state, device_, dispatch::Twin::phantom);
    real_ = relocation.originals();
    const StateKeeper keeper(subject_.state);
    const Tensors inputs = add_sources();
    recorder_.count_sharded_targets(subject_.counts_sharded_targets);
    const dispatch::Interception interception(recorder_);
    Result result = subject_.run(inputs);
    capture_.structure = std::move(result.structure);
    capture_.repeatable = result.repeatable;
    add_outputs(result.outputs, goal);
    record_backward(result.outputs, inputs, goal);
    keeper.record_replacements(result, recorder_.memory());
    return std::move(result.kept);
  }

  // The model gets phantoms for its arguments too, so that no read of them goes unseen.
  Tensors add_sources() {
    Memory& memory = recorder_.memory();
    Tensors inputs;
    for (const NamedTensor& argument : arguments_) {
      check_capturable(argument);
      TensorType type = TensorType::of(argument.tensor).at_offset(0);
      type.device = device_.value_or(type.device);
      at::Tensor input = dispatch::make_phantom(type);
      input.set_requires_grad(argument.tensor.requires_grad() && c10::GradMode::is_enabled());
      memory.add_source(
          {.kind = Source::Kind::argument, .index = inputs.size(), .name = argument.name}, input);
      inputs.push_back(std::move(input));
    }
    for (size_t i = 0; i < subject_.state.size(); ++i) {
      NamedTensor entry = subject_.state[i];
      if (dispatch::has_own_piece(entry.tensor))
        entry.tensor = real_[i] = piece_as_leaf(entry.tensor);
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

  void add_outputs(Tensors& outputs, Goal goal) {
    std::optional<Ref> count;
    if (goal == Goal::loss) {
      check_loss(outputs);
      if (outputs.size() == 2) count = recorder_.memory().read(outputs[1]);
      capture_.returns_count = count.has_value();
      outputs.resize(1);
    }
    for (const at::Tensor& tensor : outputs) {
      Output output{.ref = recorder_.memory().read(tensor),
                    .requires_grad = tensor.requires_grad() && c10::GradMode::is_enabled()};
      if (tensor.numel() == 1) output.reduced = find_reduction(output.ref.value, recorder_);
      if (count) output.reduced = {.has_fixed_term = output.reduced.has_fixed_term, .count = count};
      capture_.outputs.push_back(std::move(output));
    }
  }

  at::Tensor add_cotangent(size_t index, const at::Tensor& tensor, Goal goal) {
    at::Tensor cotangent = dispatch::make_phantom(
        TensorType::contiguous(tensor.sizes(), tensor.scalar_type(), tensor.device()));
    recorder_.memory().add_source(
        {.kind = Source::Kind::cotangent, .index = index, .name = concat("cotangent", index)},
        cotangent);
    const std::optional<Ref>& count = capture_.outputs[index].reduced.count;
    if (goal == Goal::loss && capture_.weighs_own_loss()) {
      return cotangent.mul(recorder_.memory().make(*count)).to(tensor.scalar_type());
    }
    return cotangent;
  }

  void record_backward(const Tensors& outputs, const Tensors& inputs, Goal goal) {
    recorder_.begin_backward();
    Tensors roots;
    Tensors cotangents;
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (!capture_.outputs[i].requires_grad) continue;
      roots.push_back(outputs[i]);
      cotangents.push_back(add_cotangent(i, outputs[i], goal));
    }
    Tensors leaves;
    std::vector<size_t> sources;
    for (size_t i = 0; i < capture_.sources.size(); ++i) {
      if (!capture_.sources[i].requires_grad) continue;
      leaves.push_back(tensor_of(capture_.sources[i], subject_.state, inputs));
      sources.push_back(i);
    }
    check_sharded_leaves(roots, leaves);
    if (roots.empty() || leaves.empty()) return;
    const Tensors gradients = dispatch::differentiate(roots, cotangents, leaves);
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (!gradients[i].defined()) continue;
      const at::Tensor gradient =
          dispatch::piece_of(dispatch::gradient_for(leaves[i], gradients[i]));
      capture_.gradients.push_back(
          {.source = sources[i], .ref = recorder_.memory().read(gradient)});
    }
  }

  std::optional<c10::Device> device_;
  const Subject& subject_;
  const std::vector<NamedTensor>& arguments_;
  Tensors real_;  // behind the entries of the state that are sharded or shown as phantoms
  Capture capture_;
  Recorder recorder_;
};

Capture capture_or_refuse(std::optional<c10::Device> device, const Subject& subject,
                          const std::vector<NamedTensor>& arguments, Goal goal, uint64_t seed) {
  if (Recorder::current() != nullptr) fail<CaptureError>("it holds a pipeline of its own.");
  const c10::OptionalDeviceGuard current(device);
  Session session(device, subject, arguments, seed);
  std::vector<std::string> kept;
  try {
    kept = session.record(goal);
    // Keeping a tensor is harmless if the next call does not read it, which a second run shows.
    if (!kept.empty()) Session(device, subject, arguments, seed).record(goal);
  } catch (...) {
    session.abandon();
    throw;
  }
  Capture capture = session.finish();
  if (!kept.empty()) {
    capture.warnings.push_back(concat("the model stores a tensor in ", join(kept),
                                      ", which captured calls leave unchanged. To read it ",
                                      "afterwards, return it or copy it to a buffer."));
  }
  return capture;
}

}  // namespace

std::vector<ValueId> Output::counts() const {
  std::vector<ValueId> values;
  if (reduced.count) values.push_back(reduced.count->value);
  for (const Ref& ref : reduced.mixed_counts) values.push_back(ref.value);
  return values;
}

const Source& Capture::source_of(ValueId value) const {
  return *std::ranges::lower_bound(sources, value, {}, &Source::value);
}

bool Capture::is_random() const {
  return std::ranges::any_of(graph.nodes, [](const Node& node) { return node.random.has_value(); });
}

bool Capture::weighs_own_loss() const {
  const std::optional<Ref>& count = outputs.at(0).reduced.count;
  return count && !returns_count && graph.values[count->value].depends_on_weights;
}

Capture capture(const Subject& subject, const std::vector<NamedTensor>& arguments, Goal goal,
                uint64_t seed) {
  return capture_on(std::nullopt, subject, arguments, goal, seed);
}

Capture capture_on(std::optional<c10::Device> device, const Subject& subject,
                   const std::vector<NamedTensor>& arguments, Goal goal, uint64_t seed) {
  constexpr std::string_view kPreface = "Headrace cannot capture this model: ";
  try {
    return capture_or_refuse(device, subject, arguments, goal, seed);
  } catch (const CarriedState& error) {
    fail<CarriedState>(kPreface, error.what());
  } catch (const CaptureError& error) {
    fail<CaptureError>(kPreface, error.what());
  }
}

const at::Tensor& tensor_of(const Source& source, const std::vector<NamedTensor>& state,
                            const Tensors& arguments) {
  if (source.kind == Source::Kind::argument) return arguments[source.index];
  return source.kind == Source::Kind::state ? state[source.index].tensor : source.constant;
}

}  // namespace headrace::graph
