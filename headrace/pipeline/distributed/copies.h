// Keeps the processes' copies of a model's state alike, where they must be.
#pragma once

#include <deque>
#include <utility>
#include <vector>

#include "headrace/graph/relocation.h"
#include "headrace/pipeline/distributed/coordinator.h"
#include "headrace/pipeline/distributed/holdings.h"

namespace headrace::pipeline {

/// Gives each holder the values of the first replica's first holder, and each shard the first one's
/// values of what is not sharded.
void even_out(Coordinator& coordinator, const Holdings& holdings,
              const std::vector<graph::NamedTensor>& state);

/// Throws if samples of a parameter differ between its holders.
void check_tied_copies(const std::string& caller, Coordinator& coordinator,
                       const Holdings& holdings);

struct Need {
  size_t entry = 0;  // of the state
  int rank = 0;

  auto operator<=>(const Need&) const = default;
};

/// The first `entries` of the state, on each rank.
std::vector<Need> everything_everywhere(size_t entries, int ranks);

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

}  // namespace headrace::pipeline
