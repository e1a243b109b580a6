#include "headrace/shard/solver.h"

#include <algorithm>
#include <utility>

#include "headrace/dispatch/phantom.h"
#include "headrace/graph/signature.h"
#include "headrace/shard/rules/table.h"
#include "headrace/shard/selections.h"

namespace headrace::shard {
namespace {

using Kind = RowLayout::Kind;
using Form = Use::Form;
using Splits = std::map<char, Split>;

bool has(const std::vector<size_t>& operands, size_t operand) {
  return std::ranges::count(operands, operand) > 0;
}

// All the splits that are given must be of one label.
Splits given_splits(const graph::Node& node, const Recipe& recipe, const Question& question) {
  Splits splits;
  const auto agrees = [&](char label, Split split) {
    if (splits.empty()) splits = splits_from(recipe, label, split);
    const auto found = splits.find(label);
    return found != splits.end() && found->second == split;
  };
  for (size_t i = 0; i < question.operands.size(); ++i) {
    const SplitDim& given = question.operands[i];
    if (!given) continue;
    const bool is_labelled =
        i < recipe.operands.size() && given.dim < std::ssize(recipe.operands[i]);
    if (!is_labelled || !agrees(recipe.operands[i][given.dim], given.split)) return {};
  }
  for (size_t i = 0; i < question.outputs.size(); ++i) {
    const SplitDim& given = question.outputs[i];
    if (given && !agrees(output_label(node, recipe, i, given.dim), given.split)) return {};
  }
  return splits;
}

// Lays a labelling over a node's refs and values.
class Fitting {
 public:
  Fitting(Solver& solver, const RowLayouts& state, const Question& question, const Recipe& recipe,
          const Labelling& labelling)
      : graph_(solver.graph),
        axes_(solver.axes),
        node_(graph_.nodes[question.id]),
        state_(state),
        has_wholes_(question.has_wholes),
        recipe_(recipe),
        labelling_(labelling) {}

  std::optional<Solution> run() && {
    for (const ValueId value : node_.results) add_result(value);
    for (const graph::Argument& argument : node_.arguments) {
      for (size_t i = 0; i < argument.refs.size(); ++i)
        add_operand(argument.refs[i],
                    argument.updates.empty() ? graph::kBlank : argument.updates[i]);
    }
    if (!fits_) return std::nullopt;
    for (const auto& [output, own] : labelling_.overrides) {
      RowLayout& layout = solution_.outputs.at(output);
      if (own.kind != Kind::whole) layout = own;
      layout.indexes = own.indexes;
    }
    add_sizes();
    for (const auto& [label, split] : labelling_.splits) {
      if (recipe_.averaged.find(label) != Labels::npos) solution_.averaged = split.axis;
    }
    return std::move(solution_);
  }

 private:
  SplitDim cut_dim(const Labels& labels, const TensorType& type) {
    SplitDim found;
    for (int64_t dim = 0; dim < std::ssize(labels); ++dim) {
      const auto split = labelling_.splits.find(labels[dim]);
      if (split == labelling_.splits.end()) continue;
      fits_ &= !found && std::ssize(labels) == type.dim() &&
               type.sizes[dim] % split->second.period() == 0;
      found = {.dim = dim, .split = split->second};
    }
    return fits_ ? found : SplitDim();
  }

  void add_result(ValueId value) {
    const size_t index = next_result_++;
    if (value == graph::kBlank) return;
    if (index >= recipe_.results.size() || recipe_.results[index] == kAuxiliary) {
      solution_.outputs.push_back({.kind = Kind::auxiliary});
      return;
    }
    const TensorType& type = graph_.type(value);
    const SplitDim dim = cut_dim(recipe_.results[index], type);
    const Split split = dim ? buffer_split(type, type, dim, axes_) : Split();
    fits_ &= !dim || split;
    solution_.outputs.push_back({.kind = dim ? Kind::split : Kind::pending,
                                 .split = split,
                                 .reduction = recipe_.reduction});
  }

  void add_operand(const graph::Ref& ref, ValueId update) {
    const size_t index = solution_.uses.size();
    const SplitDim dim =
        index < recipe_.operands.size() ? cut_dim(recipe_.operands[index], ref.type) : SplitDim();
    Use use = dim ? split_use(index, ref, update, dim) : whole_use(index, ref);
    if (const auto rebased = labelling_.rebased.find(index); rebased != labelling_.rebased.end())
      use.rebased = rebased->second;
    solution_.uses.push_back(use);
    if (update == graph::kBlank) return;
    fits_ &= (use.form == Form::split || use.form == Form::term) && !std::exchange(writes_, true);
    solution_.outputs.push_back(
        {.kind = use.form == Form::split ? Kind::split : Kind::pending, .split = use.buffer});
  }

  Use split_use(size_t index, const graph::Ref& ref, ValueId update, const SplitDim& dim) {
    const bool is_blank = ref.value == graph::kBlank;
    if (is_blank && update == graph::kBlank) return {.dim = dim};
    const RowLayout layout = is_blank ? RowLayout() : state_.layouts[ref.value];
    const auto under = [&](Split buffer) {
      const SplitDim seen = buffer ? split_dim(ref.type, buffer, axes_) : SplitDim();
      return seen.dim == dim.dim && seen.split == dim.split
                 ? std::optional(Use{.form = Form::split, .buffer = buffer, .dim = seen})
                 : std::nullopt;
    };
    if (layout.kind == Kind::split) {
      const std::optional<Use> own = under(layout.split);
      if (own && (!layout.indexes || has(labelling_.local, index))) return *own;
    }
    fits_ &= can_be_whole(layout);
    if (ref.type.strides[dim.dim] == 0) return {.dim = dim};
    fits_ &= !dim.split.is_sorted() || is_blank || state_.is_uniform[ref.value];
    std::optional<Use> use = is_blank ? std::nullopt : under(state_.hints[ref.value]);
    if (!use)
      use = under(buffer_split(graph_.type(is_blank ? update : ref.value), ref.type, dim, axes_));
    fits_ &= use.has_value();
    return use.value_or(Use());
  }

