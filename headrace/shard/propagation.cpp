// Forwards, each node that reads a split value runs on the micro-batches if its rule allows, and
// whole otherwise. Backwards, a whole value that is only read in parts is then made in parts.
#include "headrace/shard/propagation.h"

#include <algorithm>
#include <map>
#include <utility>

#include "headrace/dispatch/sharded.h"
#include "headrace/graph/traits.h"
#include "headrace/shard/move.h"
#include "headrace/shard/ranges.h"

namespace headrace::shard {
namespace {

using graph::Node;
using Form = Use::Form;
using Kind = RowLayout::Kind;

bool is_broadcast(const TensorType& type) {
  for (int64_t dim = 0; dim < type.dim(); ++dim) {
    if (type.sizes[dim] > 1 && type.strides[dim] == 0) return true;
  }
  return false;
}

bool moves_operands(const Node& node) {
  const std::string_view name = node.name();
  return graph::is_one_of(node.op, {"cat", "copy_", "stack", "where"}) ||
         name.find("scatter") != std::string_view::npos || name.starts_with("aten::index_");
}

class Propagation {
 public:
  Propagation(const graph::Capture& capture, const std::vector<bool>& live, const Seeds& seeds,
              Solver& solver)
      : capture_(capture), graph_(capture.graph), live_(live), seeds_(seeds), solver_(solver) {
    const size_t values = graph_.values.size();
    state_.rows = seeds.rows;
    state_.layouts.resize(values);
    state_.is_late.resize(values);
    state_.hints.resize(values);
    state_.is_uniform.resize(values);
    state_.solutions.resize(graph_.nodes.size());
    state_.needs_caller.resize(values);
    state_.joined_for.assign(values, graph::kNoNode);
    std::vector<ValueId> cotangents;
    for (const graph::Source& source : capture.sources) {
      state_.is_late[source.value] = graph_.values[source.value].depends_on_weights;
      if (source.kind == graph::Source::Kind::cotangent) cotangents.push_back(source.value);
      if (source.kind == graph::Source::Kind::argument && seeds.rows) seed(source);
    }
    state_.is_gradient = graph_.descendants(cotangents);
    std::vector<ValueId> guarded;
    guarded.reserve(capture.guards.size());
    for (const graph::Guard& guard : capture.guards) guarded.push_back(guard.ref.value);
    is_guarded_ = graph_.ancestors(guarded);
  }

  Propagated run() && {
    if (!seeds_.rows) return std::move(state_);
    for (NodeId id = 0; id < std::ssize(graph_.nodes); ++id) {
      if (live_[id]) visit(id);
    }
    want_results();
    for (auto id = static_cast<NodeId>(graph_.nodes.size()); id-- > 0;) {
      if (live_[id]) sink(id);
    }
    return std::move(state_);
  }

 private:
  void seed(const graph::Source& source) {
    const Split split = seeds_.arguments[source.index];
    if (!split || !seeds_.is_late[source.index]) {
      state_.hints[source.value] = split;
      return;
    }
    state_.is_late[source.value] = true;
    state_.layouts[source.value] = {.kind = Kind::split, .split = split};
    has_late_arguments_ = true;
  }

  [[nodiscard]] Kind kind_of(ValueId value) const { return state_.layouts[value].kind; }

  // The model's code has seen its numbers, which were drawn for the whole batch.
  [[nodiscard]] bool was_drawn(const Node& node) const {
    return node.random &&
           std::ranges::any_of(node.outputs(), [&](ValueId v) -> bool { return is_guarded_[v]; });
  }

  static bool keeps_uniform(const Node& node) {
    if (node.inputs().empty())
      return !graph::is_one_of(node.op, {"arange", "eye", "linspace", "logspace", "randperm"});
    return node.op.hasTag(at::Tag::pointwise) || node.name() == "aten::div_";
  }

