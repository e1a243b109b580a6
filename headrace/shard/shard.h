// Tensors that are spread over a mesh. Each is an `at::Tensor` of the whole shape, which ordinary
// operators, autograd and optimizers accept. All ranks of its mesh make the same calls on it.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "headrace/comm/mesh.h"
#include "headrace/layout/placement.h"
#include "headrace/layout/views.h"

namespace headrace {

/// A copy of the first rank's values. A leaf that requires grad gives a new one. Throws
/// `ArgumentError` on every rank if they disagree on the shape, dtype or placements.
at::Tensor distribute_tensor(const at::Tensor& tensor, const Mesh& mesh,
                             const Placements& placements);

/// The tensor of which `local` is this rank's shard, over the same memory if that is dense. The
/// ranks compare their shapes, unless the whole `shape` is given. Differentiable.
at::Tensor from_local(const at::Tensor& local, const Mesh& mesh, const Placements& placements,
                      const std::optional<std::vector<int64_t>>& shape = std::nullopt);

/// This rank's shard, over the same memory. Its gradient is taken to be laid out as the tensor is,
/// with nothing pending, or else as `grad_placements` say.
at::Tensor to_local(const at::Tensor& tensor,
                    const std::optional<Placements>& grad_placements = std::nullopt);

/// A plain copy of the whole, on every rank. Differentiable.
at::Tensor full_tensor(const at::Tensor& tensor);

/// The tensor itself if it is laid out so, and else a copy. Differentiable.
at::Tensor redistribute(const at::Tensor& tensor, const Placements& placements);

bool is_sharded(const at::Tensor& tensor);
Placements placements(const at::Tensor& tensor);
Mesh mesh_of(const at::Tensor& tensor);

/// For each dimension, the (start, length) of the ranges of the whole that this rank's shard holds.
std::vector<std::vector<std::pair<int64_t, int64_t>>> local_ranges(const at::Tensor& tensor);

/// Patterns of names, in which `*` stands for any text.
using ShardingPlan = std::vector<std::pair<std::string, Placements>>;

/// Distributes each tensor in place, as the patterns that match its names say, and replicates the
/// rest. Throws `ArgumentError`, and changes nothing, if a pattern matches none or two conflict.
void shard_tensors(const std::vector<std::pair<std::string, at::Tensor>>& named, const Mesh& mesh,
                   const ShardingPlan& plan);

/// `shard_tensors` for the parameters and buffers of a module holder or a pointer to a module.
template <class Module>
Module shard_module(Module module, const Mesh& mesh, const ShardingPlan& plan) {
  auto named = module->named_parameters().pairs();
  for (auto& buffer : module->named_buffers().pairs()) named.push_back(std::move(buffer));
  shard_tensors(named, mesh, plan);
  return module;
}

/// Gives an operator, `namespace::name` or `namespace::name.overload`, a rule such as `ik,kj->ij`,
/// with a term for each tensor. A letter that a result lacks is summed over, unless it is among
/// `whole`, which are never cut. On a thread of `spawn` it holds for that rank only.
void register_rule(const std::string& op, const std::string& rule, const std::string& whole = "");

/// The collectives in which this rank has moved tensors' elements since it was made.
class CollectiveCount {
 public:
  CollectiveCount();

  /// Later collectives are not counted.
  void stop();

  /// By name: all_gather, all_reduce, all_to_all, reduce_scatter and scatter.
  [[nodiscard]] std::map<std::string, int64_t> counts() const;
  [[nodiscard]] int64_t total() const;
  /// Those in which the ranks only compared shapes or shared a generator's state.
  [[nodiscard]] int64_t handshakes() const;

 private:
  [[nodiscard]] std::vector<int64_t> so_far() const;

  std::shared_ptr<const void> rank_;
  std::vector<int64_t> start_;
  std::optional<std::vector<int64_t>> end_;
};

inline CollectiveCount count_collectives() { return {}; }

}  // namespace headrace
