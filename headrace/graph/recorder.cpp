#include "headrace/graph/recorder.h"

#include <ATen/SequenceNumber.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <mutex>
#include <unordered_set>
#include <utility>

#include "headrace/dispatch/autograd.h"
#include "headrace/dispatch/modes.h"
#include "headrace/dispatch/sharded.h"
#include "headrace/graph/rewrites.h"
#include "headrace/graph/traits.h"

namespace headrace::graph {
namespace {

bool is_mask(const at::Tensor& tensor) {
  return tensor.scalar_type() == c10::kBool || tensor.scalar_type() == c10::kByte;
}

void check_sharded(const at::Tensor& tensor) {
  const at::Tensor root = tensor.is_view() ? at::Tensor(tensor._base()) : tensor;
  if (root.is_leaf() || dispatch::is_phantom(dispatch::payload_of(tensor)->memory())) return;
  fail<CaptureError>("it reads a sharded tensor of shape ", tensor.sizes(), " that was computed ",
                     "earlier and requires grad. Pass it as an argument, or detach it.");
}

// What a checkpoint hands to the backward pass only seems to have been computed earlier.
void check_plain(const Operator& op, const Stack& arguments, bool in_backward) {
  const auto check = [&](const at::Tensor& operand) {
    if (!operand.defined()) return;
    if (dispatch::is_sharded(operand)) {
      if (!in_backward) check_sharded(operand);
    } else if (!dispatch::is_plain(operand)) {
      fail<CaptureError>("a sparse, nested, quantized or subclassed tensor passes through ",
                         op.schema().name(), ". Use plain dense tensors.");
    }
  };
  for (const c10::IValue& argument : arguments) for_each_tensor(argument, check);
}

}  // namespace

Recorder::Recorder(Trace& trace, const Subject& subject, const Tracing& tracing,
                   std::function<at::Tensor(const Source&)> input)
    : trace_(trace),
      capture_(trace.capture),
      subject_(subject),
      tracing_(tracing),
      memory_(trace),
      evaluator_(
          capture_.graph,
          [this, input = std::move(input)](ValueId value) {
            return input(capture_.source_of(value));
          },
          tracing.seed) {
  evaluator_.evict_activations();
  if (tracing.earlier == nullptr) return;
  capture_.graph.nodes.reserve(tracing.earlier->nodes.size());
  capture_.graph.values.reserve(tracing.earlier->values.size());
}

Recorder* Recorder::current() { return dynamic_cast<Recorder*>(dispatch::current_handler()); }

void Recorder::remembering_refusal(c10::function_ref<void()> action) {
  try {
    action();
  } catch (const CaptureError&) {
    if (!refusal_) refusal_ = std::current_exception();
    throw;
  }
}

void Recorder::rethrow_refusal() const {
  if (refusal_) std::rethrow_exception(refusal_);
}

void Recorder::observe(const Operator& op, Stack& stack, c10::function_ref<void()> proceed) {
  remembering_refusal([&] {
    check_plain(op, stack, backward_);
    if (decompose(op, stack, tracing_)) return;
    observer_ != nullptr ? observer_->observe(stack, proceed) : proceed();
    check_plain(op, stack, backward_);
  });
}

void Recorder::begin_backward() {
  backward_ = true;
  backward_position_ = static_cast<int>(sequence_.size());
  first_nested_ = at::sequence_number::peek();
}

void Recorder::call(const Operator& op, Stack& stack) {
  remembering_refusal([&] {
    if (rewrite(op, stack, *this)) return;
    switch (const Role role = role_of(op)) {
      case Role::allocation: {
        const bool has_values = is_one_of(op, {"lift_fresh"});
        if (!has_values && is_too_large(op, stack)) {
          record(op, stack, /*has_effect=*/false);
          break;
        }
        const dispatch::Bypass bypass;
        op.callBoxed(stack);
        memory_.add_allocation(stack[0].toTensor(), has_values);
        break;
      }
      case Role::metadata:
        call_on_metadata(op, stack);
        break;
      case Role::read:
        call_read(op, stack);
        break;
      case Role::effect:
      case Role::compute:
        record(op, stack, role == Role::effect);
        break;
    }
  });
}

void Recorder::mark(std::string name) {
  if (backward_) return;  // a checkpointed block is running again
  if (observer_ != nullptr) observer_->mark(name);
  capture_.marks.push_back({.name = std::move(name), .position = position()});
}

bool Recorder::is_known(const at::Tensor& tensor) {
  const ValueId value = memory_.read(tensor).value;
  return !graph().values[value].depends_on_weights;
}

// The evaluator then computes the value from the weights, on this thread and for the whole batch.
void Recorder::allow_read(ValueId value, const std::string& reason) {
  trace_.backward_varies |= backward_;
  if (!graph().values[value].depends_on_weights) return;
  const std::vector<bool> needed = graph().ancestors({&value, 1});
  const auto is_needed = [&](ValueId each) -> bool { return needed[each]; };
  if (std::ranges::any_of(graph().nodes, [&](const Node& node) {
        return node.has_effect && std::ranges::any_of(node.outputs(), is_needed);
      })) {
    fail<CaptureError>(reason, " reads the result of a collective. Keep the value a tensor, with ",
                       "torch.where in place of a branch or mask.");
  }
  if (std::ranges::any_of(capture_.sources, [&](const Source& source) {
        return source.kind == Source::Kind::cotangent && needed[source.value];
      })) {
    fail<CaptureError>("in its backward pass, ", reason, " reads a gradient, which is not known ",
                       "yet. Keep it a tensor, with torch.where in place of a branch or mask.");
  }
  if (!tracing_.has_weights) {
    fail<NeedsWeights>(reason, " reads a value that depends on a weight, and the weights are not ",
                       "all here. Keep the value a tensor, with torch.where in place of a branch ",
                       "or mask.");
  }
  if (!trace_.weight_read.empty()) return;
  const std::string line = subject_.locate();
  trace_.weight_read = line.empty() ? reason : concat(reason, " at ", line);
}

// From here on the graph reads these very contents. Computed again by fused kernels, they might
// round otherwise and give another shape.
void Recorder::pin(const at::Tensor& tensor, const std::string& reason) {
  if (is_known(tensor)) return;
  Memory::Region& region = memory_.region_of(tensor);
  if (region.source || tensor.is_floating_point()) return;
  const at::Tensor contents = reveal(memory_.make(graph().ref(region.value)), reason);
  region.value = capture_.graph.add_value(region.type);
  memory_.add_literal(region.value, contents);
}

at::Tensor Recorder::reveal(const at::Tensor& tensor, const std::string& reason) {
  remembering_refusal([&] {
    if (observer_ != nullptr) observer_->read(tensor);
    allow_read(memory_.read(tensor).value, reason);
  });
  const Ref ref = memory_.read(tensor);
  const dispatch::Bypass bypass;
  const at::Tensor contents = evaluator_.evaluate(ref);
  trace_.computed_bytes = evaluator_.peak_bytes();
  if (graph().values[ref.value].varies()) {
    capture_.guards.push_back({.ref = ref, .expected = contents.clone(), .reason = reason});
  }
  return contents.clone();
}

void Recorder::call_on_metadata(const Operator& op, Stack& stack) {
  for (const at::Tensor& operand : operands_of(stack)) memory_.meet(operand);
  const dispatch::Bypass bypass;
  op.callBoxed(stack);
  for (const at::Tensor& view : operands_of(stack)) memory_.add_view(view);
}

void Recorder::call_read(const Operator& op, Stack& stack) {
  const std::string& name = op.schema().name();
  const std::string reason =
      name == "aten::_local_scalar_dense" ? "item() or a branch (" + name + ")" : name;
  for (c10::IValue& argument : stack) {
    argument = map_tensors(argument, [&](const at::Tensor& tensor) {
      return is_operand(tensor) ? reveal(tensor, reason) : tensor;
    });
  }
  const dispatch::Bypass bypass;
  op.callBoxed(stack);
}

namespace {

// Masks and lengths decide a shape. Where there are none, all of the operands do.
std::vector<bool> deciding_shape(const Tensors& operands, bool selects) {
  std::vector<bool> decides(operands.size());
  for (size_t i = 1; i < operands.size(); ++i)
    decides[i] = selects ? is_mask(operands[i]) : !operands[i].is_floating_point();
  if (!selects && (!operands[0].is_floating_point() || std::ranges::count(decides, true) == 0))
    decides.assign(operands.size(), true);
  return decides;
}

}  // namespace

SharedShapes Recorder::infer(const Operator& op, const Stack& arguments, bool& guard_results) {
  const auto contents = [&](const at::Tensor& tensor) {
    return is_known(tensor) ? evaluator_.evaluate(memory_.read(tensor)) : at::Tensor();
  };
  if (!has_dynamic_shape(op)) return shapes_from_types(op, arguments, contents);
  const Tensors operands = operands_of(arguments);
  const std::string& name = op.schema().name();
  const bool selects = name == "aten::index" || name == "aten::masked_select";
  if (operands.empty() ||
      (selects && std::none_of(operands.begin() + 1, operands.end(), is_mask))) {
    return shapes_from_types(op, arguments, contents);
  }
  const std::string reason = "the shape of " + name;
  trace_.backward_varies |= backward_;
  const std::vector<bool> decides = deciding_shape(operands, selects);
  for (size_t i = 0; i < operands.size(); ++i) {
    if (decides[i]) pin(operands[i], reason);
  }
  guard_results = std::ranges::all_of(operands, [&](const auto& each) { return is_known(each); });
  std::unordered_map<const void*, at::Tensor> revealed;
  for (size_t i = 0; i < operands.size() && !guard_results; ++i) {
    if (!decides[i]) continue;
    const at::Tensor read = reveal(selects ? operands[i].count_nonzero() : operands[i], reason);
    if (!selects) revealed[operands[i].unsafeGetTensorImpl()] = read;
  }
  return shapes_from_contents(op, arguments, [&](const at::Tensor& tensor) {
    const auto found = revealed.find(tensor.unsafeGetTensorImpl());
    return found != revealed.end() ? found->second : contents(tensor);
  });
}

Argument Recorder::make_argument(const Operator& op, size_t index, const c10::IValue& value) {
  Argument argument;
  argument.constant = map_tensors(value, [&](const at::Tensor& tensor) {
    if (!is_operand(tensor)) return tensor;
    Ref ref = memory_.peek(tensor);
    const bool keeps_rest =
        writes_argument(op, index) && !ref.type.covers(memory_.region_of(tensor).type);
    if (ignores_contents(op, index) && !keeps_rest) {
      argument.refs.push_back({.type = ref.type.at_offset(0)});
    } else {
      argument.refs.push_back(memory_.read(tensor));
    }
    return placeholder();
  });
  return argument;
}

void Recorder::add_writes(Node& node, const Tensors& operands, const Shapes& shapes) {
  std::unordered_map<const Memory::Region*, ValueId> updates;
  size_t next = 0;
  for (size_t index = 0; index < node.arguments.size(); ++index) {
    Argument& argument = node.arguments[index];
    for (Ref& ref : argument.refs) {
      const at::Tensor& tensor = operands[next];
      const TensorType& after = shapes.operands[next++];
      if (!writes_argument(node.op, index)) continue;
      if (after.sizes != ref.type.sizes) {
        ref = {.type = after};
        memory_.move(tensor, argument.updates.emplace_back(capture_.graph.add_value(after)));
        continue;
      }
      const Memory::Region& region = memory_.region_of(tensor);
      const auto [update, is_new] = updates.try_emplace(&region);
      if (is_new) update->second = capture_.graph.add_value(region.type);
      memory_.write(tensor, argument.updates.emplace_back(update->second));
    }
  }
}

Stack Recorder::add_results(Node& node, const Tensors& operands, const Shapes& shapes) {
  const auto next_result = [&](const at::Tensor& /*placeholder*/) {
    const Returned& returned = shapes.tensors[node.results.size()];
    ValueId& value = node.results.emplace_back(kBlank);
    if (!returned.type) return at::Tensor();
    if (returned.is_operand) return operands[*returned.alias];
    if (returned.alias) return dispatch::view_of(operands[*returned.alias], *returned.type);
    value = capture_.graph.add_value(*returned.type);
    return memory_.make(graph().ref(value));
  };
  Stack returns;
  for (const c10::IValue& each : shapes.returns) returns.push_back(map_tensors(each, next_result));
  return returns;
}

void Recorder::record(const Operator& op, Stack& stack, bool has_effect) {
  Node node{
      .op = op,
      .backward = backward_,
      .is_deferred = backward_ && c10::GradMode::is_enabled(),  // which a checkpoint turns back on
      .is_linear = backward_ && dispatch::runs_own_formula(),
      .has_effect = has_effect || dispatch::is_collective(op),
      .line = line_of(op)};
  trace_.backward_varies |= dispatch::has_saved_tensor_hooks();
  static const auto kNone = std::make_shared<const Shapes>();
  bool guard_results = false;
  const SharedShapes shapes = has_effect ? kNone : infer(op, stack, guard_results);
  const bool is_random = shapes->drew_numbers || dispatch::is_random(op, stack);
  if (is_random) node.random = streams_.next(stack);
  if (node.random) *node.random += tracing_.first_stream;
  const Tensors operands = operands_of(stack);
  node.arguments.reserve(stack.size());
  for (size_t i = 0; i < stack.size(); ++i)
    node.arguments.push_back(make_argument(op, i, stack[i]));
  if (!has_effect) add_writes(node, operands, *shapes);
  stack = add_results(node, operands, *shapes);
  if (is_random && !node.random) {
    draw_now(node);
    return;
  }
  node.position = position();
  if (!backward_) sequence_.push_back(at::sequence_number::peek());
  if (guard_results) {
    capture_.guards.push_back(
        {.ref = graph().ref(node.output()), .reason = concat("the shape of ", node.name())});
  }
  capture_.graph.add_node(std::move(node));
}

// The numbers of a generator that the model has brought or seeded are those that it expects.
void Recorder::draw_now(const Node& node) {
  trace_.drew_numbers = true;
  trace_.backward_varies |= backward_;
  for (const ValueId input : node.inputs()) allow_read(input, std::string(node.name()));
  const dispatch::Bypass bypass;
  Evaluator operands(
      graph(), [this](ValueId value) { return evaluator_.evaluate(graph().ref(value)); }, 0);
  for (const ValueId input : node.inputs())
    capture_.guards.push_back({.ref = graph().ref(input), .reason = std::string(node.name())});
  run_node(graph(), node, operands, 0);
  trace_.computed_bytes = evaluator_.peak_bytes();
  ValueIds outputs = node.outputs();
  std::ranges::sort(outputs);
  for (const ValueId output : outputs) memory_.add_literal(output, operands.get(output));
}

const std::string* Recorder::line_of(const Operator& op) {
  if (backward_) return nullptr;
  const size_t index = graph().nodes.size();
  const Graph* earlier = tracing_.earlier;
  if (earlier != nullptr && index < earlier->nodes.size() && earlier->nodes[index].op == op &&
      !earlier->nodes[index].backward) {
    return earlier->nodes[index].line;
  }
  static std::mutex mutex;
  static auto* const lines = new std::unordered_set<std::string>();
  std::string line = subject_.locate();
  const std::scoped_lock lock(mutex);
  return line.empty() ? nullptr : &*lines->insert(std::move(line)).first;
}

// Autograd numbers a node just before its operator runs.
int Recorder::position_of(uint64_t sequence_number) const {
  return static_cast<int>(std::ranges::upper_bound(sequence_, sequence_number) - sequence_.begin());
}

// A nested backward pass belongs where the node that began it does.
int Recorder::position() {
  if (!backward_) return static_cast<int>(sequence_.size());
  const uint64_t number = dispatch::running_backward_node().value_or(UINT64_MAX);
  if (number < first_nested_) backward_position_ = position_of(number);
  return backward_position_;
}

void mark(std::string name) {
  if (Recorder* recorder = Recorder::current()) recorder->mark(std::move(name));
}

at::Tensor reveal(const at::Tensor& tensor, const std::string& reason) {
  Recorder* recorder = Recorder::current();
  return recorder != nullptr ? recorder->reveal(tensor, reason) : tensor;
}

bool follows_batch(const at::Tensor& tensor) {
  Recorder* recorder = Recorder::current();
  if (recorder == nullptr || !dispatch::is_phantom(tensor)) return false;
  return recorder->graph().values[recorder->memory().read(tensor).value].depends_on_batch;
}

}  // namespace headrace::graph
