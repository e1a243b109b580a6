// Each operator is a vertex, and each value an edge whose capacity is the cost of keeping it:
//
//     source -> operator -> [made -> read] -> operator -> sink
//
// The source holds on to what cannot run again, and the sink to what cannot run early. Whatever the
// cut leaves with the sink runs in the late pass, and the values that it crosses are kept.
#include "headrace/compile/min_cut.h"

#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <ranges>
#include <set>
#include <utility>

#include "headrace/base/max_flow.h"
#include "headrace/compile/formulas.h"
#include "headrace/compile/fusion.h"
#include "headrace/dispatch/sharded.h"
#include "headrace/graph/cost.h"
#include "headrace/graph/traits.h"

namespace headrace::compile {
namespace {

// The cost of keeping a byte, and what is added if it must be written only for that.
constexpr int64_t kByteCost = 16;
constexpr int64_t kWritingCost = 8;
constexpr int64_t kHoistingCost = 1;
// Under a budget the additions only break ties.
constexpr int64_t kBudgetedByteCost = 4096;

bool may_run_twice(const graph::Node& node) {
  return !node.random && !node.has_effect && dispatch::is_aten(node.op) &&
         !node.op.hasTag(at::Tag::nondeterministic_bitwise);
}

// Keeping such a reduction's result costs next to nothing, and computing it a pass over its input.
bool shrinks_much(const graph::Graph& graph, const graph::Node& node) {
  constexpr int64_t kFactor = 4;
  int64_t written = 0;
  for (const graph::ValueId output : node.outputs()) written += graph.type(output).numel();
  return std::ranges::any_of(node.arguments, [&](const graph::Argument& argument) {
    return std::ranges::any_of(
        argument.refs, [&](const graph::Ref& ref) { return ref.type.numel() > kFactor * written; });
  });
}

std::vector<int> narrow_places(const std::vector<int64_t>& crossing,
                               const std::vector<int64_t>& kept, int in_flight) {
  std::vector<int> places;
  if (kept.empty()) return places;
  std::vector<int64_t> widths = crossing;
  std::ranges::sort(widths);
  const auto spacing =
      static_cast<int64_t>(std::sqrt(static_cast<double>(kept.back()) * in_flight *
                                     static_cast<double>(widths[widths.size() / 5])));
  for (int64_t start = 0; start + spacing < kept.back();) {
    const auto first = std::ranges::upper_bound(kept, start + (spacing / 2)) - kept.begin();
    const auto last = std::ranges::upper_bound(kept, start + (2 * spacing)) - kept.begin();
    const auto narrowest =
        std::min_element(crossing.begin() + first, crossing.begin() + std::max(last, first + 1));
    start = kept[places.emplace_back(narrowest - crossing.begin())];
  }
  return places;
}

class Cutter {
 public:
  Cutter(const graph::Graph& graph, const Boundary& boundary, const std::vector<ValueRole>& values,
         const Recomputation& recomputation)
      : graph_(graph), roles_(values), recomputation_(recomputation) {
    for (const graph::NodeId id : boundary.early) add_operator(id, false);
    for (const graph::NodeId id : boundary.late) add_operator(id, true);
    // A link of a residual stream would take all the earlier ones, and so be made long before it
    // is read.
    const auto skips = [&](int buffer) { return buffers_[buffer].skips; };
    for (Operation& operation : operations_) {
      if (std::ranges::any_of(operation.inputs, skips) &&
          std::ranges::any_of(operation.outputs, skips))
        operation.may_move = false;
    }
  }

  Division run() {
    Division division = divide({}, kByteCost);
    if (recomputation_.budget >= 1) return division;
    if (recomputation_.in_flight > 0) pin_checkpoints(division);
    const std::vector<int> costly = cheapest_first();
    const auto with_first = [&](size_t count) {
      return divide(std::span(costly).first(count), kBudgetedByteCost);
    };
    const int64_t goal = std::max(
        static_cast<int64_t>(recomputation_.budget * static_cast<double>(bytes_of(division))),
        bytes_of(with_first(costly.size())));
    const auto counts = std::views::iota(size_t{0}, costly.size());
    const auto enough = std::ranges::partition_point(
        counts, [&](size_t count) { return bytes_of(with_first(count)) > goal; });
    return with_first(static_cast<size_t>(enough - counts.begin()));
  }

 private:
  struct Operation {
    graph::NodeId id;
    c10::SmallVector<int, 4> inputs;  // into `buffers_`
    c10::SmallVector<int, 4> outputs;
    bool is_late = false;
    bool may_move = false;  // to the other pass, at little cost
  };

