// Python numbers that a model computes with. One that changes from call to call, as an annealed
// coefficient does, becomes an input of the graph.
#pragma once

#include <optional>
#include <vector>

#include "headrace/graph/capture.h"

namespace headrace::graph {

inline constexpr size_t kNumberArgument = 1;

/// The number that the node adds, subtracts, multiplies or divides by, if it could be an input.
std::optional<double> number_of(const Graph& graph, const Node& node);

/// Those of all its nodes, in order.
std::vector<double> numbers_of(const Graph& graph);

/// Gives each of those numbers that `varies` a source. They follow the other constants, in order.
void make_numbers_inputs(Capture& capture, const std::vector<bool>& varies);

/// For such a source.
at::Tensor number_tensor(double number);

}  // namespace headrace::graph
