#include "headrace/shard/rounds.h"

#include <algorithm>
#include <bit>
#include <map>
#include <set>
#include <utility>

#include "headrace/dispatch/sharded.h"
#include "headrace/graph/cost.h"

namespace headrace::shard {
namespace {

using graph::Node;
using Kind = RowLayout::Kind;

// The caller's work overlaps with none.
constexpr double kCallerPenalty = 2;

class Ordering {
 public:
  Ordering(const graph::Capture& capture, const std::vector<bool>& live, const Propagated& state)
      : capture_(capture),
        graph_(capture.graph),
        live_(live),
        state_(state),
        earliest_(graph_.values.size()),
        ready_(graph_.values.size()),
        has_parameter_(graph_.values.size()),
        read_in_(graph_.values.size()),
        deadline_(graph_.values.size(), Rounds::kNever) {
    rounds_.in_microbatches.resize(graph_.nodes.size());
    rounds_.in_caller.resize(graph_.nodes.size());
    rounds_.returned_by.assign(graph_.values.size(), Rounds::kNever);
    rounds_.is_replicated.resize(graph_.values.size());
  }

  Rounds run() && {
    for (const graph::Source& source : capture_.sources) {
      has_parameter_[source.value] = source.is_parameter;
      rounds_.is_replicated[source.value] =
          source.kind == graph::Source::Kind::state || source.kind == graph::Source::Kind::constant;
      if (state_.layouts[source.value].kind == Kind::split) ready_[source.value] = 1;
    }
    for (NodeId id = 0; id < std::ssize(graph_.nodes); ++id) {
      if (live_[id]) find_earliest(id);
    }
    const std::vector<ValueId> results = count_rounds();
    if (rounds_.count > Rounds::kMost) {
      rounds_.is_possible = false;
      find_first_join();
      return std::move(rounds_);
    }
    for (const ValueId value : results) need_whole(value, rounds_.count);
    for (size_t i = 0; i < capture_.gradients.size(); ++i) {
      if (rounds_.is_microbatch_term[i])
        read(capture_.gradients[i].ref.value, {.form = Use::Form::term}, last());
    }
    for (auto id = static_cast<NodeId>(graph_.nodes.size()); id-- > 0;) {
      if (live_[id]) place(id);
    }
    find_barriers();
    find_first_join();
    check_draws();
    return std::move(rounds_);
  }

 private:
  [[nodiscard]] Rounds::Set last() const { return Rounds::Set{1} << (rounds_.count - 1U); }
  [[nodiscard]] bool is_split() const { return static_cast<bool>(state_.rows); }
  [[nodiscard]] Use use_of(NodeId id, size_t operand) const {
    return state_.solutions[id] ? state_.solutions[id]->uses[operand] : Use();
  }
  [[nodiscard]] bool is_joined(ValueId value) const {
    return state_.is_late[value] && state_.layouts[value].can_be_joined();
  }

  // The first round in which a micro-batch can have each output, and after how many the caller can.
  void find_earliest(NodeId id) {
    const Node& node = graph_.nodes[id];
    const auto refs = refs_of(node);
    int earliest = 0;
    int ready = 0;
    bool has_parameter = false;
    for (size_t i = 0; i < refs.size(); ++i) {
      const ValueId value = refs[i]->value;
      if (value == graph::kBlank) continue;
      const bool is_local = is_computed_locally(state_, rounds_, value, use_of(id, i));
      earliest = std::max(earliest, is_local ? earliest_[value] : ready_[value]);
      ready = std::max(ready, ready_[value]);
      has_parameter |= has_parameter_[value];
    }
    for (const ValueId output : node.outputs()) {
      if (!node.backward && !graph_.values[output].depends_on_batch)
        of_weights_alone_.insert(node.position);
      earliest_[output] = earliest;
      ready_[output] = is_joined(output) ? earliest + 1 : ready;
      has_parameter_[output] = has_parameter;
      rounds_.is_replicated[output] =
          !is_split() || (!state_.solutions[id] && !state_.needs_caller[output] &&
                          (state_.is_late[output] || !graph_.values[output].depends_on_batch));
    }
  }

