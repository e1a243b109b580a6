#include "headrace/comm/backend.h"

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <mutex>
#include <string>
#include <utility>

#include "headrace/base/error.h"
#include "headrace/base/interrupt.h"
#include "headrace/comm/streams.h"
#include "headrace/dispatch/interceptor.h"
#include "headrace/dispatch/tensor_type.h"

namespace headrace::comm {
namespace {

// The watchdog keeps the time. A timeout of Gloo's would close all its connections.
constexpr std::chrono::hours kCentury{24 * 365 * 100};

class C10dWork final : public Work {
 public:
  enum class Waiting : std::uint8_t {
    returns_false,    // after a timeout
    throws,           // likewise, as Gloo's collectives do
    can_be_resumed,   // after an abort, as Gloo's sends and receives can
    runs_to_its_end,  // or to an abort, if it has that
  };

  C10dWork(c10::intrusive_ptr<c10d::Work> work, Waiting waiting)
      : work_(std::move(work)), waiting_(waiting) {}

  // The backend may still reach the memory of work that has not ended, even as the process exits.
  ~C10dWork() override {
    if (has_ended_ || waiting_ == Waiting::returns_false) return;
    static std::mutex mutex;
    static auto* const kept =
        std::make_unique<std::vector<c10::intrusive_ptr<c10d::Work>>>().release();
    const std::scoped_lock lock(mutex);
    kept->push_back(std::move(work_));
  }

  bool wait_briefly() override { return has_ended_ = has_ended_ || wait(); }
  bool has_ended() override {
    return has_ended_ = has_ended_ || (waiting_ == Waiting::returns_false && work_->isCompleted());
  }
  void mark_ended() override {
    has_ended();  // for which MPI frees its request
    has_ended_ = true;
  }

  void nudge() override {
    if (waiting_ == Waiting::can_be_resumed) work_->abort();
  }

  void cancel() override {
    try {
      if (waiting_ != Waiting::throws) work_->abort();
    } catch (const std::exception&) {
      return;  // this backend cannot, so the wait ends when the backend is aborted
    }
  }

 private:
  bool wait() {
    if (waiting_ == Waiting::returns_false) return work_->wait(kInterruptPeriod);
    if (waiting_ == Waiting::can_be_resumed) return work_->wait(kCentury);
    try {
      if (waiting_ == Waiting::throws) work_->wait(kInterruptPeriod);
    } catch (const std::exception&) {
      if (!work_->isCompleted()) return false;
    }
    return work_->wait();
  }

  c10::intrusive_ptr<c10d::Work> work_;
  Waiting waiting_;
  bool has_ended_ = false;
};

WorkPointer wrap(const Backend& backend, c10::intrusive_ptr<c10d::Work> work, bool is_collective) {
  using Waiting = C10dWork::Waiting;
  const Waiting of_gloo = is_collective ? Waiting::throws : Waiting::can_be_resumed;
  const Waiting of_others =
      backend.is_ordered() ? Waiting::runs_to_its_end : Waiting::returns_false;
  return std::make_shared<C10dWork>(std::move(work), backend.is_gloo() ? of_gloo : of_others);
}

template <class Options>
Options options_for(const Backend& backend) {
  Options options;
  if (backend.is_gloo()) options.timeout = kCentury;
  return options;
}

}  // namespace

Backend::Backend(const c10::intrusive_ptr<c10d::Backend>& backend)
    : backend_(backend.get(), [owner = backend](c10d::Backend*) mutable { owner.reset(); }),
      device_(c10::kCPU) {
  const std::string name = backend->getBackendName();
  if (name == "gloo") kind_ = Kind::gloo;
  if (name == kMpiBackend) kind_ = Kind::mpi;
  if (name == kThreadsBackend || name == kSharedMemoryBackend) kind_ = Kind::memory;
  const std::vector<c10::Device> devices =
      is_ordered() ? accelerators() : std::vector<c10::Device>();
  if (!devices.empty())
    device_ = backend->getBoundDeviceId().value_or(resolved(devices.front().type()));
}

bool Backend::has(Collective collective) const {
  if (kind_ == Kind::mpi)
    return collective == Collective::all_reduce || collective == Collective::all_gather;
  // Gloo's is an all-reduce, and so sends twice what it must.
  return kind_ != Kind::memory && (kind_ != Kind::gloo || collective != Collective::reduce_scatter);
}

WorkPointer Backend::send(const at::Tensor& bytes, int peer, int tag) const {
  std::vector tensors{bytes};
  return wrap(*this, backend_->send(tensors, peer, tag), false);
}

WorkPointer Backend::receive(const at::Tensor& bytes, int peer, int tag) const {
  std::vector tensors{bytes};
  return wrap(*this, backend_->recv(tensors, peer, tag), false);
}

WorkPointer Backend::receive_from_any(const at::Tensor& bytes, int tag) const {
  std::vector tensors{bytes};
  return wrap(*this, backend_->recvAnysource(tensors, tag), false);
}

WorkPointer Backend::all_reduce(const at::Tensor& tensor) const {
  std::vector tensors{tensor};
  return wrap(*this, backend_->allreduce(tensors, options_for<c10d::AllreduceOptions>(*this)),
              true);
}

WorkPointer Backend::reduce_scatter(const at::Tensor& own, const at::Tensor& all) const {
  at::Tensor output = own;
  at::Tensor input = all;
  const auto options = options_for<c10d::ReduceScatterOptions>(*this);
  return wrap(*this, backend_->_reduce_scatter_base(output, input, options), true);
}

WorkPointer Backend::all_gather(const at::Tensor& all, const at::Tensor& own) const {
  at::Tensor output = all;
  at::Tensor input = own;
  const auto options = options_for<c10d::AllgatherOptions>(*this);
  return wrap(*this, backend_->_allgather_base(output, input, options), true);
}

WorkPointer Backend::all_to_all(const at::Tensor& received, const at::Tensor& sent,
                                std::vector<int64_t> received_sizes,
                                std::vector<int64_t> sent_sizes) const {
  at::Tensor output = received;
  at::Tensor input = sent;
  const auto options = options_for<c10d::AllToAllOptions>(*this);
  return wrap(*this, backend_->alltoall_base(output, input, received_sizes, sent_sizes, options),
              true);
}

WorkPointer Backend::broadcast(const at::Tensor& tensor, int root) const {
  std::vector tensors{tensor};
  auto options = options_for<c10d::BroadcastOptions>(*this);
  options.rootRank = root;
  return wrap(*this, backend_->broadcast(tensors, options), true);
}

void Backend::check_streams() const {
  if (backend_->getBackendName().starts_with("nccl") &&
      backend_->getError() != c10d::ErrorType::SUCCESS)
    fail("NCCL has failed or timed out");
}

// Gloo has no abort, but a receive that times out closes all its connections.
void Backend::abort() const {
  if (!is_gloo()) backend_->abort();
  for (int peer = 0; is_gloo() && peer < backend_->getSize(); ++peer) {
    try {
      std::vector tensors{allocate_bytes(1)};
      if (peer != backend_->getRank())
        backend_->recv(tensors, peer, kFirstTag + kTags)->wait(std::chrono::milliseconds(1));
    } catch (const std::exception&) {
      continue;
    }
  }
}

void Backend::shut_down() const {
  if (kind_ == Kind::mpi || kind_ == Kind::memory) backend_->shutdown();
}

at::Tensor allocate_bytes(int64_t count, c10::Device device) {
  const dispatch::Bypass bypass;
  return dispatch::allocate(dispatch::TensorType::contiguous({count}, c10::kByte, device));
}

}  // namespace headrace::comm
