#include "headrace/shard/local_graph.h"

#include <algorithm>
#include <limits>
#include <tuple>
#include <unordered_map>
#include <utility>

#include "headrace/compile/replacement.h"
#include "headrace/dispatch/sharded.h"
#include "headrace/graph/shapes.h"
#include "headrace/shard/move.h"

namespace headrace::shard {
namespace {

using graph::Node;
using graph::Ref;
using graph::Source;
using Form = Use::Form;
using Kind = RowLayout::Kind;

TensorType type_in_part(const Ref& ref, const Use& use, size_t part) {
  if (use.form == Form::split) return local_type(ref.type, use.buffer, use.dim, part);
  TensorType type = ref.type;
  if (use.dim) type.sizes[use.dim.dim] = use.dim.split.local(type.sizes[use.dim.dim], part);
  if (!use.dim || ref.value != graph::kBlank) return type;
  // Only its shape is read, and the order of its dimensions.
  const Sizes sizes(type.sizes.begin(), type.sizes.end());
  type.strides = c10::DimVector(c10::IntArrayRef(
      layout::dense_strides(sizes, layout::order_of(ref.type.sizes, ref.type.strides))));
  return type;
}

// With the micro-batch's sizes, and still the whole graph's values.
Node resized(const Node& whole, const Solution& solution, size_t part) {
  Node node = whole;
  auto use = solution.uses.begin();
  for (graph::Argument& argument : node.arguments) {
    for (Ref& ref : argument.refs) ref.type = type_in_part(ref, *use++, part);
  }
  for (const auto& [argument, position, split] : solution.sizes) {
    c10::IValue& value = node.arguments[argument].constant;
    Sizes sizes = value.isInt() ? Sizes{value.toInt()} : value.toIntVector();
    sizes.at(position) = split.local(sizes[position], part);
    value = value.isInt() ? c10::IValue(sizes[0]) : c10::IValue(sizes);
  }
  if (dispatch::is_move(node.op) && solution.uses[0].dim) {
    c10::IValue& capsule = node.arguments.back().constant;
    const int64_t dim = solution.uses[0].dim.dim;
    capsule =
        c10::IValue::make_capsule(move_of(capsule).resized(dim, node.operand(0)->type.sizes[dim]));
  }
  return node;
}

c10::Scalar neutral_element(layout::Reduction reduction, c10::ScalarType dtype) {
  const bool is_least = reduction == layout::Reduction::maximum;
  if (!is_least && reduction != layout::Reduction::minimum) return 0;
  if (dtype == c10::kBool) return !is_least;
  if (c10::isFloatingType(dtype))
    return (is_least ? -1 : 1) * std::numeric_limits<double>::infinity();
  const bool is_signed = c10::isSignedType(dtype);
  const auto largest =
      static_cast<int64_t>(std::numeric_limits<uint64_t>::max() >>
                           (64 - (8 * c10::elementSize(dtype)) + (is_signed ? 1 : 0)));
  if (!is_least) return largest;
  return is_signed ? -largest - 1 : 0;
}

class Writer {
 public:
  Writer(const LocalGraphs& whole, size_t part, Round& ends)
      : whole_(whole),
        from_(whole.capture.graph),
        state_(whole.propagated),
        part_(part),
        ends_(ends),
        names_(from_.values.size(), graph::kBlank) {}

  graph::Capture run(int round) && {
    const Rounds& rounds = whole_.rounds;
    for (NodeId id = 0; id < std::ssize(from_.nodes); ++id) {
      if ((rounds.in_microbatches[id] >> static_cast<unsigned>(round) & 1U) != 0) add(id);
    }
    for (const PartResult& result : ends_.results)
      local_.outputs.push_back({.ref = local_.graph.ref(names_[result.value])});
    for (size_t i = 0; round + 1 == rounds.count && i < whole_.capture.gradients.size(); ++i) {
      if (rounds.is_microbatch_term[i]) add_term(whole_.capture.gradients[i]);
    }
    local_.marks = whole_.capture.marks;
    return std::move(local_);
  }

 private:
  [[nodiscard]] TensorType type_of(ValueId value, Split split) const {
    const TensorType& type = from_.type(value);
    return split ? local_type(type, split, split_dim(type, split, whole_.axes), part_) : type;
  }

  ValueId add_source(Source source, ValueId value, const TensorType& type) {
    graph::Value& own = local_.graph.values.emplace_back(from_.values[value]);
    own.type = type;
    own.producer = graph::kNoNode;
    source.value = static_cast<ValueId>(local_.graph.values.size()) - 1;
    return local_.sources.emplace_back(std::move(source)).value;
  }

