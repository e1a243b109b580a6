#include "headrace/compile/logits_region.h"

#include <c10/core/WrapDimMinimal.h>

#include <algorithm>
#include <set>
#include <utility>

#include "headrace/compile/formulas.h"
#include "headrace/graph/passes.h"
#include "headrace/graph/traits.h"

namespace headrace::compile {
namespace {

using graph::is_one_of;
using graph::Node;
using graph::Ref;
using graph::TensorType;
using graph::ValueId;
using MemberKind = LogitsRegion::Kind;

bool is_plain_call(const Node& node) {
  return dispatch::is_aten(node.op) && !node.random && !node.has_effect &&
         node.outputs().size() == 1 &&
         (!node.op.schema().is_mutable() || !node.arguments[0].updates.empty());
}

bool is_pointwise(const Node& node) {
  return is_plain_call(node) && (node.op.hasTag(at::Tag::pointwise) ||
                                 is_one_of(node.op, {"_to_copy", "copy_", "masked_fill_"}));
}

bool is_plain_matmul(const Node& node, std::string_view name) {
  return is_one_of(node.op, {name}) && node.op.schema().overload_name().empty();
}

// As the operator sees it, which in place is its first operand's view.
const TensorType& written_type(const graph::Graph& graph, const Node& node) {
  return node.op.schema().is_mutable() ? node.operand(0)->type : graph.type(node.results[0]);
}

// Those that its argument "dim" names, and all if that names none.
Dims dims_of(const Node& node) {
  const int64_t count = node.operand(0)->type.dim();
  const graph::Argument* named = node.argument("dim");
  std::vector<int64_t> listed;
  if (named != nullptr && named->constant.isInt()) listed = {named->constant.toInt()};
  if (named != nullptr && named->constant.isIntList()) listed = named->constant.toIntVector();
  Dims dims;
  for (const int64_t dim : listed) dims.set(c10::maybe_wrap_dim(dim, count));
  return dims.any() ? dims : ~dims;
}

class RegionFinder {
 public:
  RegionFinder(const graph::Capture& capture, ValueId logits)
      : capture_(capture),
        graph_(capture.graph),
        device_(graph_.type(logits).device),
        follows_(graph_.descendants({&logits, 1})) {
    region_.rows = graph_.type(logits).sizes[0];
    region_.classes = graph_.type(logits).sizes[1];
    add({*graph_.producer(logits), MemberKind::head, graph_.type(logits).sizes, 1});
  }

  std::optional<LogitsRegion> run() && {
    const std::vector<bool> live = graph::live_nodes(capture_);
    for (size_t id = 0; id < live.size(); ++id) {
      if (live[id] && !visit(graph_.nodes[id])) return std::nullopt;
    }
    if (!can_leave()) return std::nullopt;
    return std::move(region_);
  }

 private:
  // Any node that reads logits must join.
  bool visit(const Node& node) {
    for (const graph::Argument& argument : node.arguments) {
      for (const Ref& ref : argument.refs) {
        if (!logits_.contains(ref.value)) continue;
        const int64_t dim = class_dim_of(ref.type, region_.values.at(ref.value).layout);
        return dim >= 0 && is_plain_call(node) && join(node, ref, dim);
      }
    }
    return true;
  }

  [[nodiscard]] int64_t class_dim_of(const TensorType& type, const RowLayout& layout) const {
    for (int64_t d = 0; d < type.dim(); ++d) {
      if (type.sizes[d] == region_.classes && type.strides[d] == layout.class_stride) return d;
    }
    return -1;
  }

  bool join(const Node& node, const Ref& logits, int64_t dim) {
    LogitsRegion::Member member{.node = node, .space = logits.type.sizes, .class_dim = dim};
    if (is_pointwise(node)) {
      member.space = written_type(graph_, node).sizes;
      member.class_dim += std::ssize(member.space) - logits.type.dim();
      return reads_rows(member) && add(std::move(member));
    }
    if (is_plain_matmul(node, "mm")) return join_matmul(std::move(member), logits);
    if (is_one_of(node.op, {"slice_backward"})) return join_placement(std::move(member));
    if (!is_one_of(node.op,
                   {"_log_softmax", "_log_softmax_backward_data", "_softmax",
                    "_softmax_backward_data", "amax", "argmax", "logsumexp", "mean", "sum"}) ||
        node.op.schema().is_mutable()) {
      return false;
    }
    const Dims dims = dims_of(node);
    const bool sums_rows =
        is_one_of(node.op, {"sum"}) && c10::isFloatingType(graph_.type(node.results[0]).dtype) &&
        graph_.type(node.results[0]).numel() == (dims[dim] ? 1 : region_.classes);
    member.kind = sums_rows ? MemberKind::sum : MemberKind::along_classes;
    return (sums_rows || dims == Dims().set(dim)) && reads_rows(member) && add(std::move(member));
  }

