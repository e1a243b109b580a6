// How capture must treat an operator, from its schema, its tags and a few lists of names.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string_view>

#include "headrace/graph/graph.h"

namespace headrace::graph {

enum class Role : std::uint8_t {
  metadata,    // touches no data: views, size queries, profiler ranges
  allocation,  // returns memory that its caller may fill without the dispatcher
  read,        // turns data into a number or a flag
  effect,      // returns nothing and writes nothing
  compute,
};

/// By the names of ATen's operators, without their namespace.
bool is_one_of(const Operator& op, std::initializer_list<std::string_view> names);

Role role_of(const Operator& op);

bool writes_argument(const Operator& op, size_t index);

/// Whether the result would be the same whatever the argument held, as for `zeros_like` and for
/// the target of `copy_`.
bool ignores_contents(const Operator& op, size_t index);

/// Whether zeros are no valid operands for it. On a GPU they fail an assertion, which ends the
/// process's use of the device.
bool rejects_zeros(const Operator& op);

/// Whether its results' shapes may depend on its operands' values.
bool has_dynamic_shape(const Operator& op);

/// Whether the node is linear in its operands that `vary`, as far as its operator shows.
bool is_linear(const Graph& graph, const Node& node, c10::function_ref<bool(ValueId)> varies);

}  // namespace headrace::graph