  Use whole_use(size_t index, const graph::Ref& ref) {
    if (ref.value == graph::kBlank) return {};
    const RowLayout& layout = state_.layouts[ref.value];
    if (has(labelling_.local, index) || (layout.kind == Kind::auxiliary && node_.backward) ||
        (layout.kind == Kind::pending && has(recipe_.unread, index))) {
      return {.form = Form::local};
    }
    fits_ &= can_be_whole(layout);
    const bool is_pending =
        !recipe_.results.empty() && std::ranges::none_of(recipe_.results[0], [&](char label) {
          return labelling_.splits.contains(label);
        });
    if (!is_pending || !has(recipe_.addends, index)) return {};
    fits_ &= c10::isFloatingType(ref.type.dtype) && layout.kind != Kind::split &&
             layout.reduction == layout::Reduction::sum;
    return {.form = Form::term};
  }

  // Waiting for the terms of a sum costs less than joining the rows.
  [[nodiscard]] bool can_be_whole(const RowLayout& layout) const {
    return layout.kind == Kind::whole || layout.kind == Kind::pending ||
           (has_wholes_ && layout.can_be_joined());
  }

  void add_sizes() {
    for (const auto& [name, labels] : recipe_.size_arguments) {
      const std::optional<int> argument = node_.op.schema().argumentIndexWithName(name);
      if (!argument || node_.arguments[*argument].constant.isNone()) continue;
      for (size_t position = 0; position < labels.size(); ++position) {
        const auto split = labelling_.splits.find(labels[position]);
        if (split == labelling_.splits.end()) continue;
        solution_.sizes.push_back({static_cast<size_t>(*argument), position, split->second});
      }
    }
  }

  const graph::Graph& graph_;
  Axes& axes_;
  const graph::Node& node_;
  const RowLayouts& state_;
  bool has_wholes_;
  const Recipe& recipe_;
  const Labelling& labelling_;
  Solution solution_;
  size_t next_result_ = 0;
  bool writes_ = false;
  bool fits_ = true;
};

}  // namespace

c10::SmallVector<const graph::Ref*, 4> refs_of(const graph::Node& node) {
  c10::SmallVector<const graph::Ref*, 4> refs;
  for (const graph::Argument& argument : node.arguments) {
    for (const graph::Ref& ref : argument.refs) refs.push_back(&ref);
  }
  return refs;
}

char output_label(const graph::Node& node, const Recipe& recipe, size_t output, int64_t dim) {
  const auto at = [&](const std::vector<Labels>& terms, size_t index) {
    return index < terms.size() && dim < std::ssize(terms[index]) ? terms[index][dim] : kWhole;
  };
  for (size_t i = 0; i < node.results.size(); ++i) {
    if (node.results[i] != graph::kBlank && output-- == 0) return at(recipe.results, i);
  }
  size_t operand = 0;
  for (const graph::Argument& argument : node.arguments) {
    if (!argument.updates.empty()) break;
    operand += argument.refs.size();
  }
  return at(recipe.operands, operand);
}

std::map<char, Split> splits_from(const Recipe& recipe, char label, Split split) {
  for (const layout::Multiple& multiple : recipe.multiples) {
    if (multiple.label != label) continue;
    if (split.inner % multiple.inner != 0) return {};
    label = multiple.base;
    split.inner /= multiple.inner;
  }
  if (label == kWhole || (recipe.whole + recipe.unbroken).find(label) != Labels::npos) return {};
  Splits splits{{label, split}};
  for (const layout::Multiple& multiple : recipe.multiples) {
    if (multiple.base == label)
      splits[multiple.label] = {.axis = split.axis, .inner = split.inner * multiple.inner};
  }
  return splits;
}

const Recipe* Solver::recipe_of(NodeId id) {
  if (recipes_[id] == nullptr) {
    const graph::Node& node = graph.nodes[id];
    graph::Signature signature;
    signature.add(node.op);
    for (const graph::Argument& argument : node.arguments) {
      signature.add(argument.constant, /*with_numbers=*/true);
      for (const graph::Ref& ref : argument.refs) signature.add(ref.type);
    }
    const auto [entry, is_new] = by_signature_.try_emplace(std::move(signature).take());
    if (is_new) entry->second = describe(node.op, graph::phantom_arguments(node));
    recipes_[id] = &entry->second;
  }
  return recipes_[id]->has_value() ? &**recipes_[id] : nullptr;
}

std::optional<Solution> Solver::solve(const Question& question, RowLayouts& state) {
  const size_t conditions = state.conditions.size();
  if (const std::optional<Labelling> selection = label_selection(*this, question, state)) {
    if (auto solution = Fitting(*this, state, question, selection->recipe, *selection).run())
      return solution;
  }
  state.conditions.resize(conditions);
  const Recipe* recipe = recipe_of(question.id);
  if (recipe == nullptr) return std::nullopt;
  const Labelling labelling{.splits = given_splits(graph.nodes[question.id], *recipe, question)};
  if (labelling.splits.empty()) return std::nullopt;
  return Fitting(*this, state, question, *recipe, labelling).run();
}

}  // namespace headrace::shard
