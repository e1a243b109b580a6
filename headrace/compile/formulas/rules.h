// The tables that say what each operator computes, a file per family. To add an operator, add an
// entry to one and a case to tests/python/operator_cases.py.
#pragma once

#include <c10/core/WrapDimMinimal.h>

#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "headrace/compile/operands.h"

namespace headrace::compile {

using Computed = std::optional<Expression>;

/// Returns the first result, unless it sets that itself. An operator whose results are not all set
/// is left to ATen.
using Rule = Computed (*)(Operands&);

/// By the name of the out-of-place operator, such as "add".
using Rules = std::vector<std::pair<std::string_view, Rule>>;

Rules arithmetic_rules();
Rules activation_rules();
Rules assembly_rules();
Rules reduction_rules();
Rules normalization_rules();
Rules loss_rules();

/// An argument that names a dimension of `type`, counted from the front.
inline int64_t dim_in(const graph::TensorType& type, const c10::IValue& dim) {
  return c10::maybe_wrap_dim(dim.toInt(), type.dim());
}

inline Dims only(int64_t dim) { return Dims().set(dim); }

}  // namespace headrace::compile