  void visit(NodeId id) {
    const Node& node = graph_.nodes[id];
    const graph::ValueIds inputs = node.inputs();
    const auto any = [&](const auto& holds) { return std::ranges::any_of(inputs, holds); };
    const bool is_late = dispatch::is_collective(node.op) ||
                         any([&](ValueId v) -> bool { return state_.is_late[v]; });
    const bool is_uniform =
        !any([&](ValueId v) { return !state_.is_uniform[v]; }) && keeps_uniform(node);
    for (const ValueId output : node.outputs()) {
      state_.is_late[output] = is_late;
      state_.is_uniform[output] = is_uniform;
    }
    if (!is_late) {
      pass_hints_on(id);
      return;
    }
    const auto is_local = [&](ValueId v) {
      return kind_of(v) != Kind::whole && kind_of(v) != Kind::pending;
    };
    const bool follows_caller = any([&](ValueId v) -> bool { return state_.needs_caller[v]; });
    std::optional<Solution> solution;
    const auto has_rows = [&](ValueId v) { return is_local(v) || state_.layouts[v].owner; };
    const auto is_apart = [&](ValueId v) {
      return has_rows(v) && state_.joined_for[v] == graph::kNoNode;
    };
    const bool stays_apart = follows_caller ? any(is_apart) : any(has_rows);
    if (stays_apart) solution = solve_for_ranges(solver_, id, state_);
    if (solution || any(is_local)) {
      if (!solution && stays_apart) solution = solve_for_rows(id);
    } else {
      solution = solve_without_rows(id, follows_caller);
    }
    const auto is_pending = [](const RowLayout& layout) { return layout.kind == Kind::pending; };
    if (solution && seeds_.joins_sums && !node.backward && any(is_local) &&
        std::ranges::any_of(solution->outputs, is_pending)) {
      solution.reset();
    }
    if (solution && !was_drawn(node) && !node.outputs().empty()) {
      adopt(id, std::move(*solution));
      return;
    }
    bool needs_caller = follows_caller || node.random.has_value();
    for (const ValueId input : inputs) needs_caller |= join(input, id);
    for (const ValueId output : node.outputs()) state_.needs_caller[output] = needs_caller;
  }

  // Returns whether the value is in parts.
  bool join(ValueId value, NodeId reader) {
    if (kind_of(value) == Kind::whole) return false;
    if (state_.joined_for[value] == graph::kNoNode) state_.joined_for[value] = reader;
    return true;
  }

  void adopt(NodeId id, Solution solution) {
    const Node& node = graph_.nodes[id];
    const auto refs = refs_of(node);
    for (size_t i = 0; i < refs.size(); ++i) {
      const Form form = solution.uses[i].form;
      if (refs[i]->value != graph::kBlank && kind_of(refs[i]->value) == Kind::pending &&
          (form == Form::whole || form == Form::split)) {
        join(refs[i]->value, id);
      }
    }
    const graph::ValueIds outputs = node.outputs();
    for (size_t i = 0; i < outputs.size(); ++i) state_.layouts[outputs[i]] = solution.outputs[i];
    if (!node.backward && graph::is_one_of(node.op, {"addmm", "mm"}) && !solution.owner)
      matmuls_[node.position] = outputs[0];
    state_.solutions[id] = std::move(solution);
  }

  std::optional<Solution> solve_for_rows(NodeId id) {
    Question question{.id = id};
    for (const graph::Ref* ref : refs_of(graph_.nodes[id])) {
      SplitDim& dim = question.operands.emplace_back();
      if (ref->value == graph::kBlank || kind_of(ref->value) != Kind::split) continue;
      dim = split_dim(ref->type, state_.layouts[ref->value].split, solver_.axes);
      if (!dim) return std::nullopt;
    }
    return solver_.solve(question, state_);
  }

  [[nodiscard]] SplitDim hinted_dim(const graph::Ref& ref) const {
    const Split hint = ref.value == graph::kBlank ? Split() : state_.hints[ref.value];
    return hint ? split_dim(ref.type, hint, solver_.axes) : SplitDim();
  }

  // By the first hint under which the rule fits.
  std::optional<Solution> solve_for_hints(NodeId id) {
    const auto refs = refs_of(graph_.nodes[id]);
    for (size_t i = 0; i < refs.size(); ++i) {
      const SplitDim dim = hinted_dim(*refs[i]);
      if (!dim) continue;
      Question question{.id = id, .operands = std::vector<SplitDim>(refs.size())};
      question.operands[i] = dim;
      if (std::optional<Solution> solution = solver_.solve(question, state_)) return solution;
    }
    return std::nullopt;
  }

  // A gradient that the caller has computed goes back to the micro-batches at the first matmul that
  // they have run, even if no activation of theirs comes before.
  std::optional<Solution> solve_like_matmul(NodeId id) {
    const auto matmul = matmuls_.find(graph_.nodes[id].position);
    const auto refs = refs_of(graph_.nodes[id]);
    if (matmul == matmuls_.end() || kind_of(matmul->second) != Kind::split || refs.empty() ||
        !state_.layouts[matmul->second].can_be_joined() ||
        refs[0]->type.sizes != graph_.type(matmul->second).sizes)
      return std::nullopt;
    Question question{.id = id, .operands = std::vector<SplitDim>(refs.size())};
    question.operands[0] =
        split_dim(graph_.type(matmul->second), state_.layouts[matmul->second].split, solver_.axes);
    return solver_.solve(question, state_);
  }

