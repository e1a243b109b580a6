#include "headrace/compile/chunked_loss.h"

#include <algorithm>
#include <set>
#include <utility>

#include "headrace/compile/launchers.h"
#include "headrace/compile/logits_chunks.h"
#include "headrace/compile/replacement.h"
#include "headrace/graph/passes.h"
#include "headrace/graph/traits.h"

namespace headrace::compile {
namespace {

using graph::Node;
using graph::ValueId;

// Puts the chunks in the region's place, and after them whatever reads their results.
class RegionMover {
 public:
  RegionMover(graph::Capture& capture, const LogitsRegion& region, graph::Goal goal)
      : capture_(capture),
        graph_(capture.graph),
        region_(region),
        chunking_{.model = region.members[0].node} {
    std::vector<ValueId> results;
    for (const LogitsRegion::Member& member : region.members) {
      if (!member.is_copy) results.push_back(member.result());
      has_gradients_ |= member.node.backward;
      if (!member.node.backward)
        chunking_.model.position = std::max(chunking_.model.position, member.node.position);
    }
    own_ = {results.begin(), results.end()};
    follows_ = graph_.descendants(results);
    is_late_ = has_gradients_ && goal == graph::Goal::loss;
    chunking_.model.backward = chunking_.model.is_deferred = is_late_;
  }

  bool run() && {
    if (moves_layers() || (has_gradients_ && !is_late_ && !find_cotangent())) return false;
    const std::vector<bool> live = graph::live_nodes(capture_);
    choose_outputs(live);
    const auto comes_before = [&](const Node& node) {
      return is_late_ ? is_own(node) : !node.backward;
    };
    const auto last =
        std::ranges::find_if(graph_.nodes.rbegin(), graph_.nodes.rend(), comes_before);
    const auto place = graph_.nodes.rend() - last;
    std::vector<Node> waiting;
    int64_t count = 0;
    graph_.rebuild([&](Node node) {
      const bool waits = std::ranges::any_of(node.inputs(), [&](ValueId v) { return follows_[v]; });
      if (is_own(node)) {
        if (scaled_.contains(node.output())) scale(node);
      } else if (!waits || (live[count] && count >= place)) {
        graph_.add_node(std::move(node));
      } else if (live[count]) {
        waiting.push_back(std::move(node));
      }
      if (++count == place) add_region(std::move(waiting));
    });
    return true;
  }

 private:
  [[nodiscard]] bool is_own(const Node& node) const {
    const graph::ValueIds outputs = node.outputs();
    return outputs.size() == 1 && own_.contains(outputs[0]);
  }

  // Into another stage than the user's cut, or into the backward pass.
  [[nodiscard]] bool moves_layers() const {
    const auto is_inside = [&](const graph::Mark& mark) {
      return mark.position > region_.members[0].node.position &&
             mark.position <= chunking_.model.position;
    };
    const auto is_weight = [&](ValueId value) {
      return graph_.producer(value) == nullptr && graph_.type(value).numel() > 1 &&
             capture_.source_of(value).is_parameter;
    };
    const auto is_later_layer = [&](const Node& node) {
      const graph::ValueIds inputs = node.inputs();
      return !node.backward && !is_own(node) && std::ranges::any_of(inputs, is_weight) &&
             std::ranges::any_of(inputs, [&](ValueId value) { return follows_[value]; });
    };
    return std::ranges::any_of(capture_.marks, is_inside) ||
           (is_late_ && std::ranges::any_of(graph_.nodes, is_later_layer));
  }

  // The gradients must be linear in one number. In float16 they could underflow before it has
  // scaled them, and with few rows the weight's gradient is larger than the logits.
  bool find_cotangent() {
    const Node& head = region_.members[0].node;
    const graph::TensorType& weight = head.operand(head.name() == "aten::mm" ? 1 : 2)->type;
    if (weight.dtype == c10::kHalf || region_.rows <= weight.sizes[0]) return false;
    const std::vector<bool> feeds = graph_.ancestors(std::vector(own_.begin(), own_.end()));
    for (const graph::Source& source : capture_.sources) {
      if (source.kind != graph::Source::Kind::cotangent || !feeds[source.value]) continue;
      if (cotangent_ != graph::kBlank || graph_.type(source.value).numel() != 1) return false;
      cotangent_ = source.value;
    }
    if (cotangent_ == graph::kBlank) return false;
    is_gradient_ = graph_.descendants({&cotangent_, 1});
    const auto varies = [&](ValueId value) -> bool { return is_gradient_[value]; };
    for (const Node& node : graph_.nodes) {
      const graph::ValueIds outputs = node.outputs();
      if (!node.backward || std::ranges::none_of(outputs, [&](ValueId v) { return feeds[v]; }))
        continue;
      if (node.has_effect ||
          (std::ranges::any_of(outputs, varies) && !graph::is_linear(graph_, node, varies)))
        return false;
      if (std::ranges::none_of(outputs, [&](ValueId v) { return follows_[v]; }))
        seeds_.push_back(node);
    }
    return true;
  }

