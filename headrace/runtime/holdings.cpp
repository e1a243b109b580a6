#include "headrace/runtime/holdings.h"

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <numeric>
#include <set>
#include <span>
#include <unordered_set>
#include <utility>

#include "headrace/base/error.h"
#include "headrace/comm/message.h"
#include "headrace/dispatch/copies.h"
#include "headrace/dispatch/phantom.h"
#include "headrace/dispatch/sharded.h"
#include "headrace/graph/relocation.h"
#include "headrace/runtime/records.h"

namespace headrace::runtime {
namespace {

bool is_of_loss(const graph::NamedTensor& entry) { return entry.name.starts_with("loss_fn."); }

// By entry of the state.
std::vector<std::set<int>> readers_of(const Plan& plan, const graph::Subject& subject,
                                      bool is_eager) {
  std::unordered_map<std::string, std::set<int>> by_name;
  std::set<int> everyone;
  for (const StagePlan& stage : plan.stages) {
    for (const std::string& name : stage.parameters) by_name[name].insert(stage.rank);
    everyone.insert(stage.rank);
  }
  const int last = plan.stages.back().rank;
  int neighbour = plan.stages.front().rank;
  std::vector<std::set<int>> readers;
  for (const graph::NamedTensor& entry : subject.state) {
    if (readers.size() >= subject.parameters) {
      readers.push_back(is_eager && is_of_loss(entry) ? std::set{last} : everyone);
      continue;
    }
    std::set<int>& own = readers.emplace_back(by_name[entry.name]);
    if (own.empty()) own = {is_of_loss(entry) ? last : neighbour};
    neighbour = *own.begin();
  }
  return readers;
}

// PyTorch's optimizers refuse an empty list, so a rank with no parameter shares the smallest.
void leave_none_empty(std::vector<std::set<int>>& readers, const graph::Subject& subject,
                      int ranks) {
  std::set<int> holders;
  std::optional<size_t> smallest;
  const auto weight = [&](size_t i) {
    return std::pair(!subject.state[i].tensor.requires_grad(), subject.state[i].tensor.numel());
  };
  for (size_t i = 0; i < subject.parameters; ++i) {
    if (is_of_loss(subject.state[i])) continue;
    holders.insert(readers[i].begin(), readers[i].end());
    if (!smallest || weight(i) < weight(*smallest)) smallest = i;
  }
  for (int rank = 0; smallest && rank < ranks; ++rank) {
    if (!holders.contains(rank)) readers[*smallest].insert(rank);
  }
}

}  // namespace

Holdings::Holdings(const Plan& plan, const graph::Subject& subject, bool is_eager)
    : everyone_(plan.schedule.ranks()) {
  std::iota(everyone_.begin(), everyone_.end(), 0);
  std::vector<std::set<int>> readers = readers_of(plan, subject, is_eager);
  leave_none_empty(readers, subject, plan.schedule.ranks());
  std::vector<size_t> all(subject.state.size());
  std::iota(all.begin(), all.end(), 0);
  for (const std::vector<size_t>& group :
       dispatch::overlapping_groups(graph::tensors_at(subject.state, all))) {
    std::set<int> ranks;
    for (const size_t i : group) ranks.insert(readers[i].begin(), readers[i].end());
    for (const size_t i : group) assign(subject.state[i].name, {ranks.begin(), ranks.end()});
  }
  for (const graph::NamedTensor& entry : std::span(subject.state).first(subject.parameters)) {
    places_.emplace(entry.tensor.unsafeGetTensorImpl(), parameters_.size());
    parameters_.push_back(entry);
  }
  std::set<const void*> storages;
  for (const auto& [name, tensor] : parameters_) {
    if (dispatch::is_plain(tensor)) storages.insert(dispatch::memory_of(tensor));
  }
  for (const graph::NamedTensor& entry : std::span(subject.state).subspan(subject.parameters)) {
    if (dispatch::is_plain(entry.tensor) && storages.contains(dispatch::memory_of(entry.tensor)))
      buffers_.push_back(entry);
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

const std::vector<int>& Holdings::holders(const std::string& name) const {
  const auto found = ranks_.find(name);
  return found == ranks_.end() ? everyone_ : found->second;
}

const graph::NamedTensor* Holdings::find(const at::Tensor& tensor) const {
  const auto found = places_.find(tensor.unsafeGetTensorImpl());
  return found == places_.end() ? nullptr : &parameters_[found->second];
}

// A new parameter may have been made from a stale copy, as weight_norm makes them.
void Holdings::follow(std::string_view caller, const std::vector<graph::NamedTensor>& parameters) {
  for (const auto& [name, tensor] : parameters) {
    if (find(tensor) != nullptr) continue;
    fail<ArgumentError>(caller, ": the parameter \"", name, "\" is new since the model was shared ",
                        "out among the processes. Change the model before the first call, or ",
                        "load a checkpoint into it, change it, and make a new pipeline.");
  }
  std::vector<std::pair<std::string, std::vector<int>>> renamed;
  for (const auto& [name, tensor] : parameters) {
    std::string& known = parameters_[places_.at(tensor.unsafeGetTensorImpl())].name;
    if (known == name) continue;
    renamed.emplace_back(name, holders(known));
    ranks_.erase(std::exchange(known, name));
  }
  for (auto& [name, ranks] : renamed) assign(name, std::move(ranks));
}

namespace {

using State = std::vector<graph::NamedTensor>;

at::Tensor shard_without_history(const at::Tensor& tensor) {
  const c10::NoGradGuard no_grad;
  return dispatch::shard_of(tensor);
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
void take_first(comm::Communicator& peers, const at::Tensor& tensor) {
  if (peers.ranks() == 1) return;
  comm::Message own;
  if (peers.rank() == 0) own.tensors = {tensor.variable_data()};
  const comm::Message first = comm::broadcast(peers, own);
  if (peers.rank() != 0) overwrite(tensor, first.tensors.at(0));
}

// `written` has this rank's tensors, which may have taken the place of the state's.
void adopt_first(const Messages& gathered, size_t self, State& written, const State& state) {
  std::unordered_set<std::string> seen;
  for (size_t rank = 0; rank < gathered.size(); ++rank) {
    for (const auto& [name, contents] : unpack_named(gathered[rank])) {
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

void broadcast_state(Coordinator& coordinator, const Holdings& holdings, const State& state) {
  Facts facts;
  for (const graph::NamedTensor& entry : state) {
    facts.push_back(fact_of(entry));
    if (!is_spread_over(entry.tensor, coordinator.replica_peers())) continue;
    facts.push_back({Fact::About::replicas, "a tensor that is sharded over \"dp\"", entry.name});
  }
  coordinator.sync({.topic = "copying the weights", .facts = std::move(facts)});
  const auto busy = coordinator.pipeline_peers().keep_busy();
  for (const auto& [name, tensor] : state) {
    if (!holdings.holds(coordinator.rank(), name) || !tensor.is_leaf() || tensor.is_meta() ||
        dispatch::is_placeholder(tensor))
      continue;
    const std::vector<int>& holders = holdings.holders(name);  // none before there is a plan
    const at::Tensor local_shard = shard_without_history(tensor);
    take_first(holders.empty() ? coordinator.pipeline_peers()
                               : *coordinator.pipeline_peers().among(holders),
               local_shard);
    if (!dispatch::is_sharded(tensor)) take_first(coordinator.shard_peers(), local_shard);
    if (!is_spread_over(tensor, coordinator.replica_peers()))
      take_first(coordinator.replica_peers(), local_shard);
  }
}

void check_tied_copies(const std::string& caller, Coordinator& coordinator,
                       const Holdings& holdings, const ReplicaShards& shards) {
  constexpr int64_t kSampledElements = 1024;
  std::vector<std::string> names;
  std::vector<std::string> own;
  for (const auto& [name, tensor] : holdings.parameters()) {
    if (holdings.holders(name).size() == 1) continue;
    names.push_back(name);
    const ReplicaShards::Shard* shard = shards.find(tensor);
    own.push_back(holdings.holds(coordinator.rank(), name)
                      ? checksum_of(shard != nullptr ? shard->local : shard_without_history(tensor),
                                    kSampledElements)
                      : "");
  }
  if (names.empty()) return;
  std::vector<std::vector<std::string>> all;
  for (const comm::Message& message : coordinator.sync_pipeline(
           {.topic = "comparing tied weights", .to_pipeline = {{.text = encode(own)}}})) {
    all.push_back(decode<std::vector<std::string>>(message.text));
  }
  for (size_t i = 0; i < names.size(); ++i) {
    const std::vector<int>& holders = holdings.holders(names[i]);
    if (std::ranges::all_of(holders, [&](int rank) { return all[rank][i] == all[holders[0]][i]; }))
      continue;
    fail(caller, ": the ranks' copies of \"", names[i], "\" have drifted apart. Give it the same ",
         "optimizer settings on each, clip with pipe.clip_grad_norm, and load a checkpoint.");
  }
}

std::vector<std::pair<at::Tensor, at::Tensor>> fetch(Coordinator& coordinator,
                                                     const Holdings& holdings, const State& state,
                                                     std::vector<Need> needs) {
  std::erase_if(
      needs, [&](const Need& need) { return holdings.holds(need.rank, state[need.entry].name); });
  if (needs.empty()) return {};
  std::vector<State> sent(coordinator.ranks());
  for (Need& need : needs) need.is_staged = false;
  for (const auto [entry, rank, is_staged] : std::set(needs.begin(), needs.end())) {
    if (holdings.first_holder(state[entry].name) == coordinator.rank()) {
      sent[rank].push_back({state[entry].name, shard_without_history(state[entry].tensor)});
    }
  }
  Coordinator::SyncPoint point{.topic = "fetching parameters"};
  for (const State& each : sent) point.to_pipeline.push_back(pack_named(each));
  std::vector<std::pair<at::Tensor, at::Tensor>> fetched;
  for (const comm::Message& message : coordinator.sync_pipeline(std::move(point))) {
    for (const auto& [name, contents] : unpack_named(message)) {
      fetched.emplace_back(std::ranges::find(state, name, &graph::NamedTensor::name)->tensor,
                           contents);
    }
  }
  return fetched;
}

void overwrite_shard(const at::Tensor& tensor, const at::Tensor& contents) {
  if (tensor.is_meta()) {
    dispatch::replace_data(tensor, dispatch::assemble_like(tensor, contents));
  } else {
    overwrite(shard_without_history(tensor), contents);
  }
}

FetchedWeights::FetchedWeights(Coordinator& coordinator, const Holdings& holdings,
                               const State& state, std::vector<Need> needs) {
  for (const auto& [tensor, contents] : fetch(coordinator, holdings, state, std::move(needs))) {
    swaps_.emplace_back(tensor, dispatch::assemble_like(tensor, contents));
  }
}

void share_buffers(Coordinator& coordinator, State written, bool is_alike, const State& state) {
  constexpr std::string_view kTopic = "sharing buffers";
  const auto copies = [&] {
    State all = written;
    for (graph::NamedTensor& each : all) each.tensor = dispatch::snapshot(each.tensor);
    return pack_named(all);
  };
  if (!is_alike && coordinator.ranks() > 1) {
    adopt_first(coordinator.sync_pipeline({.topic = kTopic, .to_pipeline = {copies()}}),
                coordinator.rank(), written, state);
  }
  if (coordinator.replicas() == 1) written.clear();
  adopt_first(coordinator.sync({.topic = kTopic, .to_replicas = copies()}).replicas,
              coordinator.replica(), written, state);
}

}  // namespace headrace::runtime
