#include "headrace/compile/operator_step.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/index_select.h>

#include <algorithm>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "headrace/compile/arena_allocator.h"
#include "headrace/graph/traits.h"

namespace headrace::compile {
namespace {

bool is_out_form(const graph::Operator& out, const graph::Operator& op) {
  const std::vector<c10::Argument>& own = op.schema().arguments();
  const std::vector<c10::Argument>& all = out.schema().arguments();
  const auto is_alike = [](const c10::Argument& left, const c10::Argument& right) {
    return left.name() == right.name() && *left.type() == *right.type();
  };
  // One with no kernel of its own would only copy the plain form's result.
  return out.hasKernelForDispatchKey(c10::DispatchKey::CPU) && all.size() == own.size() + 1 &&
         all.back().is_out() && std::equal(own.begin(), own.end(), all.begin(), is_alike);
}

std::optional<graph::Operator> find_out_form(const graph::Operator& op) {
  const bool has_fixed_shape =
      op.hasTag(at::Tag::pointwise) ||
      graph::is_one_of(op, {"_log_softmax", "_log_softmax_backward_data", "_softmax",
                            "_softmax_backward_data", "addmm", "baddbmm", "bmm", "cat", "cumsum",
                            "gather", "index_select", "sum", "tril", "triu"});
  if (!has_fixed_shape || !op.schema().name().starts_with("aten::")) return std::nullopt;
  const std::string& overload = op.schema().overload_name();
  for (const std::string& name : {overload + "_out", std::string("out"), std::string("grad_input"),
                                  std::string("IntList_out")}) {
    const auto out = c10::Dispatcher::singleton().findSchema({op.schema().name(), name});
    if (out && is_out_form(*out, op)) return out;
  }
  return std::nullopt;
}

std::optional<graph::Operator> out_form_of(const graph::Operator& op) {
  static std::mutex mutex;
  static std::unordered_map<graph::Operator, std::optional<graph::Operator>> known;
  const std::scoped_lock lock(mutex);
  const auto found = known.find(op);
  return found != known.end() ? found->second : known[op] = find_out_form(op);
}

// A result in float32 of operands in half precision may be one that the operator would round.
bool can_be_given(const graph::Node& node, const graph::TensorType& result) {
  const auto is_widened = [&](const graph::Argument& argument) {
    return std::ranges::any_of(argument.refs, [&](const graph::Ref& ref) {
      return c10::isReducedFloatingType(ref.type.dtype) && result.dtype == c10::kFloat;
    });
  };
  return result.device.is_cpu() && !result.conjugate && !result.negative && !node.random &&
         (node.op.hasTag(at::Tag::pointwise) ? result.is_dense() : result.is_contiguous()) &&
         std::ranges::none_of(node.arguments, is_widened);
}

bool is_copy(const graph::Node& node, const graph::TensorType& result) {
  return graph::is_one_of(node.op, {"clone", "_to_copy"}) && node.operand(0) != nullptr &&
         node.operand(0)->type.device.is_cpu() && result.device.is_cpu() && result.is_dense();
}

// oneDNN copies a convolution's tensors into layouts of its own, but for activations whose channels
// come last. It copies the weight twice.
int64_t estimate_workspace(const graph::Graph& graph, const graph::Node& node) {
  if (!graph::is_one_of(node.op, {"convolution", "convolution_backward"})) return 0;
  const graph::TensorType& input = node.operand_named("input").type;
  const graph::TensorType& weight = node.operand_named("weight").type;
  if (!input.device.is_cpu()) return 0;
  const graph::TensorType& output =
      node.name() == "aten::convolution" ? graph.type(node.output()) : node.operand(0)->type;
  if (input.dim() > 3 && input.strides[1] == 1 && !input.is_contiguous())
    return (2 * weight.extent_bytes()) + (output.strides[1] == 1 ? 0 : output.extent_bytes());
  return input.extent_bytes() + weight.extent_bytes() + output.extent_bytes();
}

}  // namespace

OperatorStep::OperatorStep(const graph::Graph& graph, const graph::Node& node)
    : graph_(graph), node_(node), allocations_(node.results.size()) {
  reads = node.inputs();
  writes = node.outputs();
  // Only ATen's results are sure to be complete and unshared, so that they can be moved.
  destinations.assign(writes.size(),
                      {.home = dispatch::is_aten(node.op) ? Home::planned : Home::unplanned});
  workspace_bytes = estimate_workspace(graph, node);
  if (workspace_bytes > 0) workspace_of = &node;
  for (std::atomic<int>& allocation : allocations_) allocation = ArenaGuard::kUnknown;
  for (const graph::Argument& argument : node.arguments) {
    for (size_t i = 0; i < argument.updates.size(); ++i) {
      Destination& destination =
          destinations[std::ranges::find(writes, argument.updates[i]) - writes.begin()];
      destination.home = Home::planned;
      if (argument.refs[i].value != graph::kBlank) destination.donors = {argument.refs[i].value};
    }
  }
  if (writes.size() != 1 || node.results != writes) return;
  is_copy_ = is_copy(node, graph.type(writes[0]));
  is_embedding_ = node.name() == "aten::embedding" && node.operand(0) != nullptr &&
                  node.operand(1) != nullptr && node.operand(0)->type.dim() == 2 &&
                  can_be_given(node, graph.type(writes[0]));
  out_form_ = out_form_of(node.op);
  if (out_form_ && !can_be_given(node, graph.type(writes[0]))) out_form_.reset();
}

// A capture that fails cannot be taken back, so it gets only what is known to need no host.
bool OperatorStep::can_be_captured() const {
  const auto holds_tensor = [](const graph::Argument& argument) {
    bool holds = false;
    graph::for_each_tensor(argument.constant, [&](const at::Tensor& tensor) {
      holds |= tensor.defined() && !tensor.is_same(graph::placeholder()) &&
               !dispatch::is_wrapped_number(tensor);
    });
    return holds;
  };
  if (node_.random || node_.has_effect || !node_.name().starts_with("aten::") ||
      std::ranges::any_of(node_.arguments, holds_tensor))
    return false;
  const auto is_operand = [](const graph::Argument& argument) { return !argument.refs.empty(); };
  // These read a tensor that stands for a number on the host.
  if (graph::is_one_of(node_.op, {"fill", "fill_", "masked_fill", "masked_fill_"}))
    return !is_operand(node_.arguments.back());
  return node_.op.hasTag(at::Tag::pointwise) ||
         node_.name().starts_with("aten::_scaled_dot_product_") ||
         graph::is_one_of(node_.op, {"_log_softmax",
                                     "_log_softmax_backward_data",
                                     "_softmax",
                                     "_softmax_backward_data",
                                     "_to_copy",
                                     "addmm",
                                     "addmm_",
                                     "amax",
                                     "baddbmm",
                                     "bmm",
                                     "cat",
                                     "clone",
                                     "constant_pad_nd",
                                     "convolution",
                                     "convolution_backward",
                                     "copy_",
                                     "embedding",
                                     "gather",
                                     "index_select",
                                     "mean",
                                     "mm",
                                     "mse_loss",
                                     "mse_loss_backward",
                                     "native_group_norm",
                                     "native_group_norm_backward",
                                     "native_layer_norm",
                                     "native_layer_norm_backward",
                                     "nll_loss_backward",
                                     "nll_loss_forward",
                                     "select_backward",
                                     "slice_backward",
                                     "sum",
                                     "tril",
                                     "triu",
                                     "zero_"});
}

// Nothing says which of a kernel's allocations becomes a result. Where the guess was wrong, the
// result is copied to its place, and the next run knows better.
void OperatorStep::run_with_own_results(Machine& machine) const {
  const ArenaGuard::Reservation workspace{Arena::room_for(workspace_bytes),
                                          machine.offset_of_buffer(workspace_buffer)};
  std::vector<ArenaGuard::Reservation> reservations(node_.results.size());
  for (size_t i = 0; i < reservations.size(); ++i) {
    const graph::ValueId value = node_.results[i];
    if (value == graph::kBlank || !graph_.type(value).device.is_cpu()) continue;
    // One with no place of its own must still stay out of the workspace.
    if (machine.offset_of(value) == Arena::kAnywhere && workspace.offset == Arena::kAnywhere)
      continue;
    reservations[i] = {graph_.type(value).extent_bytes(), machine.offset_of(value),
                       allocations_[i]};
  }
  const ArenaGuard guard(machine.context().arena, reservations, &workspace);
  graph::run_node(graph_, node_, machine, machine.context().seed);
  for (size_t i = 0; i < reservations.size(); ++i) {
    if (reservations[i].bytes < ArenaGuard::kLeastBytes) continue;
    const graph::ValueId value = node_.results[i];
    const void* data = machine.get(value).const_data_ptr();
    allocations_[i] = guard.allocation_at(data);
    if (data == reservations[i].data) continue;
    at::Tensor placed = machine.allocate(value, graph_.type(value));
    dispatch::bytes_of(placed).copy_(dispatch::bytes_of(machine.get(value)));
    machine.set(value, std::move(placed));
  }
}

void OperatorStep::run(Machine& machine) const {
  if (!is_copy_ && !is_embedding_) {
    out_form_ ? graph::run_node(graph_, node_, machine, machine.context().seed, out_form_)
              : run_with_own_results(machine);
    return;
  }
  at::Tensor result = machine.allocate(writes[0], graph_.type(writes[0]));
  const at::Tensor source = machine.read(*node_.operand(0));
  if (is_copy_) {
    result.copy_(source);
  } else {
    const at::Tensor indices = machine.read(*node_.operand(1)).reshape(-1);
    at::Tensor rows = result.view({indices.size(0), source.size(1)});
    at::index_select_out(rows, source, 0, indices);
  }
  machine.set(writes[0], std::move(result));
}

}  // namespace headrace::compile
