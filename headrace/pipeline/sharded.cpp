#include "headrace/pipeline/sharded.h"

#include <algorithm>
#include <set>
#include <utility>

#include "headrace/dispatch/sharded.h"
#include "headrace/runtime/replica_shards.h"
#include "headrace/shard/local_shard.h"
#include "headrace/shard/shard.h"

namespace headrace::pipeline {
namespace {

std::set<int> world_ranks(const comm::Communicator& peers) {
  std::set<int> ranks;
  for (int rank = 0; rank < peers.ranks(); ++rank) ranks.insert(peers.world_rank(rank));
  return ranks;
}

bool is_pending(const Placement& placement) { return std::holds_alternative<Partial>(placement); }

}  // namespace

void check_sharding(const Call& call, const runtime::Coordinator* coordinator) {
  for (const Input& input : call.inputs) {
    if (!dispatch::is_sharded(input.tensor)) continue;
    fail<ArgumentError>(call.name, ": argument \"", input.name, "\" is sharded. Pass its ",
                        "full_tensor, and give replicas their rows along a \"dp\" axis.");
  }
  const void* checked = nullptr;
  for (const auto& [name, tensor] : call.subject.state) {
    const dispatch::Payload* payload = dispatch::payload_of(tensor);
    if (payload == nullptr) continue;
    if (std::ranges::any_of(placements(tensor), is_pending)) {
      fail<ArgumentError>(call.name, ": \"", name, "\" is Partial, which a stage cannot train. ",
                          "Shard or replicate it.");
    }
    const void* mesh = payload->distribution()->mesh();
    if (std::exchange(checked, mesh) == mesh) continue;
    const std::set<int> ranks = world_ranks(*mesh_of(tensor).group().communicator());
    if (ranks.size() == 1 ||
        (coordinator != nullptr &&
         std::ranges::includes(world_ranks(coordinator->shard_peers()), ranks))) {
      continue;
    }
    fail<ArgumentError>(call.name, ": \"", name, "\" is sharded over ranks ", join(ranks),
                        ", which must all run the same stage. Pass a mesh, and ",
                        R"(shard over its axes other than "pp", as in mesh["tp"].)");
  }
}

const graph::NamedTensor* first_sharded(const Call& call) {
  const std::vector<graph::NamedTensor>& state = call.subject.state;
  const auto found = std::ranges::find_if(state, dispatch::is_sharded, &graph::NamedTensor::tensor);
  return found != state.end() ? &*found : nullptr;
}

Call with_shards(const Call& call) {
  Call local = call;
  for (auto& [name, tensor] : local.subject.state) {
    if (!dispatch::has_own_shard(tensor)) continue;
    local.key += dispatch::payload_of(tensor)->distribution()->key();
    tensor = runtime::shard_as_leaf(tensor);
  }
  return local;
}

void assemble_gradients(const Call& call, const Call& local_shards) {
  std::vector<at::Tensor> tensors;
  std::vector<at::Tensor> gradients;
  for (size_t i = 0; i < call.subject.state.size(); ++i) {
    const at::Tensor& tensor = call.subject.state[i].tensor;
    const at::Tensor& local_shard = local_shards.subject.state[i].tensor;
    if (local_shard.is_same(tensor) || !local_shard.grad().defined()) continue;
    tensors.push_back(tensor);
    gradients.push_back(dispatch::assemble_like(tensor, local_shard.grad()));
  }
  runtime::add_gradients(tensors, gradients);
}

graph::Subject with_whole_outputs(graph::Subject subject) {
  subject.run = [run = std::move(subject.run)](const std::vector<at::Tensor>& arguments) {
    graph::Result result = run(arguments);
    for (at::Tensor& output : result.outputs) output = dispatch::whole_of(output);
    return result;
  };
  return subject;
}

std::string find_empty_shard(const Call& call) {
  for (const auto& entry : call.subject.state) {
    const shard::LocalShard* own = shard::LocalShard::of(entry.tensor);
    if (own == nullptr || entry.tensor.numel() == 0) continue;
    layout::Coordinate last(own->grid()->shape().begin(), own->grid()->shape().end());
    for (auto& index : last) --index;
    if (layout::product_of(own->spec()->layout.local_sizes(last)) == 0) return entry.name;
  }
  return {};
}

}  // namespace headrace::pipeline