  // A hint binds nothing. So where the rule gives none, a result of the operand's size takes its.
  void pass_hints_on(NodeId id) {
    const Node& node = graph_.nodes[id];
    const graph::ValueIds outputs = node.outputs();
    const size_t conditions = state_.conditions.size();
    const std::optional<Solution> solution = solve_for_hints(id);
    state_.conditions.resize(conditions);
    for (size_t i = 0; i < outputs.size(); ++i) {
      Split& hint = state_.hints[outputs[i]];
      if (solution && solution->outputs[i].can_be_joined()) hint = solution->outputs[i].split;
      const TensorType& type = graph_.type(outputs[i]);
      for (const graph::Ref* ref : refs_of(node)) {
        const SplitDim dim = solution || hint ? SplitDim() : hinted_dim(*ref);
        if (dim && dim.dim < type.dim() && type.sizes[dim.dim] == ref->type.sizes[dim.dim])
          hint = buffer_split(type, type, dim, solver_.axes);
      }
    }
  }

  // The operands in which the node is jointly linear, if the pending ones are among them.
  std::optional<std::vector<size_t>> linear_operands(NodeId id,
                                                     const std::vector<size_t>& pending) {
    const Node& node = graph_.nodes[id];
    const auto refs = refs_of(node);
    if (dispatch::is_move(node.op))
      return move_of(node.arguments.back().constant).is_linear() ? std::optional(pending)
                                                                 : std::nullopt;
    if (graph::is_one_of(node.op, {"add", "add_", "sub", "sub_"}) &&
        node.argument("out") == nullptr)
      return refs.size() == 2 ? std::optional(std::vector<size_t>{0, 1}) : std::nullopt;
    const Recipe* recipe = solver_.recipe_of(id);
    if (recipe != nullptr && std::ranges::includes(recipe->linear, pending)) return recipe->linear;
    const auto is_pending = [&](ValueId value) { return kind_of(value) == Kind::pending; };
    const bool varies_as_gradients = std::ranges::all_of(node.inputs(), [&](ValueId value) {
      return is_pending(value) == state_.is_gradient[value];
    });
    // A formula of autograd's is linear as a whole, but not each step of one: that of
    // `logcumsumexp` takes the gradient's logarithm, and that of `matrix_exp` sets it beside other
    // numbers.
    const auto is_gradient_or_zeros = [&](ValueId value) {
      return is_pending(value) || state_.is_uniform[value] ||
             c10::isIntegralType(graph_.type(value).dtype, /*includeBool=*/true);
    };
    const bool is_linear_step =
        node.name().find("_backward") != std::string_view::npos ||
        (moves_operands(node) && std::ranges::all_of(node.inputs(), is_gradient_or_zeros));
    if ((node.is_linear && varies_as_gradients && is_linear_step) ||
        graph::is_linear(graph_, node, is_pending))
      return pending;
    return std::nullopt;
  }

  std::optional<Solution> solve_without_rows(NodeId id, bool follows_caller) {
    const Node& node = graph_.nodes[id];
    if (std::ranges::any_of(node.inputs(),
                            [&](ValueId v) { return kind_of(v) == Kind::pending; })) {
      if (follows_caller && !node.backward && !has_late_arguments_) return std::nullopt;
      return keep_pending(id);
    }
    if (!follows_caller) return solve_for_hints(id);
    return node.backward ? solve_like_matmul(id) : std::nullopt;
  }

  // A short integer's sum would wrap around.
  [[nodiscard]] bool has_summable_terms(const graph::Ref& ref) const {
    const c10::ScalarType dtype = ref.type.dtype;
    return state_.layouts[ref.value].reduction == layout::Reduction::sum &&
           !is_broadcast(ref.type) &&
           (!c10::isIntegralType(dtype, /*includeBool=*/true) || c10::elementSize(dtype) >= 4);
  }

