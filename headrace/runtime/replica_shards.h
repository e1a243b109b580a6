// Parameters that are sharded over the replicas.
//
// Between calls each is a sharded tensor, as an optimizer needs it. During a call it looks as it
// would without that axis, but has no data. So the model is traced and compiled as for any
// replicas, and the step's program gathers what each stage reads.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "headrace/comm/mesh.h"
#include "headrace/graph/subject.h"
#include "headrace/runtime/flat_collectives.h"
#include "headrace/shard/grid.h"

namespace headrace::runtime {

/// Whether its mesh has an axis that runs through just those ranks, of which there are several.
bool is_spread_over(const at::Tensor& tensor, const comm::Communicator& replicas);

/// By entry of the state, whether it is a dense parameter that shares no memory with another.
std::vector<bool> find_shardable(const graph::Subject& subject);

/// Cuts this rank's shard of a parameter once more, in place and with no communication. `mesh` is
/// the pipeline's, and `inner` that of the model's sharded parameters, if it has any. One that the
/// replicas divide already stays as it is.
void shard_over_replicas(const graph::NamedTensor& parameter, const Mesh& mesh,
                         const std::optional<Mesh>& inner, const comm::Communicator& replicas);

class ReplicaShards {
 public:
  struct Shard {
    at::Tensor parameter;
    at::Tensor stored;  // its data between calls
    at::Tensor local;   // a leaf over this rank's part, which gets that part's gradient
    /// Nothing if each replica has all of it. It then has its data during a call too.
    std::optional<Chunked> chunked;
  };

  /// `replicas` may be null.
  explicit ReplicaShards(comm::Communicator* replicas) : replicas_(replicas) {}

  /// Those of the state that are spread over the replicas get the look that they have in a call.
  void begin_call(std::string_view caller, const std::vector<graph::NamedTensor>& state);
  void end_call();

  [[nodiscard]] bool empty() const { return shards_.empty(); }
  /// During a call. Null for another tensor.
  [[nodiscard]] const Shard* find(const at::Tensor& parameter) const;

  /// While the result lives, the `tensors` have their data, and a write to one reaches its shard.
  /// Each is the parameter of one of the `shards`, or a leaf over this rank's part of that.
  [[nodiscard]] std::shared_ptr<void> gather(const std::vector<const Shard*>& shards,
                                             const std::vector<at::Tensor>& tensors) const;

  /// Ends the call, and adds the gradient of each `local` to that of its parameter.
  void commit_gradients();

 private:
  /// A layout without the replicas' axis.
  struct Inner {
    std::shared_ptr<shard::Grid> grid;  // null if that was the only one
    shard::SpecPointer spec;
    std::optional<int64_t> dim;  // that the replicas divide
  };

  const Inner& inner_of(std::string_view caller, const graph::NamedTensor& entry);

  comm::Communicator* replicas_;
  std::map<uint64_t, Inner> inners_;  // by the id of the stored spec
  std::deque<Shard> shards_;          // in the order of the state, which all replicas share
  std::unordered_map<const void*, const Shard*> by_parameter_;
};

/// This rank's shard of a sharded leaf, over the same memory, which takes a gradient as that does.
at::Tensor shard_as_leaf(const at::Tensor& tensor);

/// As `backward()` would, and with no copy where it can.
void add_gradients(const std::vector<at::Tensor>& leaves, const std::vector<at::Tensor>& gradients);

}  // namespace headrace::runtime
