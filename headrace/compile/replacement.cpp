#include "headrace/compile/replacement.h"

#include <utility>

namespace headrace::compile {

graph::Ref Replacement::call(graph::ValueId result, const char* name, const char* overload,
                             std::vector<graph::Argument> arguments) {
  const graph::Operator op = graph::find_operator(name, overload);
  graph_->add_node(
      {.op = op,
       .arguments = std::move(arguments),
       .results = {op.schema().is_mutable() ? graph::kBlank : result},
       .random = op.hasTag(at::Tag::nondeterministic_seeded) ? old_->random : std::nullopt,
       .backward = old_->backward,
       .is_deferred = old_->is_deferred,
       .position = old_->position});
  return graph_->ref(result);
}

graph::Ref Replacement::overwrite(graph::ValueId result, const char* name, const char* overload,
                                  std::vector<graph::Argument> rest) {
  rest.insert(rest.begin(), {.constant = graph::placeholder(),
                             .refs = {{.type = graph_->type(result)}},
                             .updates = {result}});
  return call(result, name, overload, std::move(rest));
}

graph::Ref Replacement::copy(graph::ValueId result, const graph::Ref& from) {
  return overwrite(result, "aten::copy_", "", {graph::Argument::of(from), {.constant = false}});
}

graph::Ref Replacement::make(const graph::TensorType& type, const char* name, const char* overload,
                             std::vector<graph::Argument> arguments) {
  return call(graph_->add_value(type), name, overload, std::move(arguments));
}

graph::Ref Replacement::filled(const graph::TensorType& type, const c10::Scalar& value) {
  return overwrite(graph_->add_value(type), "aten::fill_", "Scalar", {{.constant = value}});
}

graph::Ref Replacement::cast(const graph::Ref& from, c10::ScalarType dtype) {
  if (from.type.dtype == dtype) return from;
  return copy(
      graph_->add_value(graph::TensorType::contiguous(from.type.sizes, dtype, from.type.device)),
      from);
}

}  // namespace headrace::compile
