#include "headrace/pipeline/distributed/holdings.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <span>
#include <utility>

#include "headrace/base/error.h"
#include "headrace/dispatch/copies.h"
#include "headrace/graph/relocation.h"

namespace headrace::pipeline {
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

}  // namespace headrace::pipeline
