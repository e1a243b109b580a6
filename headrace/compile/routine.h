// One pass of a compiled function: a program, and the values that go in and come out.
#pragma once

#include <vector>

#include "headrace/compile/program.h"
#include "headrace/compile/report.h"

namespace headrace::compile {

/// The nodes of a capture's backward pass, as the one section of a stage. It receives the values
/// that they read, and its results are the gradients, one per term.
Sections backward_sections(const graph::Capture& capture);

/// Those of its forward pass, which also hand over the values that are `saved`.
Sections forward_sections(const graph::Capture& capture, const std::vector<ValueId>& saved);

/// Of a program that was made from either of those.
inline const Section& only_section(const Program& program) { return program.section(kForward); }

graph::Tensors run_routine(const Program& program, graph::Tensors inputs, const Context& context);

/// All but the inputs and outputs.
PassReport report_steps(const Program& program, const graph::Printer& print);

}  // namespace headrace::compile
