// A mesh as one rank uses it, with all that the rank has worked out about tensors on it.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "headrace/comm/mesh.h"
#include "headrace/dispatch/sharded.h"
#include "headrace/layout/layout.h"
#include "headrace/layout/order.h"
#include "headrace/shard/rank_state.h"

namespace headrace::shard {

using dispatch::Operator;
using dispatch::Stack;
using layout::Layout;
using layout::Order;
using layout::Sizes;

/// A tensor's geometry and layout. The whole's strides are the same on every rank, so that
/// composite operators take the same path, and each shard's follow from them.
struct Spec {
  uint64_t id = 0;  // never used again
  Layout layout;
  Sizes sizes;
  Sizes strides;
  int64_t offset = 0;
  Order order;
  Sizes local_sizes;
  Sizes local_strides;  // if it is dense

  [[nodiscard]] dispatch::Geometry geometry() const { return {sizes, strides, offset}; }
};

using SpecPointer = std::shared_ptr<const Spec>;

class Move;

/// One call of an operator. The stack holds its arguments, and afterwards its results.
struct Invocation {
  const std::shared_ptr<Grid>& grid;
  const Operator& op;
  Stack& stack;

  [[nodiscard]] c10::IValue& operator[](std::string_view argument) const;
  [[nodiscard]] const at::Tensor& tensor(std::string_view argument) const {
    return (*this)[argument].toTensor();
  }
  /// Undefined for None.
  [[nodiscard]] at::Tensor optional_tensor(std::string_view argument) const;
  [[nodiscard]] bool has(std::string_view argument) const;
};

/// Serves every call of one operator with the same layouts and the same arguments other than
/// floating-point numbers and scalars. It must not own the grid.
using Plan = std::function<void(const Invocation&)>;

/// Any thread may use it.
class Grid {
 public:
  /// The same for equal meshes, while a tensor holds it.
  static std::shared_ptr<Grid> of(const Mesh& mesh);

  explicit Grid(const Mesh& mesh);
  Grid(const Grid&) = delete;
  Grid& operator=(const Grid&) = delete;
  ~Grid();

  [[nodiscard]] const Mesh& mesh() const { return mesh_; }
  [[nodiscard]] const layout::MeshShape& shape() const { return mesh_.shape(); }
  [[nodiscard]] const layout::Coordinate& coordinate() const { return coordinate_; }
  [[nodiscard]] const std::shared_ptr<RankState>& rank() const { return rank_; }
  [[nodiscard]] uint64_t id() const { return id_; }
  /// `Mesh([3, 2], [dp, tp]) of ranks [0, 1, ...]`.
  [[nodiscard]] std::string describe() const;

  SpecPointer spec(const Layout& layout, const Sizes& strides, int64_t offset);
  SpecPointer dense_spec(const Layout& layout, const Order& order);

  /// This rank's shard under `to`. It is a view of `shard`, or else dense in that order.
  at::Tensor move(const at::Tensor& local_shard, const Layout& from, const Layout& to,
                  const Order& order);

  /// Null if there is none yet.
  std::shared_ptr<const Plan> find_plan(std::string_view key);
  std::shared_ptr<const Plan> add_plan(std::string_view key, Plan plan);

 private:
  struct KeyHash : std::hash<std::string_view> {
    using is_transparent = void;
  };
  using Moves = std::vector<c10::intrusive_ptr<Move>>;

  Moves moves(const Layout& from, const Layout& to);

  Mesh mesh_;
  layout::Coordinate coordinate_;
  std::shared_ptr<RankState> rank_;
  uint64_t id_;
  std::mutex mutex_;
  std::map<std::tuple<Layout, Sizes, int64_t>, SpecPointer, std::less<>> specs_;
  std::map<std::tuple<Layout, Layout>, Moves, std::less<>> moves_;
  std::unordered_map<std::string, std::shared_ptr<const Plan>, KeyHash, std::equal_to<>> plans_;
};

}  // namespace headrace::shard
