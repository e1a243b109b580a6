#include "headrace/pipeline/distributed/holdings.h"

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <numeric>
#include <set>
#include <unordered_set>
#include <utility>

#include "headrace/comm/collectives.h"
#include "headrace/dispatch/copies.h"
#include "headrace/dispatch/sharded.h"

namespace headrace::pipeline {
namespace {

using State = std::vector<graph::NamedTensor>;

// By entry of the state.
std::vector<std::set<int>> readers_of(const Plan& plan, const graph::Subject& subject) {
  std::unordered_map<std::string, std::set<int>> by_name;
  for (const StagePlan& stage : plan.stages) {
    for (const std::string& name : stage.parameters) by_name[name].insert(stage.rank);
  }
  std::vector<std::set<int>> readers(subject.state.size());
  int neighbour = plan.stages.front().rank;
  for (size_t i = 0; i < subject.parameters; ++i) {
    const std::string& name = subject.state[i].name;
    readers[i] = by_name[name];
    if (readers[i].empty()) {
      readers[i] = {name.starts_with("loss_fn.") ? plan.stages.back().rank : neighbour};
    }
    neighbour = *readers[i].begin();
  }
  for (size_t i = subject.parameters; i < readers.size(); ++i) {
    for (const StagePlan& stage : plan.stages) readers[i].insert(stage.rank);
  }
  return readers;
}

at::Tensor piece_without_history(const at::Tensor& tensor) {
  const c10::NoGradGuard no_grad;
  return dispatch::piece_of(tensor);
}

void overwrite(const at::Tensor& tensor, const at::Tensor& contents) {
  if (dispatch::is_plain(tensor) && dispatch::TensorType::of(contents).describes(tensor)) {
    const dispatch::Bypass bypass;
    dispatch::bytes_of(tensor).copy_(dispatch::bytes_of(contents));
  } else {
    const c10::InferenceMode same_kind(tensor.is_inference());
    tensor.set_data(dispatch::copy_to(contents, tensor.device()));
  }
}

// One tensor at a time, so that it needs memory for no more.
void take_first(comm::Peers& peers, const at::Tensor& tensor) {
  if (peers.ranks() == 1) return;
  comm::Message own;
  if (peers.rank() == 0) own.tensors = {tensor.variable_data()};
  const comm::Message first = comm::broadcast(peers, 0, own);
  peers.flush();
  if (peers.rank() != 0) overwrite(tensor, first.tensors.at(0));
}

// `written` has this rank's tensors, which may have taken the place of the state's.
void adopt_first(const Messages& heard, size_t self, State& written, const State& state) {
  std::unordered_set<std::string> seen;
  for (size_t rank = 0; rank < heard.size(); ++rank) {
    for (const auto& [name, contents] : unpack_named(heard[rank])) {
      if (!seen.insert(name).second || rank == self) continue;
      auto own = std::ranges::find(written, name, &graph::NamedTensor::name);
      if (own == written.end()) {
        const auto entry = std::ranges::find(state, name, &graph::NamedTensor::name);
        if (entry == state.end()) continue;
        own = written.insert(own, *entry);
      }
      overwrite(own->tensor, contents);
    }
  }
}

}  // namespace

Holdings::Holdings(const Plan& plan, const graph::Subject& subject) {
  const std::vector<std::set<int>> readers = readers_of(plan, subject);
  std::vector<size_t> all(subject.state.size());
  std::iota(all.begin(), all.end(), 0);
  for (const std::vector<size_t>& group :
       dispatch::overlapping_groups(graph::tensors_at(subject.state, all))) {
    std::set<int> ranks;
    for (const size_t i : group) ranks.insert(readers[i].begin(), readers[i].end());
    for (const size_t i : group) ranks_[subject.state[i].name].assign(ranks.begin(), ranks.end());
  }
}

bool Holdings::holds(int rank, const std::string& name) const {
  const auto found = ranks_.find(name);
  return found == ranks_.end() || std::ranges::binary_search(found->second, rank);
}

int Holdings::first_holder(const std::string& name) const {
  const auto found = ranks_.find(name);
  return found == ranks_.end() ? 0 : found->second.front();
}

void even_out(Crew& crew, const Holdings& holdings, const State& state) {
  Facts facts;
  for (const graph::NamedTensor& entry : state) facts.push_back(fact_of(entry));
  crew.meet({.topic = "copying the weights", .facts = std::move(facts)});
  const auto busy = crew.pipeline_peers().keep_busy();
  for (const auto& [name, tensor] : state) {
    if (!holdings.holds(crew.rank(), name) || !tensor.is_leaf() || tensor.is_meta()) continue;
    std::vector<int> holders;
    for (int rank = 0; rank < crew.ranks(); ++rank) {
      if (holdings.holds(rank, name)) holders.push_back(rank);
    }
    const at::Tensor piece = piece_without_history(tensor);
    take_first(*crew.pipeline_peers().among(holders), piece);
    if (!dispatch::is_sharded(tensor)) take_first(crew.shard_peers(), piece);
    take_first(crew.replica_peers(), piece);
  }
}

Loan::Loan(Crew& crew, const Holdings& holdings, const State& state, std::vector<Need> needs) {
  std::erase_if(
      needs, [&](const Need& need) { return holdings.holds(need.rank, state[need.entry].name); });
  if (needs.empty()) return;
  std::vector<State> lent(crew.ranks());
  for (const auto [entry, rank] : std::set(needs.begin(), needs.end())) {
    if (holdings.first_holder(state[entry].name) == crew.rank()) {
      lent[rank].push_back({state[entry].name, piece_without_history(state[entry].tensor)});
    }
  }
  Crew::Meeting meeting{.topic = "lending parameters"};
  for (const State& each : lent) meeting.to_pipeline.push_back(pack_named(each));
  for (const comm::Message& message : crew.meet_pipeline(std::move(meeting))) {
    for (const auto& [name, contents] : unpack_named(message)) {
      const at::Tensor& tensor = std::ranges::find(state, name, &graph::NamedTensor::name)->tensor;
      const dispatch::Payload* payload = dispatch::payload_of(tensor);
      swaps_.emplace_back(tensor, payload ? payload->distribution()->assemble(contents) : contents);
    }
  }
}

void share_buffers(Crew& crew, State written, bool is_alike, const State& state) {
  constexpr std::string_view kTopic = "sharing buffers";
  const auto copies = [&] {
    State all = written;
    for (graph::NamedTensor& each : all) each.tensor = dispatch::snapshot(each.tensor);
    return pack_named(all);
  };
  if (!is_alike && crew.ranks() > 1) {
    adopt_first(crew.meet_pipeline({.topic = kTopic, .to_pipeline = {copies()}}), crew.rank(),
                written, state);
  }
  if (crew.replicas() > 1) {
    adopt_first(crew.meet({.topic = kTopic, .to_replicas = copies()}).replicas, crew.replica(),
                written, state);
  }
}

}  // namespace headrace::pipeline
