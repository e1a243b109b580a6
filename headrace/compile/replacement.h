// Adds to a graph the nodes that take another's place.
#pragma once

#include <vector>

#include "headrace/graph/graph.h"

namespace headrace::compile {

/// The new nodes belong to the old one's pass and position. They draw from its random stream.
class Replacement {
 public:
  Replacement(graph::Graph& graph, const graph::Node& old) : graph_(&graph), old_(&old) {}

  /// Makes `result` by an operator such as "aten::add".
  graph::Ref call(graph::ValueId result, const char* name, const char* overload,
                  std::vector<graph::Argument> arguments);
  /// Makes `result` by an in-place operator that overwrites all of it. `rest` follow that operand.
  graph::Ref overwrite(graph::ValueId result, const char* name, const char* overload,
                       std::vector<graph::Argument> rest);
  /// Makes `result` from a tensor of any dtype and layout.
  graph::Ref copy(graph::ValueId result, const graph::Ref& from);

  /// These make a new value.
  graph::Ref make(const graph::TensorType& type, const char* name, const char* overload,
                  std::vector<graph::Argument> arguments);
  graph::Ref filled(const graph::TensorType& type, const c10::Scalar& value);
  /// `from` itself if it has that dtype.
  graph::Ref cast(const graph::Ref& from, c10::ScalarType dtype);

 private:
  graph::Graph* graph_;
  const graph::Node* old_;
};

}  // namespace headrace::compile