  // Returns what the caller needs in the end.
  std::vector<ValueId> count_rounds() {
    std::vector<ValueId> results = capture_.kept;
    for (const graph::Output& output : capture_.outputs) results.push_back(output.ref.value);
    for (const graph::Update& update : capture_.updates) results.push_back(update.ref.value);
    int& count = rounds_.count;
    for (const graph::Term& term : capture_.gradients) {
      const ValueId value = term.ref.value;
      const RowLayout& layout = state_.layouts[value];
      // A micro-batch has only its own rows of such a source, and so no term for the others'.
      const bool is_apart = state_.layouts[capture_.sources[term.source].value].kind == Kind::split;
      const bool is_own =
          !is_apart &&
          (rounds_.is_replicated[value] ||
           (layout.kind == Kind::pending && layout.reduction == layout::Reduction::sum));
      rounds_.is_microbatch_term.push_back(is_own);
      if (is_own) count = std::max(count, earliest_[value] + 1);
      if (!is_own) results.push_back(value);
    }
    for (NodeId id = 0; id < std::ssize(graph_.nodes); ++id) {
      const Node& node = graph_.nodes[id];
      if (!node.has_effect) continue;
      if (dispatch::is_collective(node.op)) {
        count = std::max(count, earliest_[node.results[0]] + 1);
      } else if (is_split()) {
        std::ranges::copy(node.inputs(), std::back_inserter(results));
      }
    }
    for (const ValueId value : results) count = std::max(count, ready_[value]);
    return results;
  }

  void need_whole(ValueId value, int deadline) {
    deadline_[value] = std::min(deadline_[value], deadline);
  }

  void read(ValueId value, const Use& use, Rounds::Set rounds) {
    if (is_computed_locally(state_, rounds_, value, use)) {
      read_in_[value] |= rounds;
      return;
    }
    rounds_.is_possible &= !use.buffer || !use.buffer.is_sorted();
    need_whole(value, std::countr_zero(rounds));
  }

  // Adds the rounds that need them. Returns before which one the caller must compute them.
  int place_outputs(const Node& node, Rounds::Set& rounds) {
    int deadline = Rounds::kNever;
    for (const ValueId output : node.outputs()) {
      rounds |= read_in_[output];
      const int own = deadline_[output];
      if (own == Rounds::kNever) continue;
      const bool is_returned = is_joined(output) || (rounds_.is_replicated[output] && own > 0 &&
                                                     (has_parameter_[output] || !is_split()));
      if (is_returned) {
        rounds_.returned_by[output] = own - 1;
        rounds |= Rounds::Set{1} << (own - 1U);
      } else {
        deadline = std::min(deadline, own);
      }
    }
    return deadline;
  }

  void place(NodeId id) {
    const Node& node = graph_.nodes[id];
    const bool is_collective = dispatch::is_collective(node.op);
    Rounds::Set& rounds = rounds_.in_microbatches[id];
    int deadline = place_outputs(node, rounds);
    // Each rank that shares a stage runs the same collectives, whatever it needs of them.
    if (is_collective) {
      const int first = node.backward ? rounds_.count - 1 : earliest_[node.results[0]];
      for (int round = first; round < rounds_.count; ++round)
        rounds |= Rounds::Set{1} << static_cast<unsigned>(round);
      rounds_.is_possible &= state_.solutions[id] || rounds_.is_replicated[node.results[0]];
    } else if (node.has_effect) {
      is_split() ? deadline = rounds_.count : rounds = last();
    }
    const auto refs = refs_of(node);
    for (size_t i = 0; i < refs.size(); ++i) {
      if (refs[i]->value == graph::kBlank) continue;
      if (rounds != 0) read(refs[i]->value, use_of(id, i), rounds);
      if (deadline != Rounds::kNever) need_whole(refs[i]->value, deadline);
    }
    rounds_.in_caller[id] = deadline != Rounds::kNever;
    if (rounds_.in_caller[id])
      rounds_.is_possible &= !is_collective && (!node.random || rounds == 0);
    add_work(id);
  }

