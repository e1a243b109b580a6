// Carries out one hop of a redistribution, as an operator that a capture can record.
#pragma once

#include <ATen/core/ivalue.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "headrace/comm/communicator.h"
#include "headrace/dispatch/sharded.h"
#include "headrace/layout/route.h"
#include "headrace/shard/grid.h"

namespace headrace::shard {

/// Where a block lies in the sender's shard, or in the receiver's.
class Selection {
 public:
  Selection(const layout::Block& block, int64_t layout::Run::* start);

  /// Whether `read` gives a view with the same dimensions.
  [[nodiscard]] bool is_box() const { return is_box_; }
  [[nodiscard]] at::Tensor read(const at::Tensor& local_shard) const;
  void write(const at::Tensor& local_shard, const at::Tensor& block) const;
  /// Of what `read` gives.
  [[nodiscard]] const Sizes& sizes() const { return sizes_; }

 private:
  [[nodiscard]] at::Tensor narrowed(at::Tensor local_shard) const;

  /// Evenly spaced runs of one length, which a view gives as two dimensions.
  struct Windows {
    int64_t dim = 0;
    int64_t length = 0;
    int64_t spacing = 0;
  };

  std::vector<std::optional<layout::Range>> ranges_;
  std::vector<Windows> windows_;
  c10::List<std::optional<at::Tensor>> indices_;  // for the dimensions that have no one range
  Sizes sizes_;
  bool is_box_ = true;
  bool is_view_ = true;
};

/// It does not need its grid, so a graph may keep it.
class Move final : public dispatch::AsyncCollective {
 public:
  /// As the rank at `coordinate` makes it, by default this one. Only a hop that needs no collective
  /// can be made for another.
  Move(Mesh mesh, std::shared_ptr<RankState> rank, const layout::Hop& hop,
       const std::optional<layout::Coordinate>& coordinate = std::nullopt);

  [[nodiscard]] layout::Collective collective() const { return collective_; }
  /// The same on all ranks.
  [[nodiscard]] const std::string& purpose() const { return purpose_; }

  /// Whether the results for the terms of a sum add up to the result for that sum.
  [[nodiscard]] bool is_linear() const;
  /// A dimension rule in which those that no rank divides may be cut.
  [[nodiscard]] std::string rule() const;
  /// For a shard with another size along such a dimension.
  [[nodiscard]] c10::intrusive_ptr<Move> resized(int64_t dim, int64_t size) const;

  /// Uninitialised, and dense in that order.
  [[nodiscard]] at::Tensor allocate(const at::TensorOptions& options, const Order& order) const;
  /// The new shard, in memory of its own.
  [[nodiscard]] at::Tensor run(const at::Tensor& local_shard, const Order& order) const;
  [[nodiscard]] std::function<void()> start(const at::Tensor& local_shard,
                                            const at::Tensor& result) const override;
  /// The new shard as a view of the old one, if it is that.
  [[nodiscard]] std::optional<at::Tensor> view(const at::Tensor& local_shard) const;

 private:
  struct Partner {
    std::optional<Selection> sent;
    std::optional<Selection> received;
    bool is_first_term = true;
  };

  using Wait = std::function<void()>;

  [[nodiscard]] Wait all_reduce(const at::Tensor& local_shard, const at::Tensor& result) const;
  [[nodiscard]] Wait exchange_blocks(const at::Tensor& local_shard, const at::Tensor& result) const;
  [[nodiscard]] Wait issue(c10::function_ref<comm::Request()> collective) const;
  void assemble(const std::vector<at::Tensor>& blocks, const at::Tensor& result) const;

  Mesh mesh_;
  layout::Hop hop_;
  layout::Collective collective_;
  layout::Reduction reduction_;
  int64_t terms_ = 1;
  std::optional<double> padding_;
  Sizes sizes_;
  std::string purpose_;
  std::shared_ptr<RankState> rank_;
  std::shared_ptr<comm::Communicator> peers_;  // null without a collective
  std::vector<Partner> partners_;
  bool gathers_evenly_ = false;
};

/// Ranks check before each collective that they are at the same one. While this lives, this thread
/// leaves that out, since they have agreed on all of them.
class AgreedCollectives {
 public:
  /// `issued` counts them.
  explicit AgreedCollectives(size_t& issued);
  AgreedCollectives(const AgreedCollectives&) = delete;
  AgreedCollectives& operator=(const AgreedCollectives&) = delete;
  ~AgreedCollectives();

  /// This thread issues one.
  static void count();
};

/// The last argument of such an operator.
const Move& move_of(const c10::IValue& capsule);

/// Through the dispatcher, unless a view will do.
at::Tensor call_move(const c10::intrusive_ptr<Move>& move, const at::Tensor& local_shard,
                     const Order& order);

}  // namespace headrace::shard
