// Groups over PyTorch's own engines: Gloo, NCCL or any other c10d backend.
#pragma once

#include <c10/util/intrusive_ptr.h>

#include <functional>
#include <vector>

#include "headrace/comm/group.h"

namespace c10d {
class Backend;
class ProcessGroup;
}  // namespace c10d

namespace headrace {

struct C10dOptions {
  /// A Gloo backend over the same ranks, for what the hosts tell each other. Without one, a backend
  /// such as NCCL carries that too, and a rank can only blame one that it waits for.
  c10d::Backend* companion = nullptr;
  /// The number by which errors name each rank. By default its number in the backend.
  std::vector<int> world_ranks;
  /// Drives even Gloo as NCCL must be driven, with no tags.
  bool is_ordered = false;
  /// Makes a backend like that one over some of its ranks, in that order, or returns null. Only
  /// they call it. Without it, their collectives are made of sends and receives.
  std::function<c10::intrusive_ptr<c10d::Backend>(c10d::Backend&, const std::vector<int>& ranks)>
      make_subgroup;
};

/// It needs no communication, and keeps the backends alive. Later calls for the same backend give
/// the same group. A backend of an accelerator uses its bound device, or else the current one.
Group c10d_group(const c10::intrusive_ptr<c10d::Backend>& backend, const C10dOptions& options = {});

/// Over the accelerator's backend if there is one, with Gloo as its companion if that is there too.
Group c10d_group(c10d::ProcessGroup& group, C10dOptions options = {});

}  // namespace headrace
