#include "headrace/graph/recorder.h"

#include <ATen/SequenceNumber.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <utility>

#include "headrace/dispatch/autograd.h"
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
  for (const at::Tensor& operand : operands_of(arguments)) {
    if (dispatch::is_sharded(operand) && !in_backward) check_sharded(operand);
    if (dispatch::is_plain(operand) || dispatch::is_sharded(operand)) continue;
    fail<CaptureError>("a sparse, nested, quantized or subclassed tensor passes through ",
                       op.schema().name(), ". Use plain dense tensors.");
  }
}

}  // namespace

Recorder::Recorder(Capture& capture, std::function<at::Tensor(const Source&)> input, uint64_t seed)
    : capture_(capture),
      memory_(capture),
      evaluator_(
          capture.graph,
          [&capture, input = std::move(input)](ValueId value) {
            return input(capture.source_of(value));
          },
          seed) {}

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
    const bool is_followed = counts_sharded_targets_ || dispatch::first_payload(stack) == nullptr;
    const auto loss = backward_ || !is_followed ? std::nullopt : as_loss_call(op, stack);
    onlooker_ != nullptr ? onlooker_->observe(stack, proceed) : proceed();
    check_plain(op, stack, backward_);
    if (loss && !stack.empty() && stack[0].isTensor()) note_loss(*loss, stack[0].toTensor());
  });
}

void Recorder::note_loss(const LossCall<at::Tensor>& call, const at::Tensor& result) {
  LossCall<Ref> loss{.kind = call.kind, .ignore_index = call.ignore_index};
  if (call.target) loss.target = memory_.read(dispatch::whole_of(*call.target));
  if (call.class_weights)
    loss.class_weights = memory_.read(dispatch::whole_of(*call.class_weights));
  const dispatch::Payload* payload = dispatch::payload_of(result);
  losses_.insert_or_assign(memory_.read(payload != nullptr ? payload->memory() : result).value,
                           std::move(loss));
}

void Recorder::call(const Operator& op, Stack& stack) {
  remembering_refusal([&] {
    if (rewrite(op, stack, *this)) return;
    switch (const Role role = role_of(op)) {
      case Role::allocation: {
        const dispatch::Bypass bypass;
        op.callBoxed(stack);
        memory_.add_allocation(stack[0].toTensor());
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
  if (onlooker_ != nullptr) onlooker_->mark(name);
  capture_.marks.push_back({.name = std::move(name), .position = position()});
}

bool Recorder::is_known(const at::Tensor& tensor) {
  const ValueId value = memory_.read(tensor).value;
  return !graph().values[value].depends_on_weights;
}

at::Tensor Recorder::reveal(const at::Tensor& tensor, const std::string& reason) {
  remembering_refusal([&] {
    if (onlooker_ != nullptr) onlooker_->read(tensor);
    if (is_known(tensor)) return;
    if (backward_) {
      fail<CaptureError>(
          "in its backward pass, ", reason, " reads a value that depends on a weight. ",
          "PyTorch's gradients of max(), min() and median() of a whole tensor, and of prod and "
          "cumprod, do so. Use amax, amin or a dim, or sum the logarithms.");
    }
    fail<CaptureError>(
        reason, " reads a value that depends on a weight, and a graph cannot follow ",
        "that. Keep the value a tensor, with torch.where in place of a branch or mask.");
  });
  const Ref ref = memory_.read(tensor);
  const dispatch::Bypass bypass;
  const at::Tensor contents = evaluator_.evaluate(ref);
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

Shapes Recorder::infer(const Operator& op, const Stack& arguments, bool& guard_results) {
  const auto contents = [&](const at::Tensor& tensor) {
    return is_known(tensor) ? evaluator_.evaluate(memory_.read(tensor)) : at::Tensor();
  };
  const Tensors operands = operands_of(arguments);
  const std::string& name = op.schema().name();
  const bool selects = name == "aten::index" || name == "aten::masked_select";
  if (!has_dynamic_shape(op) || operands.empty() ||
      (selects && std::none_of(operands.begin() + 1, operands.end(), is_mask))) {
    return shapes_from_types(op, arguments, contents);
  }
  // Masks and lengths decide a shape. Where there are none, all of the operands do.
  const std::string reason = "the shape of " + name;
  guard_results = std::ranges::all_of(operands, [&](const auto& each) { return is_known(each); });
  bool decided = guard_results;
  for (size_t i = 1; i < operands.size() && !guard_results; ++i) {
    if (selects ? !is_mask(operands[i]) : operands[i].is_floating_point()) continue;
    reveal(selects ? operands[i].count_nonzero() : operands[i], reason);
    decided = selects || operands[0].is_floating_point();
  }
  for (size_t i = 0; i < operands.size() && !decided; ++i) reveal(operands[i], reason);
  return shapes_from_contents(op, arguments, contents);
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
      .has_effect = has_effect || dispatch::is_collective(op)};
  if (dispatch::is_random(op, stack)) node.random = streams_.next(op, stack);
  bool guard_results = false;
  const Shapes shapes = has_effect ? Shapes() : infer(op, stack, guard_results);
  if (shapes.drew_numbers) node.random = streams_.next(op, stack);
  const Tensors operands = operands_of(stack);
  for (size_t i = 0; i < stack.size(); ++i)
    node.arguments.push_back(make_argument(op, i, stack[i]));
  if (!has_effect) add_writes(node, operands, shapes);
  stack = add_results(node, operands, shapes);
  node.position = position();
  if (!backward_) sequence_.push_back(at::sequence_number::peek());
  if (guard_results) {
    capture_.guards.push_back(
        {.ref = graph().ref(node.outputs().at(0)), .reason = concat("the shape of ", node.name())});
  }
  capture_.graph.add_node(std::move(node));
}

// Autograd numbers a node just before its operator runs.
int Recorder::position() {
  if (!backward_) return static_cast<int>(sequence_.size());
  const uint64_t number = dispatch::running_backward_node().value_or(UINT64_MAX);
  return static_cast<int>(std::ranges::upper_bound(sequence_, number) - sequence_.begin());
}

void mark(std::string name) {
  if (Recorder* recorder = Recorder::current()) recorder->mark(std::move(name));
}

at::Tensor reveal(const at::Tensor& tensor, const std::string& reason) {
  Recorder* recorder = Recorder::current();
  return recorder != nullptr ? recorder->reveal(tensor, reason) : tensor;
}

bool varies(const at::Tensor& tensor) {
  Recorder* recorder = Recorder::current();
  if (recorder == nullptr || !dispatch::is_phantom(tensor)) return false;
  const ValueId id = recorder->memory().read(tensor).value;
  return recorder->graph().values[id].varies();
}

}  // namespace headrace::graph
