#include "headrace/comm/c10d.h"

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "headrace/comm/shared_memory.h"
#include "headrace/comm/streams.h"
#include "headrace/comm/world.h"

namespace headrace {
namespace comm {
namespace {

using C10dPointer = c10::intrusive_ptr<c10d::Backend>;

bool is_gloo(const c10d::Backend& backend) { return backend.getBackendName() == "gloo"; }

void check_c10d_options(const c10d::Backend& backend, const C10dOptions& options) {
  if (backend.getBackendName() == "fake" && backend.getSize() > 1) {
    fail<ArgumentError>(R"(The backend "fake" moves no data, so its )", backend.getSize(),
                        " ranks cannot train together. ",
                        R"(Use "gloo" or "nccl", or threads by spawn.)");
  }
  const c10d::Backend* companion = options.companion;
  if (companion != nullptr && (!is_gloo(*companion) || companion->getRank() != backend.getRank() ||
                               companion->getSize() != backend.getSize())) {
    fail<ArgumentError>("c10d_group: the companion must be Gloo's, as rank ", backend.getRank(),
                        " of ", backend.getSize(), ", but is ", companion->getBackendName(),
                        "'s, as rank ", companion->getRank(), " of ", companion->getSize(), ".");
  }
  if (!options.world_ranks.empty() && std::ssize(options.world_ranks) != backend.getSize()) {
    fail<ArgumentError>("c10d_group: got ", counted(options.world_ranks.size(), "world rank"),
                        " for a backend with ", backend.getSize(), ".");
  }
}

World::Setup setup_over(const C10dPointer& backend, const C10dOptions& options) {
  World::Setup setup{.rank = backend->getRank(),
                     .names = options.world_ranks,
                     .data = std::make_shared<Backend>(backend),
                     .is_ordered = options.is_ordered};
  if (setup.names.empty()) setup.names = first_ranks(backend->getSize());
  if (options.companion != nullptr && options.companion != backend.get())
    setup.host = std::make_shared<Backend>(C10dPointer::reclaim_copy(options.companion));
  if (!options.make_subgroup) return setup;
  setup.make_subgroup = [make = options.make_subgroup](const Backend& whole, const auto& ranks) {
    const C10dPointer made = make(whole.c10d(), ranks);
    return made ? std::make_shared<Backend>(made) : nullptr;
  };
  return setup;
}

}  // namespace
}  // namespace comm

Group c10d_group(const c10::intrusive_ptr<c10d::Backend>& backend, const C10dOptions& options) {
  if (!backend) fail<ArgumentError>("c10d_group: the backend is null.");
  comm::check_c10d_options(*backend, options);
  comm::may_share_memory();  // which throws here, while no rank waits for this one
  // Once only its world holds the backend, nobody can ask for this group again.
  const auto may_return = [weak = c10::weak_intrusive_ptr(backend)] {
    return weak.use_count() > 1;
  };
  return comm::whole_group(comm::join_world(backend.get(), may_return,
                                            [&] { return comm::setup_over(backend, options); }));
}

Group c10d_group(c10d::ProcessGroup& group, C10dOptions options) {
  const std::vector<c10::Device> accelerators = comm::accelerators();
  comm::C10dPointer host;
  comm::C10dPointer chosen;
  for (const c10::Device device : group.getDeviceTypes()) {
    if (device.is_cpu()) host = group.getBackend(device.type());
    if (!accelerators.empty() && device.type() == accelerators.front().type()) {
      chosen = group.getBackend(device.type());
    }
  }
  if (!chosen) chosen = host;
  if (!chosen) {
    fail<ArgumentError>("The process group has no backend for a device of this machine. Make it ",
                        "with the backend \"gloo\".");
  }
  if (options.companion == nullptr && host && comm::is_gloo(*host)) options.companion = host.get();
  return c10d_group(chosen, options);
}

}  // namespace headrace
