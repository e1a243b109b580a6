#include "headrace/comm/c10d.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <mutex>
#include <optional>
#include <set>
#include <string_view>
#include <utility>

#include "headrace/comm/memberships.h"
#include "headrace/comm/shortcut.h"
#include "headrace/comm/streams.h"
#include "headrace/comm/wire.h"

namespace headrace {
namespace comm {
namespace {

using BackendPointer = c10::intrusive_ptr<c10d::Backend>;
using WorkPointer = c10::intrusive_ptr<c10d::Work>;

// Far from the tags that programs choose, so that their own sends and receives go on working.
constexpr int kLineTag = 0x48524300;
constexpr int kSideLineTag = kLineTag + 1;

// A wait that times out would close all of Gloo's connections.
constexpr std::chrono::hours kCentury{24 * 365 * 100};

bool is_gloo(const c10d::Backend& backend) { return backend.getBackendName() == "gloo"; }

c10::Device device_of(const c10d::Backend& backend) {
  const std::vector<c10::Device> devices = accelerators();
  if (is_gloo(backend) || devices.empty()) return c10::kCPU;
  const std::optional<c10::Device> bound = backend.getBoundDeviceId();
  return bound ? *bound : resolved(devices.front().type());
}

// An ordered line counts on a wait for one peer holding up no other. That is not so where all peers
// share one stream, or a lock as in PyTorch's MPI backend. Says what to use instead, or nothing.
std::string_view alternative_to(const c10d::Backend& backend) {
  const std::string name = backend.getBackendName();
  if (name == "mpi") return "Use \"gloo\", or leave MPI to Headrace";
  if (backend.getSize() <= 2) return {};
  if (name == "nccl2") {
    return "Pass the default group, made with the backend \"nccl-lazy\", and divide it with a Mesh";
  }
  if (name == "nccl" && backend.getBoundDeviceId()) {
    return "Make the process group without device_id, after setting the current device";
  }
  return {};
}

// The backend may still reach the memory of work that has not ended, even while the process exits.
void keep_for_ever(WorkPointer work) {
  static std::mutex mutex;
  static auto* const kept = new std::vector<WorkPointer>;
  const std::scoped_lock lock(mutex);
  kept->push_back(std::move(work));
}

class C10dWire final : public Wire {
 public:
  C10dWire(BackendPointer backend, int tag)
      : backend_(std::move(backend)), tag_(tag), device_(device_of(*backend_)) {}

  [[nodiscard]] c10::Device device() const override { return device_; }

  std::shared_ptr<Pending> send(int peer, const at::Tensor& bytes) override {
    std::vector tensors{bytes};
    return std::make_shared<Posted>(*this, backend_->send(tensors, peer, tag_));
  }

  std::shared_ptr<Pending> receive(int peer, const at::Tensor& bytes) override {
    std::vector tensors{bytes};
    return std::make_shared<Posted>(*this, backend_->recv(tensors, peer, tag_));
  }

  void cut() override {
    const std::scoped_lock lock(mutex_);
    is_cut_ = true;
    for (c10d::Work* work : awaited_) {
      try {
        work->abort();
      } catch (const std::exception&) {
        return;  // this backend cannot, so the thread that waits stays behind
      }
    }
  }

 private:
  class Posted final : public Pending {
   public:
    Posted(C10dWire& wire, WorkPointer work) : wire_(wire), work_(std::move(work)) {}

    ~Posted() override {
      if (!has_ended_) keep_for_ever(std::move(work_));
    }

    void wait() override {
      wire_.wait_for(*work_);
      has_ended_ = true;
    }

   private:
    C10dWire& wire_;
    WorkPointer work_;
    bool has_ended_ = false;
  };

  void wait_for(c10d::Work& work) {
    if (const std::scoped_lock lock(mutex_); is_cut_ || !awaited_.insert(&work).second) {
      fail("the wire was cut");
    }
    const auto forget = c10::make_scope_exit([&] {
      const std::scoped_lock lock(mutex_);
      awaited_.erase(&work);
    });
    if (!(is_gloo(*backend_) ? work.wait(kCentury) : work.wait())) fail("the wire was cut");
    // On an accelerator, it is only the current stream that has waited.
    if (device_.is_cpu()) return;
    current_stream(device_).synchronize();
    check_arrival(work);
  }

  // A stream also comes to its end when the transfer is aborted, with any bytes in the buffer.
  void check_arrival(c10d::Work& work) {
    if (const std::scoped_lock lock(mutex_); is_cut_) fail("the wire was cut");
    if (work.isCompleted() && work.exception()) std::rethrow_exception(work.exception());
    if (backend_->getBackendName().starts_with("nccl") &&
        backend_->getError() != c10d::ErrorType::SUCCESS) {
      fail("NCCL has failed or timed out");
    }
  }

  BackendPointer backend_;
  int tag_;
  c10::Device device_;
  std::mutex mutex_;
  std::set<c10d::Work*> awaited_;
  bool is_cut_ = false;
};

void check_c10d_options(const c10d::Backend& backend, const C10dOptions& options) {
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

World::Setup setup_over(const BackendPointer& backend, const C10dOptions& options) {
  const int rank = backend->getRank();
  const int ranks = backend->getSize();
  World::Setup setup{.rank = rank, .names = options.world_ranks};
  if (setup.names.empty()) setup.names = first_ranks(ranks);
  const auto wire = std::make_shared<C10dWire>(backend, kLineTag);
  if (is_gloo(*backend) && !options.is_ordered) {
    setup.line = with_shortcuts(duplex_line(wire, rank, ranks), rank, ranks);
    return setup;
  }
  setup.line = ordered_line(wire, ranks);
  if (options.companion != nullptr) {
    const auto companion = BackendPointer::reclaim_copy(options.companion);
    setup.side_line = duplex_line(std::make_shared<C10dWire>(companion, kSideLineTag), rank, ranks);
  }
  return setup;
}

BackendPointer companion_in_place_of(const c10d::Backend& backend, const C10dOptions& options) {
  const std::string flaw = concat("This \"", backend.getBackendName(), "\" process group has one ",
                                  "queue for all peers, in which ranks could wait for each other");
  if (options.companion == nullptr) {
    fail<ArgumentError>(flaw, ". ", alternative_to(backend), ".");
  }
  warn(concat(flaw, ", so messages will go over Gloo and through the CPU. ",
              alternative_to(backend), "."));
  return BackendPointer::reclaim_copy(options.companion);
}

}  // namespace
}  // namespace comm

Group c10d_group(const c10::intrusive_ptr<c10d::Backend>& backend, const C10dOptions& options) {
  if (!backend) fail<ArgumentError>("c10d_group: the backend is null.");
  comm::check_c10d_options(*backend, options);
  if (!comm::alternative_to(*backend).empty()) {
    return c10d_group(comm::companion_in_place_of(*backend, options),
                      {.world_ranks = options.world_ranks});
  }
  // Once only its wire holds the backend, nobody can ask for this group again.
  const auto may_return = [weak = c10::weak_intrusive_ptr(backend)] {
    return weak.use_count() > 1;
  };
  return comm::whole_group(comm::join_world(backend.get(), may_return,
                                            [&] { return comm::setup_over(backend, options); }));
}

Group c10d_group(c10d::ProcessGroup& group, C10dOptions options) {
  const std::vector<c10::Device> accelerators = comm::accelerators();
  comm::BackendPointer host;
  comm::BackendPointer chosen;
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
