#include "headrace/compile/cross_entropy.h"

#include <ATen/OpMathType.h>
#include <ATen/core/Reduction.h>

#include <set>
#include <unordered_map>
#include <utility>

#include "headrace/compile/launchers.h"
#include "headrace/compile/replacement.h"
#include "headrace/graph/traits.h"

namespace headrace::compile {
namespace {

using graph::Argument;
using graph::Node;
using graph::Ref;
using graph::TensorType;
using graph::ValueId;

// The log-probabilities are `logits - most - log_sum`.
struct LogSoftmax {
  Ref logits;
  Ref most;
  Ref log_sum;
};

// Each has a number for each row.
struct Targets {
  Ref is_ignored;
  Ref classes;  // -1 where ignored
  Ref factors;  // minus the class's weight, and 0 where ignored
  Ref total_weight;
};

// Writes nodes over a tensor whose second dimension holds the classes.
class RowWriter {
 public:
  RowWriter(graph::Graph& graph, const Node& node, const TensorType& scores)
      : graph_(graph),
        node_(node),
        nodes_(graph, node),
        scores_(scores),
        wide_(at::toOpMathType(scores.dtype)) {}

  LogSoftmax log_softmax() {
    const Ref logits = nodes_.cast(*node_.operand(0), wide_);
    const Ref most = along_classes("aten::amax", "", logits, {});
    const Ref shifted = minus(whole(wide_), logits, most);
    const Ref powers = nodes_.make(whole(wide_), "aten::exp", "", {Argument::of(shifted)});
    const Ref log_sum = nodes_.make(rows(wide_), "aten::log", "", {Argument::of(row_sum(powers))});
    if (scores_.dtype == wide_) {
      nodes_.call(node_.results[0], "aten::sub", "Tensor",
                  {Argument::of(shifted), Argument::of(log_sum), {.constant = 1}});
    } else {
      nodes_.copy(node_.results[0], minus(whole(wide_), shifted, log_sum));
    }
    return {logits, most, log_sum};
  }

  // Its arguments: log-probabilities, target, class weights, reduction, ignored target.
  Targets forward(const LogSoftmax* softmax) {
    const Targets targets = read_targets();
    const Ref losses = nodes_.make(
        rows(wide_), "aten::mul", "Tensor",
        {Argument::of(nodes_.cast(pick(targets, softmax), wide_)), Argument::of(targets.factors)});
    const int64_t reduction = node_.arguments[3].constant.toInt();
    if (reduction == at::Reduction::None) {
      nodes_.copy(node_.results[0], reshaped(losses, graph_.type(node_.results[0]).sizes));
      nodes_.overwrite(node_.results[1], "aten::zero_", "", {});
      return targets;
    }
    const Ref sum = total(losses);
    nodes_.copy(node_.results[0], reduction == at::Reduction::Mean ? share(sum, targets) : sum);
    nodes_.copy(node_.results[1], targets.total_weight);
    return targets;
  }

  // Gradient, log-probabilities, target, class weights, reduction, ignored target, total weight.
  void backward(const Targets& targets) {
    const int64_t reduction = node_.arguments[4].constant.toInt();
    Ref gradient = nodes_.cast(*node_.operand(0), wide_);
    if (reduction == at::Reduction::None) gradient = with_class_dim(gradient);
    if (reduction == at::Reduction::Mean) gradient = share(gradient, targets);
    Ref slope = nodes_.cast(nodes_.make(rows(wide_), "aten::mul", "Tensor",
                                        {Argument::of(targets.factors), Argument::of(gradient)}),
                            scores_.dtype);
    slope.type.sizes[1] = scores_.sizes[1];
    slope.type.strides[1] = 0;
    nodes_.call(node_.results[0], "aten::masked_fill", "Scalar",
                {Argument::of(slope), Argument::of(misses(targets)), {.constant = 0}});
  }

 private:
  [[nodiscard]] TensorType shaped(c10::IntArrayRef sizes, c10::ScalarType dtype) const {
    return TensorType::contiguous(sizes, dtype, scores_.device);
  }
  [[nodiscard]] TensorType whole(c10::ScalarType dtype) const {
    return shaped(scores_.sizes, dtype);
  }
  [[nodiscard]] TensorType rows(c10::ScalarType dtype) const {
    c10::DimVector sizes = scores_.sizes;
    sizes[1] = 1;
    return shaped(sizes, dtype);
  }

