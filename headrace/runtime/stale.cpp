#include "headrace/runtime/stale.h"

#include <algorithm>
#include <mutex>
#include <optional>
#include <span>
#include <unordered_map>

#include "headrace/dispatch/autograd.h"
#include "headrace/dispatch/phantom.h"
#include "headrace/dispatch/sharded.h"
#include "headrace/dispatch/withholding.h"

namespace headrace::runtime {
namespace {

struct Ownership {
  dispatch::WeakTensor tensor;  // which also keeps its address from being used again
  uint64_t pipeline = 0;
  std::vector<int> members;  // the pipeline's ranks, as the world numbers them
  std::vector<int> holders;
  std::optional<int64_t> stale_version;  // of this process's copy, unless it is a holder
  bool may_differ = false;               // from the holders'
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> gathered;
};

struct Ownerships {
  std::mutex mutex;
  std::unordered_map<const void*, Ownership> by_tensor;
};

Ownerships& ownerships() {
  static auto* const all = std::make_unique<Ownerships>().release();  // it may outlive Python
  return *all;
}

std::vector<int> members_of(const Coordinator& coordinator) {
  std::vector<int> members(coordinator.ranks());
  for (int rank = 0; rank < coordinator.ranks(); ++rank) {
    members[rank] = coordinator.pipeline_peers().world_rank(rank);
  }
  return members;
}

std::optional<Ownership> foreign_ownership(const at::Tensor& tensor,
                                           const Coordinator* coordinator) {
  const std::scoped_lock lock(ownerships().mutex);
  const auto found = ownerships().by_tensor.find(tensor.unsafeGetTensorImpl());
  if (found == ownerships().by_tensor.end() ||
      (coordinator != nullptr && found->second.pipeline == coordinator->token())) {
    return std::nullopt;
  }
  return found->second;
}

bool is_stale(const std::unordered_map<const void*, Ownership>& all, const at::Tensor& tensor) {
  const auto found = all.find(tensor.unsafeGetTensorImpl());
  return found != all.end() && found->second.may_differ &&
         found->second.stale_version == dispatch::version_of(tensor);
}

std::string describe_stale(const std::string& name) {
  return concat(
      "another process trains \"", name, "\", so this one's copy is stale. Call pipe(x) to ",
      "evaluate and pipe.save to save, and keep an EMA of pipe.parameters() alone. Or, on all ",
      "ranks, use the model inside pipe.gathered().");
}

void withdraw_gathered(const std::unordered_map<const void*, Ownership>& all,
                       const std::string& name, const at::Tensor& tensor) {
  const auto found = all.find(tensor.unsafeGetTensorImpl());
  for (size_t i = 0; found != all.end() && i < found->second.gathered.size(); ++i) {
    const auto storage = found->second.gathered[i].lock();
    if (storage && storage.get() != dispatch::memory_of(tensor))
      dispatch::withdraw(*storage, "Pipeline: " + describe_stale(name));
  }
}

// The model's tensors over each storage.
using Users = std::unordered_map<const void*, graph::Tensors>;

Users users_of(const Holdings& holdings) {
  Users users;
  for (const auto* list : {&holdings.parameters(), &holdings.buffers()}) {
    for (const auto& [name, tensor] : *list) {
      if (dispatch::is_plain(tensor) && !tensor.is_meta())
        users[dispatch::memory_of(tensor)].push_back(tensor);
    }
  }
  return users;
}

// Empty unless another tensor views its storage too.
std::span<const at::Tensor> users_among_aliases(const Users& users, const at::Tensor& tensor) {
  const auto found =
      dispatch::is_plain(tensor) ? users.find(dispatch::memory_of(tensor)) : users.end();
  if (found == users.end() || tensor.storage().use_count() <= found->second.size()) return {};
  return found->second;
}

}  // namespace

void note_gathered(const std::vector<graph::NamedTensor>& state) {
  const std::scoped_lock lock(ownerships().mutex);
  for (const auto& [name, tensor] : state) {
    const auto found = ownerships().by_tensor.find(tensor.unsafeGetTensorImpl());
    if (found == ownerships().by_tensor.end() || !found->second.stale_version ||
        !dispatch::is_plain(tensor))
      continue;
    found->second.gathered.push_back(tensor.storage().getWeakStorageImpl());
  }
}

void outdate_gathered(const std::string& name, const at::Tensor& tensor) {
  const std::scoped_lock lock(ownerships().mutex);
  withdraw_gathered(ownerships().by_tensor, name, tensor);
}

std::string stale_error(const std::string& name, const at::Tensor& tensor) {
  const std::scoped_lock lock(ownerships().mutex);
  const bool is_refused = dispatch::is_withheld(tensor) ||
                          (tensor.is_meta() && is_stale(ownerships().by_tensor, tensor));
  return is_refused ? describe_stale(name) : "";
}

StaleAccess::StaleAccess(std::vector<graph::NamedTensor> tensors) : tensors_(std::move(tensors)) {
  for (const graph::NamedTensor& each : tensors_) dispatch::give_back(each.tensor);
}

StaleAccess::~StaleAccess() {
  const std::scoped_lock lock(ownerships().mutex);
  for (const auto& [name, tensor] : tensors_) {
    if (is_stale(ownerships().by_tensor, tensor))
      dispatch::withhold(tensor, "Pipeline: " + describe_stale(name));
  }
}

void mark_stale(const Coordinator& coordinator, const Holdings& holdings, bool were_loaded) {
  if (coordinator.ranks() == 1) return;
  const std::vector<int> members = members_of(coordinator);
  const std::scoped_lock lock(ownerships().mutex);
  auto& all = ownerships().by_tensor;
  const size_t before = all.size();
  const Users users = users_of(holdings);
  for (const auto& [name, tensor] : holdings.parameters()) {
    Ownership ownership{.tensor = dispatch::WeakTensor(tensor),
                        .pipeline = coordinator.token(),
                        .members = members,
                        .holders = holdings.holders(name)};
    if (!holdings.holds(coordinator.rank(), name)) {
      ownership.stale_version = dispatch::version_of(tensor);
      ownership.may_differ = were_loaded || tensor.requires_grad() || is_stale(all, tensor);
    }
    if (ownership.may_differ && dispatch::is_plain(tensor)) {
      // A `state_dict` that was taken earlier would hold old values beside this rank's current
      // ones.
      withdraw_gathered(all, name, tensor);
      if (const auto own = users_among_aliases(users, tensor); !own.empty())
        dispatch::withdraw_from_aliases(own, "Pipeline: " + describe_stale(name));
    }
    all.insert_or_assign(tensor.unsafeGetTensorImpl(), std::move(ownership));
  }
  if (all.size() == before) return;
  std::erase_if(all, [](const auto& entry) { return !entry.second.tensor.lock().defined(); });
}

void refresh_stale(const std::string& caller, Coordinator* coordinator, const Holdings& holdings,
                   const std::vector<graph::NamedTensor>& state) {
  Holdings sources;
  std::vector<Need> needs;
  for (size_t i = 0; i < state.size(); ++i) {
    const auto& [name, tensor] = state[i];
    const std::optional<Ownership> ownership = foreign_ownership(tensor, coordinator);
    if (!ownership) continue;
    if (coordinator != nullptr && ownership->members == members_of(*coordinator)) {
      sources.assign(name, ownership->holders);
      for (const int rank : holdings.holders(name)) needs.push_back({.entry = i, .rank = rank});
    } else if (ownership->stale_version == dispatch::version_of(tensor)) {
      fail<ArgumentError>(caller, ": a pipeline of other ranks has trained \"", name, "\", and ",
                          "this process's copy is stale. Call save on that pipeline, and load ",
                          "the checkpoint into the model before you make this one.");
    }
  }
  if (coordinator == nullptr) return;
  for (const auto& [tensor, contents] : fetch(*coordinator, sources, state, std::move(needs))) {
    if (dispatch::is_placeholder(tensor) ||
        dispatch::shard_of(tensor).sizes() != contents.sizes()) {
      fail<ArgumentError>(caller, ": a pipeline with other stages has sharded the model over its ",
                          "replicas. Call save on that one, and load into a new model.");
    }
    overwrite_shard(tensor, contents);
  }
}

}  // namespace headrace::runtime