  ValueId input(ValueId value, Split buffer, Split rebased) {
    const auto [entry, is_new] = inputs_.try_emplace({value, buffer, rebased});
    if (!is_new) return entry->second;
    std::vector<PartInput>& inputs = ends_.inputs;
    const auto index = static_cast<size_t>(std::ranges::find_if(inputs,
                                                                [&](const PartInput& each) {
                                                                  return each.value == value &&
                                                                         each.buffer == buffer &&
                                                                         each.rebased == rebased;
                                                                }) -
                                           inputs.begin());
    if (index == inputs.size()) {
      inputs.push_back(
          {.value = value,
           .buffer = buffer,
           .dim = buffer ? split_dim(from_.type(value), buffer, whole_.axes) : SplitDim(),
           .rebased = rebased,
           .is_gradient = state_.is_gradient[value]});
    }
    const bool is_source = from_.producer(value) == nullptr;
    return entry->second = add_source(
               {.kind =
                    state_.is_gradient[value] ? Source::Kind::cotangent : Source::Kind::argument,
                .index = index,
                .name = is_source ? whole_.capture.source_of(value).name : concat("input", index)},
               value, type_of(value, buffer));
  }

  ValueId read(ValueId value, const Use& use) {
    const bool is_source = from_.producer(value) == nullptr;
    if (!is_computed_locally(state_, whole_.rounds, value, use) ||
        (is_source && use.form == Form::split))
      return input(value, use.buffer, use.rebased);
    if (is_source && names_[value] == graph::kBlank)
      names_[value] = add_source(whole_.capture.source_of(value), value, from_.type(value));
    return names_[value];
  }

  void scale(ValueId result, ValueId value, double factor, const Node& model) {
    compile::Replacement nodes(local_.graph, model);
    if (factor == 0) {  // a mean over nothing is NaN
      nodes.overwrite(result, "aten::zero_", "", {});
      return;
    }
    nodes.call(result, "aten::mul", "Scalar",
               {graph::Argument::of(local_.graph.ref(value)), {.constant = factor}});
  }

  // The shares of a whole value add up to it.
  ValueId read_term(ValueId value, const Node& reader) {
    const ValueId own = read(value, {.form = Form::term});
    const double share =
        state_.rows ? state_.rows.axis->share(part_) : 1 / static_cast<double>(whole_.parts);
    if (state_.layouts[value].kind == Kind::pending || share == 1) return own;
    const ValueId result = local_.graph.add_value(TensorType(local_.graph.type(own)));
    scale(result, own, share, reader);
    return result;
  }

  void read_operands(Node& node, const std::optional<Solution>& solution) {
    size_t operand = 0;
    for (graph::Argument& argument : node.arguments) {
      for (Ref& ref : argument.refs) {
        const Use use = solution ? solution->uses[operand++] : Use();
        if (ref.value == graph::kBlank) continue;
        const bool is_auxiliary = state_.layouts[ref.value].kind == Kind::auxiliary;
        ref.value = use.form == Form::term ? read_term(ref.value, node) : read(ref.value, use);
        if (is_auxiliary && use.form == Form::local) ref.type = local_.graph.type(ref.value);
      }
    }
  }

  // Another micro-batch runs it, or this one has no part in it. Not every operator takes no rows.
  [[nodiscard]] bool leaves_out(const Node& node, const Solution& solution) const {
    if (solution.owner) return solution.owner != part_;
    if (node.random || node.has_effect) return false;
    const graph::ValueIds outputs = node.outputs();
    const auto is_empty = [&](ValueId output) {
      return state_.layouts[output].kind == Kind::split &&
             type_of_output(node, output).numel() == 0;
    };
    const RowLayout& first = solution.outputs.at(0);
    const bool is_extreme =
        first.kind == Kind::pending && (first.reduction == layout::Reduction::minimum ||
                                        first.reduction == layout::Reduction::maximum);
    return std::ranges::all_of(outputs, is_empty) ||
           (is_extreme && solution.uses[0].dim &&
            solution.uses[0].dim.split.axis->count(part_) == 0);
  }

  void leave_out(const Node& node, const Solution& solution) {
    auto use = solution.uses.begin();
    for (const graph::Argument& argument : node.arguments) {
      for (size_t i = 0; i < argument.refs.size(); ++i, ++use) {
        if (!argument.updates.empty() && use->form == Form::split)
          names_[argument.updates[i]] = read(argument.refs[i].value, *use);
      }
    }
    for (const ValueId output : node.outputs()) {
      if (names_[output] != graph::kBlank) continue;
      names_[output] = local_.graph.add_value(type_of_output(node, output));
      const c10::Scalar nothing =
          neutral_element(state_.layouts[output].reduction, from_.type(output).dtype);
      compile::Replacement(local_.graph, node)
          .overwrite(names_[output], "aten::fill_", "Scalar", {{.constant = nothing}});
    }
  }