  void add_work(NodeId id) {
    const Node& node = graph_.nodes[id];
    const graph::ValueIds inputs = node.inputs();
    const auto follows_batch = [&](ValueId value) { return graph_.values[value].depends_on_batch; };
    const auto is_weight = [&](ValueId value) {
      return has_parameter_[value] && !follows_batch(value);
    };
    if (std::ranges::none_of(inputs, follows_batch)) return;
    const double work = graph::cost_of(graph_, node);
    const bool is_late =
        std::ranges::any_of(inputs, [&](ValueId v) -> bool { return has_parameter_[v]; });
    const bool is_repeated = is_late && !state_.solutions[id] && is_split();
    const double times = std::popcount(rounds_.in_microbatches[id]) *
                             (is_repeated ? static_cast<double>(state_.rows.axis->parts()) : 1) +
                         (rounds_.in_caller[id] && is_late ? kCallerPenalty : 0);
    rounds_.work += work;
    rounds_.extra_work += work * std::max(times - 1, 0.0);
    if (std::ranges::none_of(inputs, is_weight) || of_weights_alone_.contains(node.position))
      return;
    rounds_.weight_work += work;
    if (!state_.solutions[id] || rounds_.in_caller[id]) rounds_.unsplit_weight_work += work;
  }

  void find_barriers() {
    std::vector<NodeId>& barriers = rounds_.barriers;
    barriers.assign(rounds_.count - 1, graph::kNoNode);
    for (ValueId value = 0; value < std::ssize(graph_.values); ++value) {
      const NodeId reader = state_.joined_for[value];
      if (deadline_[value] >= rounds_.count || deadline_[value] == 0 || reader == graph::kNoNode)
        continue;
      NodeId& first = barriers[deadline_[value] - 1];
      if (first == graph::kNoNode || reader < first) first = reader;
    }
    std::erase(barriers, graph::kNoNode);
  }

  void find_first_join() {
    NodeId& first = rounds_.first_join;
    for (ValueId value = 0; value < std::ssize(graph_.values); ++value) {
      const NodeId reader = state_.joined_for[value];
      const bool has_rows =
          state_.layouts[value].kind != Kind::pending || rounds_.count > Rounds::kMost;
      if (reader != graph::kNoNode && has_rows && (first == graph::kNoNode || reader < first))
        first = reader;
    }
  }

  // A checkpoint draws again from the same stream, and must get the same numbers.
  void check_draws() {
    std::map<uint64_t, std::vector<Split>> streams;
    for (NodeId id = 0; id < std::ssize(graph_.nodes); ++id) {
      const Node& node = graph_.nodes[id];
      if (!live_[id] || !node.random) continue;
      std::vector<Split> splits;
      for (const ValueId output : node.outputs()) splits.push_back(state_.layouts[output].split);
      rounds_.is_possible &= streams.try_emplace(*node.random, splits).first->second == splits;
    }
  }

  const graph::Capture& capture_;
  const graph::Graph& graph_;
  const std::vector<bool>& live_;
  const Propagated& state_;
  Rounds rounds_;
  std::set<int> of_weights_alone_;  // the positions of such forward nodes, and of their gradients
  // By value:
  std::vector<int> earliest_;
  std::vector<int> ready_;
  std::vector<bool> has_parameter_;
  std::vector<Rounds::Set> read_in_;
  std::vector<int> deadline_;  // the round before which the caller needs it whole
};

}  // namespace

NodeId Rounds::first_obstacle() const {
  if (barriers.empty()) return first_join;
  return first_join == graph::kNoNode ? barriers[0] : std::min(first_join, barriers[0]);
}

bool is_computed_locally(const Propagated& propagated, const Rounds& rounds, ValueId value,
                         const Use& use) {
  const RowLayout& layout = propagated.layouts[value];
  if (use.form == Use::Form::split)
    return layout.kind == Kind::split && layout.split == use.buffer && !use.rebased;
  if (use.form == Use::Form::local && layout.kind != Kind::whole) return true;
  return (use.form == Use::Form::term && layout.kind == Kind::pending) ||
         rounds.is_replicated[value];
}

Rounds order_rounds(const graph::Capture& capture, const std::vector<bool>& live,
                    const Propagated& propagated) {
  return Ordering(capture, live, propagated).run();
}

}  // namespace headrace::shard