  // Of a contiguous one.
  [[nodiscard]] Ref reshaped(const Ref& ref, c10::IntArrayRef sizes) const {
    return {ref.value, shaped(sizes, ref.type.dtype).at_offset(ref.type.offset)};
  }

  static Ref with_class_dim(Ref ref) {
    ref.type.sizes.insert(ref.type.sizes.begin() + 1, 1);
    ref.type.strides.insert(ref.type.strides.begin() + 1, 1);
    return ref;
  }

  Ref minus(const TensorType& type, const Ref& left, const Ref& right) {
    return nodes_.make(type, "aten::sub", "Tensor",
                       {Argument::of(left), Argument::of(right), {.constant = 1}});
  }

  Ref masked(const Ref& value, const Ref& mask, int64_t filler) {
    return nodes_.make(shaped(value.type.sizes, value.type.dtype), "aten::masked_fill", "Scalar",
                       {Argument::of(value), Argument::of(mask), {.constant = filler}});
  }

  Ref along_classes(const char* name, const char* overload, const Ref& value,
                    std::vector<Argument> rest) {
    rest.insert(rest.begin(),
                {Argument::of(value), {.constant = c10::List<int64_t>{1}}, {.constant = true}});
    return nodes_.make(rows(value.type.dtype), name, overload, std::move(rest));
  }

  Ref row_sum(const Ref& value) {
    return along_classes("aten::sum", "dim_IntList", value, {Argument()});
  }

  Ref total(const Ref& value) {
    return nodes_.make(shaped({}, wide_), "aten::sum", "", {Argument::of(value), {}});
  }

  Ref share(const Ref& value, const Targets& targets) {
    return nodes_.make(shaped(value.type.sizes, wide_), "aten::div", "Tensor",
                       {Argument::of(value), Argument::of(targets.total_weight)});
  }

  Ref negated(const Ref& value) {
    return nodes_.make(shaped(value.type.sizes, value.type.dtype), "aten::neg", "",
                       {Argument::of(value)});
  }

  // Ones that take no memory.
  Ref ones(c10::IntArrayRef sizes) {
    Ref one = nodes_.filled(shaped({}, scores_.dtype), 1);
    one.type.sizes = c10::DimVector(sizes);
    one.type.strides.resize(sizes.size(), 0);
    return one;
  }

  Targets read_targets() {
    const Ref target = with_class_dim(*node_.operand(1));
    Targets targets{.is_ignored = nodes_.make(rows(c10::kBool), "aten::eq", "Scalar",
                                              {Argument::of(target), node_.arguments[4]})};
    targets.classes = nodes_.cast(masked(target, targets.is_ignored, -1), c10::kInt);
    const Ref factors =
        gpu_of(scores_.device) != nullptr ? select_factors(target, targets) : losses_of_ones();
    targets.factors = nodes_.cast(factors, wide_);
    targets.total_weight = negated(total(targets.factors));
    return targets;
  }

  // Both refuse a target that is no class. ATen's own loss does so in its own words, but on a GPU
  // it would first copy the ones to memory.
  Ref losses_of_ones() {
    const int64_t count = scores_.numel() / scores_.sizes[1];
    const Ref& target = *node_.operand(1);
    const ValueId losses = graph_.add_value(shaped({count}, scores_.dtype));
    Node node = node_;
    node.op = graph::find_operator("aten::nll_loss_forward");
    node.arguments[0] = Argument::of(ones({count, scores_.sizes[1]}));
    node.arguments[1] = Argument::of(target.type.dim() == 1 ? target : reshaped(target, {count}));
    node.arguments[3].constant = int64_t{at::Reduction::None};
    node.results = {losses, graph::kBlank};
    graph_.add_node(std::move(node));
    return reshaped(graph_.ref(losses), rows(wide_).sizes);
  }

