// The processes of a pipeline and of its replicas, and how they stay in step.
//
// Outside a step's program, ranks talk only in sync points. One is an `exchange` within the
// pipeline, then among the shards of each stage, and then among the replicas. Every message carries
// a status and a digest of what they must agree on. A rank that fails, wherever it is, goes to one
// more sync point with its error. So all ranks throw at the same sync point, and the next call
// starts clean.
#pragma once

#include <c10/util/FunctionRef.h>

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/comm/communicator.h"
#include "headrace/comm/mesh.h"
#include "headrace/runtime/facts.h"
#include "headrace/runtime/loop.h"

namespace headrace::runtime {

class Coordinator {
 public:
  /// Who makes a call together.
  enum class Scope : std::uint8_t {
    pipeline,  // a replica may evaluate, verify and clip without the others
    weights,   // unless they hold its weights. Then they meet only in `sync_all`.
    replicas,
  };

  struct SyncPoint {
    std::string_view topic;
    Facts facts;
    Messages to_pipeline;  // one for each rank, one for all, or none
    comm::Message to_shards;
    comm::Message to_replicas;
    uint64_t seed = 0;
  };

  struct Received {
    Messages pipeline;  // by rank
    Messages shards;
    Messages replicas;
    uint64_t own_seed = 0;    // of this replica's first rank
    uint64_t first_seed = 0;  // of the first replica's
  };

  /// `options` are compared in the first call, among all ranks of the mesh.
  Coordinator(const Mesh& mesh, comm::Seconds timeout, Facts options);

  [[nodiscard]] int rank() const { return pipeline_->rank(); }
  [[nodiscard]] int ranks() const { return pipeline_->ranks(); }
  [[nodiscard]] int replica() const { return replicas_->rank(); }
  [[nodiscard]] int shard() const { return shards_->rank(); }
  [[nodiscard]] int shards() const { return shards_->ranks(); }
  /// Those that take part in this call.
  [[nodiscard]] int replicas() const {
    return scope_ == Scope::replicas || !is_settled_ ? replicas_->ranks() : 1;
  }
  [[nodiscard]] comm::Communicator& pipeline_peers() const { return *pipeline_; }
  [[nodiscard]] comm::Communicator& shard_peers() const { return *shards_; }
  [[nodiscard]] comm::Communicator& replica_peers() const { return *replicas_; }
  /// Tells this pipeline from all others, once it has decided something.
  [[nodiscard]] uint64_t token() const { return token_; }
  /// Whether this rank must leave the process's own state, such as its generator, to another.
  [[nodiscard]] bool is_guest() const { return all_->share_a_process() && all_->rank() != 0; }

  /// Runs one call of the pipeline. If `work` throws, so does it on every rank in `scope`.
  void call(std::string name, Scope scope, c10::function_ref<void()> work);
  /// Every rank has its weights. Until then, each call's scope takes in all replicas.
  void note_settled() { is_settled_ = true; }

  Received sync(SyncPoint point);
  /// The same, with the other replicas also where they take part only for their weights.
  Received sync_all(SyncPoint point);
  /// Without the other replicas, which need not do the same. Between this and any other traffic
  /// with them there must be a `sync`.
  Messages sync_pipeline(SyncPoint point);
  /// For a rank whose run was cut short. Attends whichever sync point the others have reached, and
  /// throws the error that the rank at fault brings to it, if any does.
  void hear_failure();
  /// Returns what each rank of the scope has said, by replica, then by shard and then by rank.
  std::vector<std::string> tell_all(std::string_view topic, const std::string& text);
  /// Only the first rank of all calls `decision`, and all get its result.
  std::string decide(std::string_view topic, c10::function_ref<std::string()> decision);
  /// Each number, summed over the replicas.
  std::vector<double> sum_over_replicas(const std::vector<double>& numbers);

  /// NCCL's first collective blocks until all have come to it, so that must not be inside a run.
  void connect_replicas();
  /// A run of the schedule begins, on all ranks, and `is_joint` if it has collectives with other
  /// replicas. What follows is about that run.
  void begin_run(bool is_joint);
  /// Where this rank has failed.
  void note_place(const std::string& place) { place_ = ' ' + place; }
  /// Tells the others to stop computing.
  void raise_alarm() const { all_->raise_alarm(occasion_); }
  [[nodiscard]] bool is_alarmed() const { return all_->is_alarmed(occasion_); }

 private:
  Messages exchange(const comm::Communicator& peers, Messages sent, const Facts& facts,
                    uint64_t& seed);
  Received hold(SyncPoint point, bool with_replicas);
  [[nodiscard]] RankError own_failure(const std::exception_ptr& error) const;
  void report(const std::exception_ptr& error);

  std::shared_ptr<comm::Communicator> all_;
  std::shared_ptr<comm::Communicator> pipeline_;
  std::shared_ptr<comm::Communicator> shards_;
  std::shared_ptr<comm::Communicator> replicas_;
  Facts options_;  // until all ranks are seen to share them
  bool is_settled_ = false;
  bool are_replicas_connected_ = false;
  uint64_t token_ = 0;
  uint64_t joint_runs_ = 0;
  uint64_t own_runs_ = 0;
  uint64_t occasion_ = 0;

  // Of the running call:
  std::string caller_;
  Scope scope_ = Scope::replicas;
  std::string place_;
  std::exception_ptr error_;
  bool is_known_to_all_ = false;  // that it has failed
};

/// Each rank of the pipeline has said its own number. There may be none.
void take_numbers(const Messages& heard, std::span<int64_t> by_rank);

/// Tensors under names, as one message.
comm::Message pack_named(const std::vector<graph::NamedTensor>& tensors);
std::vector<graph::NamedTensor> unpack_named(const comm::Message& message);

}  // namespace headrace::runtime
