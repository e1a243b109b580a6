// What an operator in an eager layer was told besides its operands, in a form that is the same for
// any number of rows unless the layer counts them.
#pragma once

#include <cstdint>

#include "headrace/graph/graph.h"

namespace headrace::pipeline {

/// Of the Python numbers among its arguments, which sizes and dimensions are not. 0 if it has none.
uint64_t digest_numbers(const graph::Operator& op, const graph::Stack& arguments);

/// Of the operator with its dimensions, indices and flags, but for the sizes that include the rows.
uint64_t digest_settings(const graph::Operator& op, const graph::Stack& arguments);

/// Whether one of those equals `rows`, or a size does that is not the first.
bool mentions_rows(const graph::Operator& op, const graph::Stack& arguments, int64_t rows);

}  // namespace headrace::pipeline
