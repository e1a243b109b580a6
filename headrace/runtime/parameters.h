// The one owner of a model's parameters and buffers. It knows which process holds each and on which
// device, brings it there, shards it over the replicas, and knows whether this process's copy is
// current.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "headrace/checkpoint/weights.h"
#include "headrace/runtime/buckets.h"
#include "headrace/runtime/holdings.h"

namespace headrace::runtime {

/// By entry of a model's state, the device on which it lives. Nothing for one that no stage reads.
using Homes = std::vector<std::optional<c10::Device>>;

class Parameters {
 public:
  using State = std::vector<graph::NamedTensor>;

  /// A model that was built with no values gets those at `weights`. `coordinator` may be null. With
  /// its `mesh`, the parameters are fully sharded.
  Parameters(std::optional<std::filesystem::path> weights, checkpoint::Conversion conversion,
             Coordinator* coordinator, std::optional<Mesh> mesh);

  /// While the result lives, the state is as stages take it: a stale copy has its data, and what is
  /// sharded over the replicas looks whole.
  [[nodiscard]] std::shared_ptr<void> begin_call(std::string_view caller, const State& state);
  /// Whether some are sharded over the replicas, or will be. All replicas then make each call.
  [[nodiscard]] bool spans_replicas() const { return spans_replicas_; }
  /// By entry of the state, whether the stages will have to gather it.
  [[nodiscard]] std::vector<bool> find_gathered(const graph::Subject& subject) const;
  /// During a call. Null unless the user has sharded it over the replicas.
  [[nodiscard]] const ReplicaShards::Shard* find_given_shard(const at::Tensor& tensor) const {
    return given_shards_.contains(tensor.unsafeGetTensorImpl()) ? shards_.find(tensor) : nullptr;
  }
  /// Whether a trace that reads weights must fetch them first.
  [[nodiscard]] bool are_elsewhere() const;

  /// Before a capture, which may read the buffers. `entries` are asked for only if there are
  /// weights to read.
  void take_in_buffers(const std::string& caller, const graph::Subject& subject,
                       c10::function_ref<std::vector<checkpoint::Entry>()> entries);
  /// For each call, since the caller may have moved or replaced a tensor. `homes` is empty if the
  /// model stays on its devices.
  void settle(const std::string& caller, const graph::Subject& subject, const Plan& plan,
              Homes homes, bool is_eager);
  /// Whether that has happened once, on every rank.
  [[nodiscard]] bool is_settled() const { return is_settled_; }

  [[nodiscard]] const Holdings& holdings() const { return holdings_; }
  [[nodiscard]] bool holds(const std::string& name) const {
    return coordinator_ == nullptr || holdings_.holds(coordinator_->rank(), name);
  }
  /// Those of them that this process holds.
  State held(std::string_view caller, State parameters);

  // While their results live, ranks have current values in place of stale copies and of
  // placeholders. All ranks of the pipeline make the same calls. `local` is the state with this
  // rank's shards in place of sharded tensors, or the state itself.

  [[nodiscard]] std::shared_ptr<void> fetch(const State& state, const State& local,
                                            std::vector<Need> needs) const;
  [[nodiscard]] std::shared_ptr<void> fetch_all(const graph::Subject& subject) const;
  /// Only what each holds.
  [[nodiscard]] std::shared_ptr<void> fetch_held(const State& state);
  /// The same between calls, for the user to read.
  [[nodiscard]] std::shared_ptr<void> gather(const std::string& caller,
                                             const graph::Subject& subject);

  /// Fails if `weights` is still to be read.
  void check_read(const std::string& caller) const;
  /// Shows the first rank of all each group of tensors in turn, whole and plain. All ranks call it.
  void show(const std::string& caller, const State& state, const std::vector<State>& groups,
            const std::function<void(size_t, const State&)>& visit);

  /// After those. Null if the call has no collectives with other replicas.
  [[nodiscard]] std::shared_ptr<Buckets> make_buckets(const State& state, const State& local,
                                                      bool sums_gradients,
                                                      compile::Arena& arena) const;
  /// Once all that was fetched has gone: ends the call, and gives what is sharded over the replicas
  /// its gradient.
  void commit_gradients() { shards_.commit_gradients(); }

  /// After a step or a load: the values that count are now those of this pipeline's holders.
  void mark_stale(bool were_loaded) const;

  /// Marks what this process holds and saves. Before a plan, it reads all that `weights` has, so
  /// that those values never replace a checkpoint's.
  void share_out(const std::string& caller, std::vector<checkpoint::Entry>& entries);

  /// Takes those that it holds, and returns the norm over all ranks.
  at::Tensor clip_grad_norm(const State& held, double max_norm) const;

 private:
  void hold_own(const std::string& caller, const graph::Subject& subject, Homes& homes);
  [[nodiscard]] bool is_first_rank() const;
  void open_weights(const std::vector<checkpoint::Entry>& entries);
  void read_weights(const State& state, const Homes& homes);
  void shard_all(const graph::Subject& subject, const Homes& homes);
  [[nodiscard]] std::shared_ptr<void> unshard(const State& state, const State& local,
                                              const std::vector<Need>& needs) const;

  std::optional<std::filesystem::path> path_;
  checkpoint::Conversion conversion_;
  Coordinator* coordinator_;
  std::optional<Mesh> mesh_;
  Holdings holdings_;
  ReplicaShards shards_;
  std::unordered_set<const void*> given_shards_;
  bool spans_replicas_;
  std::weak_ptr<void> fetched_held_;
  bool is_settled_ = false;
  std::optional<checkpoint::Weights> weights_;
  /// What `weights` has and this process has not read, by tensor. Nothing until it is opened.
  std::optional<std::unordered_map<const void*, checkpoint::Entry>> unread_;
};

}  // namespace headrace::runtime