  void add(NodeId id) {
    const std::optional<Solution>& solution = state_.solutions[id];
    if (solution && leaves_out(from_.nodes[id], *solution)) {
      leave_out(from_.nodes[id], *solution);
      return;
    }
    Node node = solution ? resized(from_.nodes[id], *solution, part_) : from_.nodes[id];
    read_operands(node, solution);
    if (solution && solution->localize) solution->localize(node, part_);
    const graph::ValueIds outputs = node.outputs();
    for (const ValueId output : outputs)
      names_[output] = local_.graph.add_value(type_of_output(node, output));
    for (ValueId& result : node.results) result = result == graph::kBlank ? result : names_[result];
    for (graph::Argument& argument : node.arguments) {
      for (ValueId& update : argument.updates) update = names_[update];
    }
    if (solution && node.name() == "aten::new_empty_strided")
      node.arguments[2].constant =
          c10::IntArrayRef(local_.graph.type(node.results[0]).strides).vec();
    local_.graph.add_node(std::move(node));
    if (!solution || solution->averaged == nullptr) return;
    const ValueId mean = names_[outputs[0]];
    names_[outputs[0]] = local_.graph.add_value(TensorType(local_.graph.type(mean)));
    scale(names_[outputs[0]], mean, solution->averaged->share(part_), from_.nodes[id]);
  }

  // `node` has the micro-batch's operands.
  [[nodiscard]] TensorType type_of_output(const Node& node, ValueId output) const {
    const RowLayout& layout = state_.layouts[output];
    if (layout.kind != Kind::auxiliary)
      return type_of(output, layout.kind == Kind::split ? layout.split : Split());
    const graph::SharedShapes shapes = graph::shapes_from_types(
        node.op, graph::phantom_arguments(node), [](const at::Tensor&) { return at::Tensor(); });
    return shapes->tensors.at(std::ranges::find(node.results, output) - node.results.begin())
        .type.value();
  }

  void add_term(const graph::Term& term) {
    if (state_.layouts[term.ref.value].owner.value_or(part_) != part_) return;
    const ValueId target = read(whole_.capture.sources[term.source].value, {});
    const Node* producer = from_.producer(term.ref.value);
    Node model = producer != nullptr ? *producer : from_.nodes.back();
    model.backward = true;
    model.is_deferred = false;
    const ValueId value = read_term(term.ref.value, model);
    local_.gradients.push_back(
        {.source = static_cast<size_t>(&local_.source_of(target) - local_.sources.data()),
         .ref = {.value = value, .type = term.ref.type}});
  }

  const LocalGraphs& whole_;
  const graph::Graph& from_;
  const Propagated& state_;
  size_t part_;
  Round& ends_;
  std::vector<ValueId> names_;  // by the whole graph's values
  std::map<std::tuple<ValueId, Split, Split>, ValueId> inputs_;
  graph::Capture local_;
};

}  // namespace

Round LocalGraphs::begin(int round) const {
  Round ends;
  const graph::Graph& graph = capture.graph;
  for (ValueId value = 0; value < std::ssize(graph.values); ++value) {
    if (rounds.returned_by[value] != round) continue;
    const RowLayout& layout = propagated.layouts[value];
    ends.results.push_back({.value = value,
                            .layout = layout,
                            .dim = layout.kind == Kind::split
                                       ? split_dim(graph.type(value), layout.split, axes)
                                       : SplitDim(),
                            .is_backward = graph.producer(value)->backward});
  }
  return ends;
}

graph::Capture LocalGraphs::write(int round, size_t part, Round& ends) const {
  return Writer(*this, part, ends).run(round);
}

Draw LocalGraphs::draw_of(NodeId id) const {
  const Node& node = capture.graph.nodes[id];
  const Solution& solution = propagated.solutions[id].value();
  Draw draw;
  for (const Use& use : solution.uses) draw.operands.push_back(use.dim);
  for (const ValueId result : node.results) {
    const Split split = result == graph::kBlank ? Split() : propagated.layouts[result].split;
    draw.results.push_back(split ? split_dim(capture.graph.type(result), split, axes) : SplitDim());
  }
  return draw;
}

}  // namespace headrace::shard