  bool join_matmul(LogitsRegion::Member member, const Ref& logits) {
    const bool is_left = member.node.operand(0)->value == logits.value;
    const Ref& other = *member.node.operand(is_left ? 1 : 0);
    const bool sums_rows = is_left == (member.class_dim == 0);
    member.kind = sums_rows ? MemberKind::weight_matmul : MemberKind::row_matmul;
    return !follows_[other.value] && (sums_rows || is_left) &&
           RowLayout::of(logits.type, member.space, member.class_dim) ==
               region_.values.at(logits.value).layout &&
           add(std::move(member));
  }

  // Its arguments: gradient, the result's sizes, dimension, start, end, step.
  bool join_placement(LogitsRegion::Member member) {
    const Node& node = member.node;
    const TensorType& result = graph_.type(node.results[0]);
    const int64_t dim = c10::maybe_wrap_dim(node.arguments[2].constant.toInt(), result.dim());
    const int64_t start = node.arguments[3].constant.toInt();
    if (std::ssize(member.space) != result.dim() ||
        result.sizes[member.class_dim] != region_.classes || !reads_rows(member))
      return false;
    TensorType placed = result;
    placed.sizes = member.space;
    placed.offset =
        std::max<int64_t>(start < 0 ? start + result.sizes[dim] : start, 0) * result.strides[dim];
    placed.strides[dim] *= node.arguments[5].constant.toInt();
    member.kind = MemberKind::placement;
    const RowLayout whole = RowLayout::of(result, result.sizes, member.class_dim);
    const RowLayout part = RowLayout::of(placed, placed.sizes, member.class_dim);
    if (part != whole && !selects(part, whole)) return false;
    const bool is_zero = part != whole || is_zero_elsewhere(node.operand(0)->value);
    region_.values[member.result()] = {whole, is_zero};
    logits_.insert(member.result());
    region_.members.push_back(std::move(member));
    return true;
  }

  // Whether each operand can be had a chunk of rows at a time.
  bool reads_rows(const LogitsRegion::Member& member) {
    for (const graph::Argument& argument : member.node.arguments) {
      for (const Ref& ref : argument.refs) {
        if (ref.value == graph::kBlank) continue;
        const RowLayout layout = RowLayout::of(ref.type, member.space, member.class_dim);
        if (!region_.values.contains(ref.value) && !copy_producer(ref, layout)) return false;
        const auto known = region_.values.find(ref.value);
        if (known == region_.values.end()) {
          if (layout.sizes.size() > 1 || !argument.updates.empty()) return false;
        } else if (ref.type.dtype != graph_.type(ref.value).dtype || ref.type.negative ||
                   (layout != known->second.layout &&
                    (!argument.updates.empty() || !selects(layout, known->second.layout)))) {
          return false;
        }
      }
    }
    return true;
  }

  // What is as large as the logits is better made a chunk at a time, and what follows from them
  // must be.
  bool copy_producer(const Ref& ref, const RowLayout& layout) {
    const Node* node = graph_.producer(ref.value);
    const bool is_wide = layout.class_stride != 0;
    const int64_t count = layout.rows() * (is_wide ? region_.classes : 1);
    if (node == nullptr || !is_pointwise(*node) || graph_.type(ref.value).numel() != count ||
        (!is_wide && !follows_[ref.value])) {
      return !follows_[ref.value];
    }
    const TensorType& type = written_type(graph_, *node);
    LogitsRegion::Member member{.node = *node,
                                .space = type.sizes,
                                .class_dim = is_wide ? class_dim_of(type, layout) : -1,
                                .is_copy = true};
    return is_wide == (member.class_dim >= 0) && reads_rows(member) && add(std::move(member));
  }

  // Whether `part` is some of the rows of `whole`, and the same ones as any earlier part.
  bool selects(RowLayout part, const RowLayout& whole) {
    const int64_t classes = region_.classes;
    if (whole != RowLayout{{region_.rows}, {classes}, 1} || part.class_stride != 1 ||
        part.rows() >= region_.rows || part.offset % classes != 0 ||
        std::ranges::any_of(part.strides, [&](int64_t each) { return each % classes != 0; }) ||
        dispatch::may_repeat_elements(part.sizes, part.strides)) {
      return false;
    }
    part.offset /= classes;
    for (int64_t& stride : part.strides) stride /= classes;
    if (!region_.selection) region_.selection = part;
    return region_.selection == part;
  }