  Ref select_factors(const Ref& target, const Targets& targets) {
    const int64_t count = target.type.numel();
    const Ref indices = reshaped(masked(target, targets.is_ignored, 0), {count});
    const Ref table = node_.operand(2) != nullptr ? *node_.operand(2) : ones({scores_.sizes[1]});
    const Ref weights = nodes_.make(shaped({count}, scores_.dtype), "aten::index_select", "",
                                    {Argument::of(table), {.constant = 0}, Argument::of(indices)});
    return masked(negated(reshaped(weights, target.type.sizes)), targets.is_ignored, 0);
  }

  // True but at each row's target.
  Ref misses(const Targets& targets) {
    const int64_t count = scores_.sizes[1];
    Ref classes = nodes_.make(
        shaped({count}, c10::kInt), "aten::arange", "",
        {{.constant = count}, {.constant = c10::kInt}, {}, {.constant = scores_.device}, {}});
    classes.type.sizes.resize(scores_.dim() - 1, 1);
    classes.type.strides.resize(scores_.dim() - 1, 1);
    return nodes_.make(whole(c10::kBool), "aten::ne", "Tensor",
                       {Argument::of(classes), Argument::of(targets.classes)});
  }

  // Picking from the logits takes no pass over the row after the softmax's two.
  Ref pick(const Targets& targets, const LogSoftmax* softmax) {
    const Ref& from = softmax != nullptr ? softmax->logits : *node_.operand(0);
    Ref picked = row_sum(masked(from, misses(targets), 0));
    if (softmax == nullptr) return picked;
    const Ref shifted = minus(rows(wide_), picked, softmax->most);
    return nodes_.cast(masked(minus(rows(wide_), shifted, softmax->log_sum), targets.is_ignored, 0),
                       scores_.dtype);
  }

  graph::Graph& graph_;
  const Node& node_;
  Replacement nodes_;
  TensorType scores_;
  c10::ScalarType wide_;
};

bool is_splittable_loss(const Node& node, bool any_layout) {
  const bool has_rows = graph::is_one_of(node.op, {"nll_loss_forward"});
  if ((!has_rows && !(any_layout && graph::is_one_of(node.op, {"nll_loss2d_forward"}))) ||
      node.op.schema().is_mutable() || node.outputs().size() != 2) {
    return false;
  }
  const TensorType& scores = node.operand(0)->type;
  const TensorType& target = node.operand(1)->type;
  return scores.dim() >= 2 && scores.numel() > 0 && target.dtype == c10::kLong &&
         (has_rows ? scores.strides[1] == 1 : target.is_contiguous()) &&
         scores.sizes[1] <= INT32_MAX && has_kernels(scores.device);
}

}  // namespace

void split_cross_entropies(graph::Graph& graph, bool any_layout) {
  std::set<ValueId> scores;
  for (const Node& node : graph.nodes) {
    if (!is_splittable_loss(node, any_layout)) continue;
    const Ref& ref = *node.operand(0);
    if (ref.type.dim() == 2 && ref.type == graph.type(ref.value)) scores.insert(ref.value);
  }
  std::unordered_map<ValueId, LogSoftmax> softmaxes;
  std::unordered_map<ValueId, Targets> targets;  // by their total weight
  graph.rebuild([&](Node node) {
    if (node.name() == "aten::_log_softmax" && scores.contains(node.results[0]) &&
        node.arguments[1].constant.toInt() % 2 != 0 && node.operand(0)->type.strides[1] == 1) {
      softmaxes[node.results[0]] =
          RowWriter(graph, node, graph.type(node.results[0])).log_softmax();
    } else if (is_splittable_loss(node, any_layout)) {
      const Ref& ref = *node.operand(0);
      const bool is_known = softmaxes.contains(ref.value) && ref.type == graph.type(ref.value);
      targets[node.results[1]] =
          RowWriter(graph, node, ref.type).forward(is_known ? &softmaxes[ref.value] : nullptr);
    } else if (graph::is_one_of(node.op, {"nll_loss_backward", "nll_loss2d_backward"}) &&
               !node.op.schema().is_mutable() && targets.contains(node.operand(6)->value)) {
      RowWriter(graph, node, graph.type(node.results[0])).backward(targets[node.operand(6)->value]);
    } else {
      graph.add_node(std::move(node));
    }
  });
}

}  // namespace headrace::compile
