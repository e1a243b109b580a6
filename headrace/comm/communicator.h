// Sends, receives and collectives among some ranks of a world, on the backend that suits them.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "headrace/comm/world.h"

namespace headrace::comm {

inline constexpr Seconds kDefaultTimeout{600};

enum class Reduction : std::uint8_t { sum, product, minimum, maximum };

/// What travels. Records go over the host's backend, and tensors over that of their device.
enum class Traffic : std::uint8_t { tensors, records, headers };

/// An operation that has been issued, and must be waited for.
struct Request {
  struct Part {
    WorkPointer work;
    int peer = -1;  // of the world, or none in a collective
    bool is_on_accelerator = false;
  };

  std::vector<Part> parts;
  std::function<void()> finish;

  [[nodiscard]] bool is_empty() const { return parts.empty(); }
  /// Without waiting. It may be false though it has.
  [[nodiscard]] bool has_ended() const;
};

/// A handle. All ranks issue its collectives in one order, from one thread at a time, and wait for
/// them in one order. Tensors are dense vectors, which nothing else may write until the wait.
///
/// A peer that is dead or silent breaks the world: each wait, then and later and on every rank,
/// throws a `RankError` that names it.
class Communicator {
 public:
  static constexpr int kTagsEach = 4;

  /// `ranks` are the world's, with this one among them.
  Communicator(std::shared_ptr<World> world, const std::vector<int>& ranks, Seconds timeout);

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int ranks() const { return static_cast<int>(group_->ranks.size()); }
  /// The number by which errors name a rank.
  [[nodiscard]] int world_rank(int rank) const { return world_->setup().names[member(rank)]; }
  /// That of the backend which carries tensors.
  [[nodiscard]] c10::Device device() const {
    return world_->setup().data ? world_->setup().data->device() : c10::kCPU;
  }
  /// Whether the ranks are threads of one process.
  [[nodiscard]] bool share_a_process() const { return world_->setup().share_a_process; }
  /// Whether both ranks of a pair must issue all that passes between them in one order, as in NCCL.
  /// Otherwise that holds only for each direction and kind of traffic.
  [[nodiscard]] bool is_ordered() const { return world_->setup().is_ordered; }

  /// Neither needs communication.
  [[nodiscard]] std::shared_ptr<Communicator> among(const std::vector<int>& ranks) const;
  [[nodiscard]] std::shared_ptr<Communicator> with_timeout(Seconds timeout) const;

  /// It may not end before its receive has been issued, which has the same size.
  [[nodiscard]] Request send(const at::Tensor& tensor, int peer, Traffic = Traffic::tensors) const;
  [[nodiscard]] Request receive(const at::Tensor& tensor, int peer,
                                Traffic = Traffic::tensors) const;

  /// Every rank gets the same bits.
  [[nodiscard]] Request all_reduce(const at::Tensor& tensor, Reduction = Reduction::sum) const;
  /// Of a slice for each rank, this one's ends up with the sum of all ranks' such slices.
  [[nodiscard]] Request reduce_scatter(const at::Tensor& tensor) const;
  /// `own` may be its place in `all`.
  [[nodiscard]] Request all_gather(const at::Tensor& all, const at::Tensor& own,
                                   Traffic = Traffic::tensors) const;
  /// Sizes are by rank.
  [[nodiscard]] Request all_to_all(const at::Tensor& received, const at::Tensor& sent,
                                   std::vector<int64_t> received_sizes,
                                   std::vector<int64_t> sent_sizes) const;
  [[nodiscard]] Request broadcast(const at::Tensor& tensor, int root) const;
  /// Sends and receives, by rank. Each rank takes the pairs in one order, the lower sending first.
  [[nodiscard]] Request send_and_receive(const std::vector<std::vector<at::Tensor>>& sent,
                                         const std::vector<std::vector<at::Tensor>>& received,
                                         Traffic = Traffic::tensors) const;

  /// On an accelerator it is the current stream that waits, and not this thread.
  void wait(const Request& request) const;
  /// This thread waits for that stream, if it has had to. A plain read would not notice a failure.
  void synchronize() const;

  /// Tells every rank of the world, ahead of any message, that this occasion has failed. It may not
  /// get through, so it only saves time. Asking is as cheap as an atomic load.
  void raise_alarm(uint64_t occasion) const { world_->watchdog().raise_alarm(occasion); }
  [[nodiscard]] bool is_alarmed(uint64_t occasion) const {
    return world_->watchdog().is_alarmed(occasion);
  }
  /// While it is held, this rank is at long work of ours, such as compiling or saving, and peers
  /// wait for it past their timeout as long as its process answers.
  [[nodiscard]] std::shared_ptr<void> keep_busy() const;
  /// Breaks the world, for a rank that cannot go on. Its own waits throw `error`.
  void abandon(const std::exception_ptr& error) const { world_->watchdog().abandon(error); }
  /// For work that the others count on this rank to finish. Breaks the world if it throws.
  void or_abandon(c10::function_ref<void()> work) const;

  /// For `exchange`, which keeps it the same on all ranks.
  [[nodiscard]] int64_t& record_bytes() const { return group_->record_bytes; }

 private:
  using Issue = c10::function_ref<WorkPointer(const Backend&, const at::Tensor& output,
                                              const at::Tensor& input)>;

  [[nodiscard]] int member(int rank) const;
  [[nodiscard]] const Backend& world_backend(const at::Tensor& tensor, Traffic traffic) const;
  /// Null if the collective must be made of sends and receives.
  [[nodiscard]] const Backend* backend_for(Collective collective, const at::Tensor& tensor,
                                           Traffic traffic) const;
  [[nodiscard]] const Backend* shared_memory_for(const Backend& backend) const;
  void try_shared_memory() const;
  [[nodiscard]] BackendPointer split(const Backend& backend) const;
  [[nodiscard]] Request transfer(const at::Tensor& tensor, int peer, Traffic traffic,
                                 bool is_sent) const;
  [[nodiscard]] Request issue(const Backend& backend, int peer, const at::Tensor& output,
                              const at::Tensor& input, Issue operation) const;
  void reduce_by_gathering(const at::Tensor& tensor, Reduction reduction) const;
  [[nodiscard]] Request reduce_own_slice(const at::Tensor& tensor, Reduction reduction) const;
  void reduce_by_slices(const at::Tensor& tensor, Reduction reduction) const;

  std::shared_ptr<World> world_;
  World::Subgroup* group_;
  int rank_;
  Seconds timeout_;
};

}  // namespace headrace::comm