  [[nodiscard]] bool is_zero_elsewhere(ValueId value) const {
    const auto found = region_.values.find(value);
    return found != region_.values.end() && found->second.is_zero_elsewhere;
  }

  bool add(LogitsRegion::Member member) {
    const ValueId result = member.result();
    const TensorType& type = written_type(graph_, member.node);
    const bool has_classes = member.class_dim >= 0 && type.sizes == member.space &&
                             member.kind <= MemberKind::along_classes;
    const bool is_zero = graph::is_linear(graph_, member.node,
                                          [&](ValueId value) { return is_zero_elsewhere(value); });
    const int64_t rows =
        c10::multiply_integers(member.space) / (member.class_dim >= 0 ? region_.classes : 1);
    if (!type.covers(graph_.type(result)) || type.device != device_ ||
        (rows != region_.rows && rows != region_.selection.value_or(RowLayout()).rows())) {
      return false;
    }
    if (member.kind <= MemberKind::along_classes) {
      region_.values[result] = {
          RowLayout::of(type, type.sizes, has_classes ? member.class_dim : -1), is_zero};
    }
    if (rows == region_.rows && !is_zero) needs_all_rows_.insert(result);
    if (has_classes && !member.is_copy) logits_.insert(result);
    if (!has_classes && !member.is_copy) leaving_.push_back(result);
    region_.members.push_back(std::move(member));
    return true;
  }

  // The logits stay inside, and no result needs a row that is left out.
  [[nodiscard]] bool can_leave() const {
    const auto is_logits = [&](const auto& each) { return logits_.contains(each.ref.value); };
    return std::ranges::none_of(capture_.outputs, is_logits) &&
           std::ranges::none_of(capture_.gradients, is_logits) &&
           std::ranges::none_of(capture_.updates, is_logits) &&
           std::ranges::none_of(capture_.kept, [&](ValueId v) { return logits_.contains(v); }) &&
           (!region_.selection || std::ranges::none_of(leaving_, [&](ValueId value) {
             return needs_all_rows_.contains(value);
           }));
  }

  const graph::Capture& capture_;
  const graph::Graph& graph_;
  c10::Device device_;
  std::vector<bool> follows_;  // from the logits, by value
  LogitsRegion region_;
  std::set<ValueId> logits_;  // they, and what is as large and follows from them
  std::vector<ValueId> leaving_;
  std::set<ValueId> needs_all_rows_;
};

}  // namespace

RowLayout RowLayout::of(const TensorType& type, c10::IntArrayRef space, int64_t class_dim) {
  RowLayout layout{.offset = type.offset};
  for (int64_t d = 0; d < std::ssize(space); ++d) {
    const int64_t own = d + type.dim() - std::ssize(space);
    const int64_t stride = own >= 0 && type.sizes[own] > 1 ? type.strides[own] : 0;
    if (d == class_dim) {
      layout.class_stride = stride;
    } else if (!layout.sizes.empty() && space[d] > 1 &&
               layout.strides.back() == stride * space[d]) {
      layout.sizes.back() *= space[d];
      layout.strides.back() = stride;
    } else if (space[d] > 1) {
      layout.sizes.push_back(space[d]);
      layout.strides.push_back(stride);
    }
  }
  return layout;
}

std::vector<ValueId> find_logits(const graph::Graph& graph) {
  std::set<ValueId> found;
  for (const Node& softmax : graph.nodes) {
    if (softmax.backward || !is_one_of(softmax.op, {"_log_softmax", "amax", "logsumexp"})) continue;
    const auto size = [&](ValueId value) { return graph.type(value).numel(); };
    const Node* node = graph.producer(softmax.operand(0)->value);
    while (node != nullptr && is_pointwise(*node) && !node->inputs().empty())
      node = graph.producer(std::ranges::max(node->inputs(), {}, size));
    if (node == nullptr) continue;
    if ((is_plain_matmul(*node, "mm") ||
         (is_plain_matmul(*node, "addmm") && node->operand(0)->type.dim() < 2)) &&
        graph.values[node->results[0]].depends_on_weights && size(node->results[0]) > 0) {
      found.insert(node->results[0]);
    }
  }
  return {found.begin(), found.end()};
}

std::optional<LogitsRegion> find_region(const graph::Capture& capture, ValueId logits) {
  return RegionFinder(capture, logits).run();
}

}  // namespace headrace::compile
