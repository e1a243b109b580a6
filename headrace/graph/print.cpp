#include "headrace/graph/print.h"

#include <array>
#include <ostream>

#include "headrace/base/text.h"

namespace headrace::graph {

Printer::Printer(const Capture& capture) : capture_(capture), names_(capture.graph.values.size()) {
  for (const Source& source : capture.sources) {
    const bool is_unique = source.kind != Source::Kind::constant;
    names_[source.value] = is_unique ? source.name : concat(source.name, source.value);
  }
}

std::string Printer::value(ValueId id) const {
  if (id == kBlank) return "blank";
  return names_[id].empty() ? concat('%', id) : concat('%', names_[id]);
}

std::string Printer::values(c10::ArrayRef<ValueId> ids) const {
  std::vector<std::string> parts;
  parts.reserve(ids.size());
  for (const ValueId id : ids) parts.push_back(concat(value(id), ": ", capture_.graph.type(id)));
  return join(parts);
}

std::string Printer::ref(const Ref& ref) const {
  const bool is_whole = ref.value != kBlank && ref.type == capture_.graph.type(ref.value);
  return is_whole ? value(ref.value) : concat(value(ref.value), " as ", ref.type);
}

std::string Printer::argument(const Argument& argument, const c10::IValue& part,
                              size_t& next) const {
  if (part.isList()) {
    std::vector<std::string> items;
    for (const c10::IValue& item : part.toListRef()) {
      items.push_back(this->argument(argument, item, next));
    }
    return concat('[', join(items), ']');
  }
  if (!part.isTensor()) return concat(part);
  const at::Tensor& tensor = part.toTensor();
  if (!tensor.is_same(placeholder()))
    return tensor.defined() ? concat(c10::IValue(tensor.item())) : "None";
  return concat(argument.updates.empty() ? "" : "copy ", ref(argument.refs[next++]));
}

std::string Printer::node(const Node& node) const {
  std::vector<std::string> arguments;
  for (const Argument& each : node.arguments) {
    size_t next = 0;
    arguments.push_back(argument(each, each.constant, next));
  }
  const ValueIds outputs = node.outputs();
  return concat(values(outputs), outputs.empty() ? "" : " = ", node.op.operator_name(), '(',
                join(arguments), ')', node.random ? concat(" random ", *node.random) : "");
}

std::string Printer::term(const Term& term) const {
  return concat("grad ", value(capture_.sources[term.source].value), " += ", ref(term.ref));
}

std::ostream& operator<<(std::ostream& out, const Capture& capture) {
  constexpr std::array kKinds{"argument", "state", "constant", "cotangent"};
  const Printer print(capture);
  for (const Source& source : capture.sources) {
    out << print.values({source.value}) << " = " << kKinds.at(static_cast<size_t>(source.kind))
        << '\n';
  }
  for (const bool backward : {false, true}) {
    out << (backward ? "backward:\n" : "forward:\n");
    for (const Node& node : capture.graph.nodes) {
      if (node.backward == backward) out << "  " << print.node(node) << '\n';
    }
  }
  for (const Guard& guard : capture.guards) {
    out << "guard " << print.ref(guard.ref) << " for " << guard.reason << '\n';
  }
  for (const Output& output : capture.outputs) out << "return " << print.ref(output.ref) << '\n';
  for (const Term& term : capture.gradients) out << print.term(term) << '\n';
  for (const Update& update : capture.updates) {
    out << "update " << print.value(capture.sources[update.source].value) << " = "
        << print.ref(update.ref) << '\n';
  }
  return out;
}

}  // namespace headrace::graph