  std::optional<Solution> keep_pending(NodeId id) {
    const Node& node = graph_.nodes[id];
    const auto refs = refs_of(node);
    std::vector<size_t> pending;
    for (size_t i = 0; i < refs.size(); ++i) {
      const ValueId value = refs[i]->value;
      if (value == graph::kBlank) continue;
      if (state_.hints[value]) return std::nullopt;  // the terms would be of the batch's size
      if (kind_of(value) != Kind::pending) continue;
      if (!has_summable_terms(*refs[i])) return std::nullopt;
      pending.push_back(i);
    }
    const auto is_floating = [&](ValueId v) {
      return c10::isFloatingType(graph_.type(v).dtype) || c10::isComplexType(graph_.type(v).dtype);
    };
    const graph::ValueIds outputs = node.outputs();
    const std::optional<std::vector<size_t>> linear = linear_operands(id, pending);
    if (!linear || node.random || !std::ranges::all_of(outputs, is_floating)) return std::nullopt;
    Solution solution{.uses = std::vector<Use>(refs.size()),
                      .outputs = std::vector(outputs.size(), RowLayout{.kind = Kind::pending})};
    for (const size_t i : *linear) {
      if (i >= refs.size() || refs[i]->value == graph::kBlank) continue;
      if (kind_of(refs[i]->value) == Kind::whole && !is_floating(refs[i]->value))
        return std::nullopt;
      if (refs[i]->type.is_number) return std::nullopt;
      solution.uses[i].form = Form::term;
    }
    // What a write leaves of a buffer becomes a term too.
    if (!node.arguments[0].updates.empty() && refs[0]->value != graph::kBlank &&
        solution.uses[0].form != Form::term && !refs[0]->type.covers(graph_.type(refs[0]->value)))
      return std::nullopt;
    return solution;
  }

  void want(ValueId value, Split split) {
    if (value == graph::kBlank) return;
    is_wanted_whole_[value] =
        is_wanted_whole_[value] || !split || (wanted_[value] && wanted_[value] != split);
    wanted_[value] = split;
  }

  void want_results() {
    wanted_.resize(graph_.values.size());
    is_wanted_whole_.resize(graph_.values.size());
    for (const graph::Output& output : capture_.outputs) want(output.ref.value, {});
    for (const graph::Term& term : capture_.gradients) want(term.ref.value, {});
    for (const graph::Update& update : capture_.updates) want(update.ref.value, {});
    for (const ValueId value : capture_.kept) want(value, {});
  }

  std::optional<Solution> solve_for_readers(NodeId id) {
    const Node& node = graph_.nodes[id];
    const graph::ValueIds outputs = node.outputs();
    Question question{.id = id, .has_wholes = true};
    for (const ValueId output : outputs) {
      if (is_wanted_whole_[output]) return std::nullopt;
      TensorType type = graph_.type(output);
      for (const graph::Argument& argument : node.arguments) {
        if (!argument.updates.empty() && argument.updates[0] == output)
          type = argument.refs[0].type;
      }
      question.outputs.push_back(wanted_[output] ? split_dim(type, wanted_[output], solver_.axes)
                                                 : SplitDim());
    }
    if (std::ranges::all_of(question.outputs, std::logical_not()) || was_drawn(node))
      return std::nullopt;
    std::optional<Solution> solution = solver_.solve(question, state_);
    for (size_t i = 0; solution && i < outputs.size(); ++i) {
      const RowLayout& layout = solution->outputs[i];
      if (wanted_[outputs[i]] &&
          (layout.kind != Kind::split || layout.indexes || layout.split != wanted_[outputs[i]]))
        return std::nullopt;
    }
    return solution;
  }

  void sink(NodeId id) {
    if (!state_.solutions[id]) {
      if (std::optional<Solution> solution = solve_for_readers(id)) adopt(id, std::move(*solution));
    }
    const auto refs = refs_of(graph_.nodes[id]);
    for (size_t i = 0; i < refs.size(); ++i) {
      const Use use = state_.solutions[id] ? state_.solutions[id]->uses[i] : Use();
      want(refs[i]->value, use.form == Form::split && !use.rebased ? use.buffer : Split());
    }
  }

  const graph::Capture& capture_;
  const graph::Graph& graph_;
  const std::vector<bool>& live_;
  const Seeds& seeds_;
  Solver& solver_;
  Propagated state_;
  bool has_late_arguments_ = false;
  std::map<int, ValueId> matmuls_;  // the results of those that are solved, by position
  std::vector<bool> is_guarded_;    // these three by value
  std::vector<Split> wanted_;
  std::vector<bool> is_wanted_whole_;
};

}  // namespace

Propagated propagate_rows(const graph::Capture& capture, const std::vector<bool>& live,
                          const Seeds& seeds, Solver& solver) {
  return Propagation(capture, live, seeds, solver).run();
}

}  // namespace headrace::shard