  struct Buffer {
    graph::ValueId id;
    int producer = -1;         // into `operations_`
    int depth = 0;             // the most operators that do not fuse on a way to it
    int layer = 0;             // the same for those that are in no kernel at all
    bool is_available = true;  // to the early pass
    bool is_written = true;    // to memory by the early pass, whether or not it is kept
    bool skips = false;        // an early operator joins it to something of a later layer
    bool is_pinned = false;    // it is not to be computed again
  };

  int buffer_of(graph::ValueId id) {
    const auto [place, is_new] = places_.emplace(id, buffers_.size());
    if (is_new) buffers_.push_back({.id = id, .is_available = !roles_[id].arrives_late});
    return place->second;
  }

  void add_operator(graph::NodeId id, bool is_late) {
    const graph::Node& node = graph_.nodes[id];
    const std::optional<Formula> formula = formula_of(graph_, node);
    const bool fuses = fuses_cheaply(formula);
    Operation operation{.id = id, .is_late = is_late, .may_move = fuses && may_run_twice(node)};
    int depth = 0;
    int layer = 0;
    for (const graph::ValueId input : node.inputs()) {
      const Buffer& buffer = buffers_[operation.inputs.emplace_back(buffer_of(input))];
      depth = std::max(depth, buffer.depth);
      layer = std::max(layer, buffer.layer);
      operation.may_move &= buffer.is_available;
    }
    // A kernel and ATen may round differently, and an equality would then miss its maximum.
    const bool pins =
        graph::is_one_of(node.op, {"eq", "ne"}) || (!fuses && !recomputation_.writes_again);
    for (const int input : operation.inputs) {
      Buffer& buffer = buffers_[input];
      buffer.is_written |= !is_late && (!fuses || buffer.depth < depth);
      buffer.skips |= !is_late && fuses && buffer.layer < layer && buffer.layer > 0;
      buffer.is_pinned |= is_late && pins && !is_made_late(buffer);
    }
    const graph::ValueIds outputs = node.outputs();
    const auto leaves = [&](graph::ValueId value) { return roles_[value].leaves; };
    if (is_late ? std::ranges::any_of(outputs, leaves) : shrinks_much(graph_, node)) {
      operation.may_move = false;
    }
    for (const graph::ValueId output : outputs) {
      buffers_[operation.outputs.emplace_back(buffer_of(output))] = {
          .id = output,
          .producer = static_cast<int>(operations_.size()),
          .depth = depth + (fuses ? 0 : 1),
          .layer = layer + (formula ? 0 : 1),
          .is_available = !is_late || operation.may_move,
          .is_written = !fuses || leaves(output)};
    }
    operations_.push_back(std::move(operation));
  }

  [[nodiscard]] bool is_made_late(const Buffer& buffer) const {
    return buffer.producer >= 0 && operations_[buffer.producer].is_late;
  }

  [[nodiscard]] int64_t bytes_of(graph::ValueId value) const {
    return roles_[value].is_free ? 0 : bytes_held(graph_.type(value));
  }

  [[nodiscard]] int64_t bytes_of(const Division& division) const {
    int64_t bytes = 0;
    for (const graph::ValueId value : division.kept) bytes += bytes_of(value);
    return bytes;
  }

  // What crosses some narrow places of the early pass. Those are so far apart that together they
  // take about as many bytes as lie between two.
  void pin_checkpoints(const Division& division) {
    const auto early =
        static_cast<int>(std::ranges::count(operations_, false, &Operation::is_late));
    std::vector<int> last_read(buffers_.size(), -1);
    for (int i = 0; i < early; ++i) {
      for (const int input : operations_[i].inputs) last_read[input] = i;
    }
    std::vector<int64_t> crossing(early);  // both up to the end of each operation
    std::vector<int64_t> kept(early);
    for (size_t i = 0; i < buffers_.size(); ++i) {
      const Buffer& buffer = buffers_[i];
      if (buffer.producer < 0 || buffer.producer >= early) continue;
      crossing[buffer.producer] += bytes_of(buffer.id);
      crossing[std::max(last_read[i], buffer.producer)] -= bytes_of(buffer.id);
      if (std::ranges::binary_search(division.kept, buffer.id))
        kept[buffer.producer] += bytes_of(buffer.id);
    }
    std::partial_sum(crossing.begin(), crossing.end(), crossing.begin());
    std::partial_sum(kept.begin(), kept.end(), kept.begin());
    std::vector<int> places = narrow_places(crossing, kept, recomputation_.in_flight);
    for (size_t i = 0; i < buffers_.size(); ++i) {
      const auto next = std::ranges::lower_bound(places, buffers_[i].producer);
      buffers_[i].is_pinned |= next != places.end() && *next < last_read[i];
    }
  }

