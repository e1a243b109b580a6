// Rewrites a micro-batch's graph so that experts stay in their shards, and its tokens go to them.
//
// Experts are matrices that only grouped matmuls read. Those run where the experts are, and so does
// all that lies between two of them and treats each row on its own. So a layer's tokens travel
// twice in each pass.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "headrace/comm/communicator.h"
#include "headrace/graph/capture.h"
#include "headrace/graph/cut.h"
#include "headrace/runtime/parameters.h"

namespace headrace::pipeline {

/// A tensor of the state whose first dimension the replicas divide.
struct ExpertShard {
  int64_t experts = 0;          // that this rank has
  std::vector<bool> is_holder;  // by stage
};

/// Those that the user has sharded so, by entry of the state. `placement` has each stage's rank.
std::map<size_t, ExpertShard> find_expert_shards(const std::vector<graph::NamedTensor>& state,
                                                 const runtime::Parameters& parameters,
                                                 const std::vector<int>& placement);

/// Returns the sources that are now those shards. Any that is
/// used in another way stays as it is, and must be gathered.
std::vector<size_t> send_tokens_to_experts(graph::Capture& capture, const graph::Cut& cut,
                                           const std::map<size_t, ExpertShard>& shards,
                                           const std::shared_ptr<comm::Communicator>& replicas);

}  // namespace headrace::pipeline
