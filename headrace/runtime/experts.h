// The operators of expert parallelism: tokens go to the replicas that hold their experts, are
// computed on there, and come back.
//
// How many tokens a replica gets is known only as the step runs, and a graph's types are fixed. So
// those rows are kept behind a tensor of the type that they had at home, which has no data of its
// own and is read only by these operators.
#pragma once

#include <memory>
#include <string>

#include "headrace/comm/communicator.h"
#include "headrace/graph/graph.h"

namespace headrace::runtime {

/// Makes the nodes, for experts that the `replicas` hold as `Tensor::chunk` divides them. None has
/// its results yet.
class ExpertNodes {
 public:
  ExpertNodes(std::shared_ptr<comm::Communicator> replicas, int64_t experts)
      : replicas_(std::move(replicas)), experts_(experts) {}

  /// `rows` are sorted by expert, and each one's end at its place in `offsets`. The result has the
  /// contiguous type of `rows`.
  [[nodiscard]] graph::Node dispatch(const graph::Ref& rows, const graph::Ref& offsets) const;
  /// Takes all of a value that is with the experts. The result has the same type.
  [[nodiscard]] graph::Node combine(const graph::Ref& rows) const;

 private:
  std::shared_ptr<comm::Communicator> replicas_;
  int64_t experts_;
};

/// The same for rows that are with the experts: a grouped matmul, or an operator that treats each
/// row on its own. So is its `result`, if that is a matrix.
graph::Node on_experts(const graph::Node& node, const graph::TensorType& result);

/// Whether it is a dispatch or a combine.
bool exchanges_tokens(const graph::Operator& op);

/// Whether its result is with the experts, and so cannot go to another stage.
bool stays_with_experts(const graph::Graph& graph, graph::ValueId value);

/// In place of a dispatch or a combine, on a rank that has failed. The other replicas then stop.
void skip_exchange(const graph::Node& node);

/// What a replica does to the others' tokens must be what they would do. Empty for other nodes.
std::string describe_expert_work(const graph::Node& node);

}  // namespace headrace::runtime
