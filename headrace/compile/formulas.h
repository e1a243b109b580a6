// The operators that generated kernels can compute.
#pragma once

#include <optional>

#include "headrace/compile/expression.h"

namespace headrace::compile {

/// Nothing if the operator, its dtypes, its device or its options leave it to ATen.
std::optional<Formula> formula_of(const graph::Graph& graph, const graph::Node& node);

}  // namespace headrace::compile
