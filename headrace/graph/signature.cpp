#include "headrace/graph/signature.h"

#include <ATen/ScalarOps.h>

#include <algorithm>
#include <string>

#include "headrace/base/text.h"
#include "headrace/dispatch/modes.h"
#include "headrace/graph/traits.h"

namespace headrace::graph {

std::optional<double> number_of(const Graph& graph, const Node& node) {
  if (node.arguments.size() <= kNumberArgument) return std::nullopt;
  const c10::IValue& number = node.arguments[kNumberArgument].constant;
  const bool is_wrapped = number.isTensor() && number.toTensor().defined() &&
                          dispatch::is_wrapped_number(number.toTensor());
  if (!is_wrapped && !number.isDouble() && !number.isInt()) return std::nullopt;
  const std::string& overload = node.op.schema().overload_name();
  if ((overload != "Tensor" && overload != "Scalar") || node.operand(0) == nullptr ||
      !is_one_of(node.op, {"add", "add_", "sub", "sub_", "rsub", "mul", "mul_", "div", "div_"})) {
    return std::nullopt;
  }
  // With these, an integer gives what the same number in floating point does.
  const c10::ScalarType dtype = node.operand(0)->type.dtype;
  if (!c10::isFloatingType(dtype) || graph.type(node.output()).dtype != dtype) return std::nullopt;
  if (!is_wrapped) return number.toScalar().toDouble();
  const at::Tensor& tensor = number.toTensor();
  if (tensor.scalar_type() == c10::kDouble) return *tensor.const_data_ptr<double>();
  if (tensor.scalar_type() != c10::kLong) return std::nullopt;
  return static_cast<double>(*tensor.const_data_ptr<int64_t>());
}

std::vector<double> numbers_of(const Graph& graph) {
  std::vector<double> numbers;
  for (const Node& node : graph.nodes) {
    if (const std::optional<double> number = number_of(graph, node)) numbers.push_back(*number);
  }
  return numbers;
}

void make_numbers_inputs(Capture& capture, const std::vector<bool>& varies) {
  Graph& graph = capture.graph;
  auto index = static_cast<size_t>(
      std::ranges::count(capture.sources, Source::Kind::constant, &Source::kind));
  auto next = varies.begin();
  for (Node& node : graph.nodes) {
    if (!number_of(graph, node) || !*next++) continue;
    const ValueId value = graph.add_value({.dtype = c10::kDouble, .is_number = true});
    capture.sources.push_back({.kind = Source::Kind::constant,
                               .index = index++,
                               .value = value,
                               .name = "number",
                               .is_temporary = true});
    node.op = find_operator(std::string(node.name()).c_str(), "Tensor");
    node.arguments[kNumberArgument] = Argument::of(graph.ref(value));
  }
}

at::Tensor number_tensor(double number) {
  const dispatch::Bypass bypass;
  return at::native::wrapped_scalar_tensor(number);
}

namespace {

void add_node(Signature& signature, const Graph& graph, const Node& node) {
  signature.add(node.op);
  signature.add(node.random.value_or(UINT64_MAX));
  signature.add(node.position);
  for (const bool flag : {node.backward, node.is_deferred, node.is_linear}) signature.add(flag);
  const bool has_number = number_of(graph, node).has_value();
  for (const Argument& argument : node.arguments) {
    if (!has_number || &argument != &node.arguments[kNumberArgument])
      signature.add(argument.constant, /*with_numbers=*/true);
    for (const Ref& ref : argument.refs) signature.add(ref);
    for (const ValueId update : argument.updates) signature.add(update);
  }
  for (const ValueId result : node.results) signature.add(result);
}

}  // namespace

void Signature::add_text(std::string_view text) {
  add(text.size());
  bytes_ += text;
}

void Signature::add(c10::IntArrayRef numbers) {
  add(static_cast<uint32_t>(numbers.size()));
  bytes_.append(reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(int64_t));
}

void Signature::add(const Operator& op) { add(std::hash<Operator>()(op)); }

void Signature::add(const TensorType& type) {
  add(type.sizes);
  add(type.strides);
  add(type.offset);
  bytes_ += {static_cast<char>(type.dtype), static_cast<char>(type.device.type()),
             static_cast<char>(type.device.index()), static_cast<char>(type.conjugate),
             static_cast<char>(type.negative)};
}

void Signature::add(const Ref& ref) {
  add(ref.value);
  add(ref.type);
}

void Signature::add(const c10::IValue& value, bool with_numbers) {
  if (value.isNone()) {
    add('n');
  } else if (value.isInt() || value.isBool()) {
    add(value.isInt() ? 'i' : 'b');
    add(value.isInt() ? value.toInt() : static_cast<int64_t>(value.toBool()));
  } else if (value.isDouble()) {
    add('d');
    add(value.toDouble());
  } else if (value.isList()) {
    add('[');
    for (const c10::IValue& item : value.toListRef()) add(item, with_numbers);
    add(']');
  } else if (value.isCapsule() || value.isObject()) {
    add('o');
    add(value.internalToPointer());
  } else if (!value.isTensor()) {
    add('t');
    add_text(value.isGenerator() ? "" : concat(value));
  } else if (const at::Tensor& tensor = value.toTensor();
             !tensor.defined() || tensor.is_same(placeholder())) {
    add(tensor.defined() ? 'p' : 'u');
  } else if (dispatch::is_wrapped_number(tensor)) {
    add('w');
    add(tensor.scalar_type());
    if (with_numbers)
      bytes_.append(static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes());
  } else {
    add('T');
    add(TensorType::of(tensor).at_offset(0));
  }
}

std::string key_of(const Operator& op, const Stack& arguments) {
  Signature key;
  key.add(op);
  key.add_text(dispatch::describe_modes());
  for (const c10::IValue& argument : arguments) key.add(argument, /*with_numbers=*/false);
  return std::move(key).take();
}

std::string computation_signature(const Capture& capture) {
  Signature signature;
  signature.add_text(dispatch::describe_modes());
  signature.add(capture.graph.nodes.size());
  for (const Node& node : capture.graph.nodes) add_node(signature, capture.graph, node);
  signature.add(capture.graph.values.size());
  for (const Value& value : capture.graph.values) signature.add(value.type);
  signature.add(capture.sources.size());
  for (const Source& source : capture.sources) {
    signature.add(source.kind);
    signature.add(source.index);
    signature.add(source.value);
    signature.add_text(source.name);
    signature.add(source.is_parameter);
    signature.add(source.requires_grad);
  }
  signature.add(capture.guards.size());
  for (const Guard& guard : capture.guards) signature.add(guard.ref);
  signature.add(capture.outputs.size());
  for (const Output& output : capture.outputs) {
    signature.add(output.ref);
    signature.add(output.requires_grad);
  }
  signature.add(capture.gradients.size());
  for (const Term& term : capture.gradients) {
    signature.add(term.source);
    signature.add(term.ref);
  }
  signature.add(capture.history);
  for (const Mark& mark : capture.marks) {
    signature.add_text(mark.name);
    signature.add(mark.position);
  }
  return std::move(signature).take();
}

std::string effect_signature(const Capture& capture) {
  Signature signature;
  signature.add(capture.updates.size());
  for (const Update& update : capture.updates) {
    signature.add(update.source);
    signature.add(update.ref);
  }
  for (const ValueId value : capture.kept) signature.add(value);
  return std::move(signature).take();
}

}  // namespace headrace::graph