  // In a step, a sum that only gradients read is added to them chunk by chunk.
  void choose_outputs(const std::vector<bool>& live) {
    std::set<ValueId> read;
    for (size_t id = 0; id < live.size(); ++id) {
      if (!live[id] || is_own(graph_.nodes[id])) continue;
      for (const ValueId input : graph_.nodes[id].inputs()) read.insert(input);
    }
    for (const graph::Output& output : capture_.outputs) read.insert(output.ref.value);
    read.insert(capture_.kept.begin(), capture_.kept.end());
    for (const graph::Update& update : capture_.updates) read.insert(update.ref.value);
    for (const LogitsRegion::Member& member : region_.members) {
      const ValueId value = member.result();
      const bool is_term = std::ranges::any_of(
          capture_.gradients, [&](const graph::Term& term) { return term.ref.value == value; });
      const bool is_sum = member.kind >= LogitsRegion::Kind::weight_matmul;
      if (member.is_copy || (!read.contains(value) && (!is_term || (is_late_ && is_sum)))) continue;
      chunking_.outputs[value] = value;
      if (cotangent_ == graph::kBlank || !is_gradient_[value]) continue;
      scaled_.insert(value);
      chunking_.outputs[value] = graph_.add_value(graph::TensorType(graph_.type(value)));
    }
  }

  // The part of the backward pass that leads to the region, from a cotangent of 1.
  void add_seeds() {
    const graph::TensorType type = graph_.type(cotangent_);
    std::map<ValueId, ValueId>& copies = chunking_.inputs;
    copies[cotangent_] = Replacement(graph_, chunking_.model).filled(type, 1).value;
    for (Node& node : seeds_) {
      for (const ValueId output : node.outputs())
        copies[output] = graph_.add_value(graph::TensorType(graph_.type(output)));
      node.rename(copies);
      node.backward = node.is_deferred = false;
      graph_.add_node(std::move(node));
    }
  }

  void add_region(std::vector<Node> waiting) {
    if (cotangent_ != graph::kBlank) add_seeds();
    const ChunkResults results = add_chunks(graph_, region_, chunking_);
    for (const graph::Term& term : std::exchange(capture_.gradients, {})) {
      if (!own_.contains(term.ref.value) || chunking_.outputs.contains(term.ref.value)) {
        capture_.gradients.push_back(term);
        continue;
      }
      for (const graph::Ref& part : results.at(term.ref.value)) {
        graph::Ref& ref = capture_.gradients.emplace_back(term).ref;
        ref.value = part.value;
        ref.type.dtype = part.type.dtype;
      }
    }
    for (Node& node : waiting) {
      if (is_late_ && !node.backward) node.backward = node.is_deferred = true;
      graph_.add_node(std::move(node));
    }
  }

  void scale(const Node& node) {
    const ValueId value = node.output();
    graph::Ref factor = graph_.ref(cotangent_);
    factor.type.sizes = factor.type.strides = {};
    Replacement(graph_, node)
        .call(value, "aten::mul", "Tensor",
              {graph::Argument::of(graph_.ref(chunking_.outputs.at(value))),
               graph::Argument::of(factor)});
  }

  graph::Capture& capture_;
  graph::Graph& graph_;
  const LogitsRegion& region_;
  std::set<ValueId> own_;      // the results of the nodes that the chunks replace
  std::vector<bool> follows_;  // from those, by value
  bool has_gradients_ = false;
  bool is_late_ = false;  // the chunks run in the backward pass
  Chunking chunking_;
  // Where they run with a cotangent of 1:
  ValueId cotangent_ = graph::kBlank;
  std::vector<bool> is_gradient_;
  std::vector<Node> seeds_;
  std::set<ValueId> scaled_;
};

}  // namespace

bool chunk_losses(graph::Capture& capture, graph::Goal goal) {
  bool has_chunked = false;
  for (const ValueId logits : find_logits(capture.graph)) {
    const graph::TensorType& type = capture.graph.type(logits);
    if (type.sizes[0] <= rows_per_chunk(type) || type.sizes[1] == 1 || !has_kernels(type.device) ||
        capture.graph.producer(logits) == nullptr)
      continue;
    const std::optional<LogitsRegion> region = find_region(capture, logits);
    has_chunked |= region && RegionMover(capture, *region, goal).run();
  }
  return has_chunked;
}

}  // namespace headrace::compile
