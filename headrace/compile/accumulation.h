// Steps that add a gradient's terms to its accumulator.
#pragma once

#include <memory>

#include "headrace/compile/step.h"

namespace headrace::compile {

std::unique_ptr<Step> make_accumulation(const graph::Capture& capture, const graph::Term& term);

/// Computes a term straight into its accumulator, in place of the node that produces it. Null
/// unless that node is a matmul, a grouped one, a sum of rows or an embedding's gradient.
std::unique_ptr<Step> make_direct_accumulation(const graph::Capture& capture,
                                               const graph::Term& term);

}  // namespace headrace::compile