  // The early operations that only a budget runs again, by their time per byte of result.
  [[nodiscard]] std::vector<int> cheapest_first() const {
    std::vector<std::pair<double, int>> prices;
    for (int i = 0; i < std::ssize(operations_); ++i) {
      const graph::Node& node = graph_.nodes[operations_[i].id];
      if (operations_[i].is_late || operations_[i].may_move) continue;
      if (recomputation_.in_flight > 0 && dispatch::is_move(node.op))
        prices.emplace_back(
            dispatch::is_collective(node.op) ? std::numeric_limits<double>::max() : 0, i);
      if (!may_run_twice(node)) continue;
      int64_t bytes = 1;
      for (const graph::ValueId output : node.outputs()) bytes += bytes_of(output);
      prices.emplace_back(graph::cost_of(graph_, node) / static_cast<double>(bytes), i);
    }
    std::ranges::sort(prices);
    const auto order = std::views::values(prices);
    return {order.begin(), order.end()};
  }

  // For each buffer, whether the cheapest cut leaves it to be made in the late pass.
  [[nodiscard]] std::vector<bool> cut(std::span<const int> also_moving, int64_t byte_cost) const {
    FlowNetwork network;
    std::vector<int> made;
    std::vector<int> read;
    for (const Buffer& buffer : buffers_) {
      made.push_back(network.add_vertex());
      read.push_back(network.add_vertex());
      if (!buffer.is_available) continue;
      const int64_t cost = byte_cost + (buffer.is_written ? 0 : kWritingCost) +
                           (is_made_late(buffer) ? kHoistingCost : 0);
      network.add_edge(made.back(), read.back(), cost * bytes_of(buffer.id));
      if (buffer.producer < 0 || buffer.is_pinned) {
        network.add_edge(FlowNetwork::kSource, made.back());
      }
    }
    std::vector<bool> moves(operations_.size());
    for (const int operation : also_moving) moves[operation] = true;
    for (size_t i = 0; i < operations_.size(); ++i) {
      const Operation& operation = operations_[i];
      const int vertex = network.add_vertex();
      for (const int input : operation.inputs) network.add_edge(read[input], vertex);
      for (const int output : operation.outputs) network.add_edge(vertex, made[output]);
      if (operation.may_move || moves[i]) continue;
      if (operation.is_late) {
        network.add_edge(vertex, FlowNetwork::kSink);
      } else {
        network.add_edge(FlowNetwork::kSource, vertex);
      }
    }
    const std::vector<bool> with_sink = std::move(network).minimum_cut().with_sink;
    std::vector<bool> is_remade(made.size());
    for (size_t i = 0; i < made.size(); ++i) is_remade[i] = with_sink[made[i]];
    return is_remade;
  }

  // Going backwards, each operation says in which pass it needs its inputs.
  [[nodiscard]] Division divide(std::span<const int> also_moving, int64_t byte_cost) const {
    const std::vector<bool> is_remade = cut(also_moving, byte_cost);
    std::vector<bool> runs_early(operations_.size());
    std::vector<bool> runs_late(operations_.size());
    std::set<graph::ValueId> kept;
    Division division;
    for (size_t i = operations_.size(); i-- > 0;) {
      const Operation& operation = operations_[i];
      const bool late = runs_late[i] || (operation.is_late && !operation.may_move);
      const bool early = runs_early[i] || !operation.is_late || !late;
      if (late) division.late.push_back(operation.id);
      if (early) division.early.push_back(operation.id);
      for (const int input : operation.inputs) {
        const Buffer& buffer = buffers_[input];
        const bool keeps = late && buffer.is_available && !is_remade[input];
        if (keeps) kept.insert(buffer.id);
        if (buffer.producer < 0) continue;
        if (early || keeps) runs_early[buffer.producer] = true;
        if (late && !keeps) runs_late[buffer.producer] = true;
      }
    }
    division.kept.assign(kept.begin(), kept.end());
    std::ranges::sort(division.early);
    std::ranges::sort(division.late);
    return division;
  }

  const graph::Graph& graph_;
  const std::vector<ValueRole>& roles_;
  Recomputation recomputation_;
  std::vector<Operation> operations_;
  std::vector<Buffer> buffers_;
  ska::flat_hash_map<graph::ValueId, int> places_;  // in `buffers_`
};

}  // namespace

int64_t bytes_held(const graph::TensorType& type) {
  return std::min(type.numel() * type.item_bytes(), type.extent_bytes());
}

Division min_cut(const graph::Graph& graph, const Boundary& boundary,
                 const std::vector<ValueRole>& values, const Recomputation& recomputation) {
  return Cutter(graph, boundary, values, recomputation).run();
}

}  // namespace headrace::compile
