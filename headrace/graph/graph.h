// The IR: a functional graph of ATen operators.
//
// A value is a buffer, written once. A view is no node but a `Ref`, a way to read a buffer. An
// in-place operator writes to a copy of its operand's buffer, and that copy is a new value.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/dispatch/interceptor.h"
#include "headrace/dispatch/tensor_type.h"

namespace headrace::graph {

using dispatch::Operator;
using dispatch::Stack;
using dispatch::TensorType;
using Tensors = std::vector<at::Tensor>;

using ValueId = int;
using NodeId = int;
/// Each new shape makes, copies and walks whole graphs, so a node's short lists are not on the
/// heap.
using ValueIds = c10::SmallVector<ValueId, 8>;

/// In a `Ref`, a tensor whose contents do not matter. Among results, one that is dropped.
inline constexpr ValueId kBlank = -1;
inline constexpr NodeId kNoNode = -1;

struct Value {
  TensorType type;  // at offset 0
  NodeId producer = kNoNode;
  bool depends_on_weights = false;
  bool depends_on_buffers = false;
  bool depends_on_batch = false;  // or on random numbers
  /// A weight in half precision, which is made once for all the micro-batches of a call.
  bool is_weight_cast = false;

  [[nodiscard]] bool varies() const {
    return depends_on_weights || depends_on_buffers || depends_on_batch;
  }
};

struct Ref {
  ValueId value = kBlank;
  TensorType type;  // its offset counts from the value's first element
};

using Refs = c10::SmallVector<Ref, 1>;

struct Argument {
  c10::IValue constant;  // with `placeholder()` for each tensor of the graph
  Refs refs;             // those tensors, in order
  /// If the operator writes to them, the value that each one's buffer becomes.
  std::vector<ValueId> updates;

  static Argument of(Ref ref);
};

struct Node {
  Operator op;
  std::vector<Argument> arguments;
  /// One per returned tensor. One that is float32 where the operator gives half precision should
  /// not be rounded on the way.
  ValueIds results;
  std::optional<uint64_t> random;  // which of the micro-batch's random streams it draws from
  bool backward = false;
  /// Of a backward node: it does the forward pass's work, so that the results are not held. A
  /// checkpoint's recomputation does, and so does a chunked loss.
  bool is_deferred = false;
  bool is_recomputed = false;  // a copy of a node of an earlier pass, whose result is not kept
  /// Of a backward node: it is part of one of autograd's own formulas, and so linear in gradients.
  bool is_linear = false;
  bool has_effect = false;  // an assertion, say: kept though nothing reads it
  /// The position in the forward pass of this operator, or of the one it differentiates.
  int position = 0;
  const std::string* line = nullptr;  // of the model's code, if known. It is never freed.

  [[nodiscard]] std::string_view name() const { return op.schema().name(); }
  /// Whether it belongs to the model's forward pass, whenever it runs.
  [[nodiscard]] bool is_forward() const { return !backward || is_deferred; }
  /// The single tensor at argument `index`, or null.
  [[nodiscard]] const Ref* operand(size_t index) const;
  /// Null if the operator has no such argument.
  [[nodiscard]] const Argument* argument(std::string_view name) const;
  /// The first tensor of that argument. Throws `Error` if it has none.
  [[nodiscard]] const Ref& operand_named(std::string_view name) const;
  /// What it reads, with repeats.
  [[nodiscard]] ValueIds inputs() const;
  [[nodiscard]] ValueIds outputs() const;
  /// The first of those. Throws `Error` if it has none.
  [[nodiscard]] ValueId output() const;
  /// Replaces the values that it reads or writes, as far as `names` has them.
  void rename(const std::map<ValueId, ValueId>& names);
};

/// Nodes are in an order in which they can run.
struct Graph {
  std::vector<Value> values;
  std::vector<Node> nodes;

  ValueId add_value(const TensorType& type);
  /// Becomes the producer of its outputs, which inherit what its inputs depend on.
  void add_node(Node node);
  /// Passes each node in turn to `emit`, which adds it, or others in its place.
  void rebuild(c10::function_ref<void(Node)> emit);

  [[nodiscard]] Ref ref(ValueId value) const { return {.value = value, .type = type(value)}; }
  [[nodiscard]] const TensorType& type(ValueId value) const { return values[value].type; }
  /// Null for the graph's own inputs.
  [[nodiscard]] const Node* producer(ValueId value) const;
  /// For each value, whether it is one of `roots` or is needed to compute one.
  [[nodiscard]] std::vector<bool> ancestors(std::span<const ValueId> roots) const;
  /// For each value, whether it is one of `roots` or is computed from one.
  [[nodiscard]] std::vector<bool> descendants(std::span<const ValueId> roots) const;
};

const at::Tensor& placeholder();

/// What the node's operator is called with, with a phantom for each operand.
Stack phantom_arguments(const Node& node);

Operator find_operator(const char* name, const char* overload = "");

/// Calls `visit` on each tensor in a value or a list, undefined ones too.
void for_each_tensor(const c10::IValue& value, c10::function_ref<void(const at::Tensor&)> visit);

/// A copy with each tensor replaced, undefined ones too.
c10::IValue map_tensors(const c10::IValue& value,
                        c10::function_ref<at::Tensor(const at::Tensor&)> replace);

}  // namespace headrace::graph
