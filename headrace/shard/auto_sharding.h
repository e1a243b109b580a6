// Finds from a model's graph which dimension of each large weight to shard, so that its ranks
// communicate least.
#pragma once

#include <string_view>
#include <vector>

#include "headrace/compile/callable.h"
#include "headrace/shard/shard.h"

namespace headrace {
namespace graph {
struct Capture;
struct NamedTensor;
}  // namespace graph

namespace shard {

/// By the parameters' names, for a mesh of one axis with that many ranks. It leaves out those that
/// stay replicated.
std::map<std::string, Placement> choose_placements(const graph::Capture& capture, int ranks);

/// With a pattern for each name that matches no other.
ShardingPlan as_sharding_plan(const std::map<std::string, Placement>& placements);

/// Traces the subject, whose state and arguments may be on the meta device. `plan` must be "auto".
ShardingPlan find_sharding(const graph::Subject& subject, std::vector<graph::NamedTensor> arguments,
                           const Mesh& mesh, std::string_view plan);

ShardingPlan find_sharding(const detail::Callable& model, const std::vector<at::Tensor>& arguments,
                           const Mesh& mesh, std::string_view plan);

}  // namespace shard

/// With the `plan` "auto", which it finds from one call of the module on these arguments.
template <class Module>
Module shard_module(Module module, const Mesh& mesh, std::string_view plan,
                    const std::vector<at::Tensor>& arguments) {
  const ShardingPlan found =
      shard::find_sharding(detail::erase_module("shard_module", module), arguments, mesh, plan);
  return shard_module(std::move(module), mesh, found);
}

}  // namespace headrace
