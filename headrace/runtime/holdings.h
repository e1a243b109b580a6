// Which ranks hold which parameters, and how their copies are kept alike where they must be.
#pragma once

#include <deque>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "headrace/graph/relocation.h"
#include "headrace/graph/subject.h"
#include "headrace/plan/plan.h"
#include "headrace/runtime/coordinator.h"
#include "headrace/runtime/replica_shards.h"

namespace headrace::runtime {

// Which ranks hold which parameters, where each process has a model of its own. A holder's copy is
// up to date and gets the whole gradient. Every other rank's is stale, or on the meta device.

class Holdings {
 public:
  /// Every rank holds everything.
  Holdings() = default;
  /// A parameter is held where the plan reads it or one that shares its memory. One that no stage
  /// reads goes with its neighbour. Buffers are held by every rank, but in eager stages those of
  /// the loss only by the last.
  Holdings(const Plan& plan, const graph::Subject& subject, bool is_eager);

  [[nodiscard]] bool holds(int rank, const std::string& name) const;
  [[nodiscard]] int first_holder(const std::string& name) const;
  /// In order.
  [[nodiscard]] const std::vector<int>& holders(const std::string& name) const;
  void assign(const std::string& name, std::vector<int> ranks) { ranks_[name] = std::move(ranks); }

  /// Those that were shared out, under their latest names.
  [[nodiscard]] const std::vector<graph::NamedTensor>& parameters() const { return parameters_; }
  /// Those of the model's buffers that shared a storage with one of them then.
  [[nodiscard]] const std::vector<graph::NamedTensor>& buffers() const { return buffers_; }
  /// Null for another tensor.
  [[nodiscard]] const graph::NamedTensor* find(const at::Tensor& tensor) const;
  /// Follows parameters that have been renamed. Throws `ArgumentError` for a new one.
  void follow(std::string_view caller, const std::vector<graph::NamedTensor>& parameters);

 private:
  std::vector<int> everyone_;
  std::unordered_map<std::string, std::vector<int>> ranks_;
  std::vector<graph::NamedTensor> parameters_;
  std::unordered_map<const void*, size_t> places_;  // among those
  std::vector<graph::NamedTensor> buffers_;
};

/// Gives each holder the values of the first replica's first holder, and each shard the first one's
/// values of what is not sharded. What is spread over the replicas goes only to its other holders.
void broadcast_state(Coordinator& coordinator, const Holdings& holdings,
                     const std::vector<graph::NamedTensor>& state);

/// Throws if samples of a parameter differ between its holders.
void check_tied_copies(const std::string& caller, Coordinator& coordinator,
                       const Holdings& holdings, const ReplicaShards& shards);

struct Need {
  size_t entry = 0;  // of the state
  int rank = 0;
  bool is_staged = false;  // a stage reads it, and so can gather it as it runs

  auto operator<=>(const Need&) const = default;
};

/// This rank's tensors among those needed, each with its first holder's shard. All ranks of the
/// pipeline pass the same needs. Those of a holder are met already.
std::vector<std::pair<at::Tensor, at::Tensor>> fetch(Coordinator& coordinator,
                                                     const Holdings& holdings,
                                                     const std::vector<graph::NamedTensor>& state,
                                                     std::vector<Need> needs);

/// Unseen by autograd. `tensor` may be on the meta device.
void overwrite_shard(const at::Tensor& tensor, const at::Tensor& contents);

/// While it lives, ranks have what they `fetch` in place of their own copies.
class FetchedWeights {
 public:
  FetchedWeights(Coordinator& coordinator, const Holdings& holdings,
                 const std::vector<graph::NamedTensor>& state, std::vector<Need> needs);

 private:
  std::deque<graph::Swap> swaps_;
};

/// A call's last sync point. It gives each buffer that some rank has `written` the contents that it
/// has on the first that did. With `is_alike`, the ranks of one pipeline have all written the same.
void share_buffers(Coordinator& coordinator, std::vector<graph::NamedTensor> written, bool is_alike,
                   const std::vector<graph::NamedTensor>& state);

}  // namespace headrace::runtime
