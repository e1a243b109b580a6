#include "headrace/pipeline/compiled/expert_parallel.h"

#include <algorithm>
#include <optional>
#include <set>
#include <tuple>
#include <utility>

#include "headrace/graph/passes.h"
#include "headrace/graph/traits.h"
#include "headrace/runtime/experts.h"

namespace headrace::pipeline {
namespace {

using graph::Node;
using graph::NodeId;
using graph::Ref;
using graph::TensorType;
using graph::ValueId;

// Of rows with a matrix for each group, or with `dims` of 2 of rows with rows.
bool is_grouped_matmul(const Node& node, int64_t dims) {
  return node.name() == "aten::_grouped_mm" && node.operand(0) != nullptr &&
         node.operand(1) != nullptr && node.argument("offs")->refs.size() == 1 &&
         node.argument("bias")->constant.isNone() && node.operand(0)->type.dim() == 2 &&
         node.operand(1)->type.dim() == dims;
}

const Ref& offsets_of(const Node& matmul) { return matmul.argument("offs")->refs[0]; }

// Whether it reads each of the matrices as one, and in their order.
bool keeps_experts(const TensorType& view, const TensorType& whole) {
  return view.dim() == 3 && whole.dim() == 3 && view.covers(whole) &&
         view.sizes[0] == whole.sizes[0] && view.strides[0] == whole.strides[0] &&
         whole.strides[0] == whole.sizes[1] * whole.sizes[2];
}

// Whether it reads some columns of each row, or of each one as a column if it `is_transposed`.
bool keeps_rows(const TensorType& view, const TensorType& whole, bool is_transposed) {
  const size_t rows = is_transposed ? 1 : 0;
  return view.dim() == 2 && whole.is_contiguous() && view.dtype == whole.dtype &&
         view.sizes[rows] == whole.sizes[0] && view.strides[rows] == whole.sizes[1] &&
         view.offset + ((view.sizes[1 - rows] - 1) * view.strides[1 - rows]) < whole.sizes[1];
}

bool treats_rows_apart(const graph::Graph& graph, const Node& node) {
  if (node.random || node.has_effect || node.op.schema().is_mutable() || node.results.size() != 1)
    return false;
  const TensorType& result = graph.type(node.results[0]);
  const bool suits =
      node.op.hasTag(at::Tag::pointwise) || graph::is_one_of(node.op, {"_to_copy", "cat", "clone"});
  const auto has_rows = [&](const Ref& ref) {
    return ref.value != graph::kBlank && ref.type.dim() == 2 &&
           ref.type.sizes[0] == result.sizes[0] && ref.type.device == result.device;
  };
  return suits && result.dim() == 2 && result.is_contiguous() &&
         std::ranges::all_of(node.arguments, [&](const graph::Argument& argument) {
           return std::ranges::all_of(argument.refs, has_rows);
         });
}

class ExpertRewriter {
 public:
  ExpertRewriter(graph::Capture& capture, const graph::Cut& cut,
                 std::shared_ptr<comm::Communicator> replicas)
      : capture_(capture),
        graph_(capture.graph),
        replicas_(std::move(replicas)),
        stages_(graph::assign_stages(capture, cut)),
        is_live_(graph::live_nodes(capture)),
        readers_(graph_.values.size()),
        leaves_(graph_.values.size()) {
    for (NodeId id = 0; id < std::ssize(graph_.nodes); ++id) {
      for (const ValueId input : is_live_[id] ? graph_.nodes[id].inputs() : graph::ValueIds())
        readers_[input].push_back(id);
    }
    for (const graph::Output& output : capture.outputs) ++leaves_[output.ref.value];
    for (const graph::Term& term : capture.gradients) ++leaves_[term.ref.value];
    for (const ValueId value : capture.kept) ++leaves_[value];
    for (const graph::Update& update : capture.updates) {
      ++leaves_[update.ref.value];
      ++leaves_[capture.sources[update.source].value];
    }
  }

  /// Returns whether the source can stay in its shards.
  bool keep_sharded(size_t source, const ExpertShard& shard) {
    const ValueId weight = capture_.sources[source].value;
    std::vector<NodeId> matmuls = readers_[weight];
    bool suits = leaves_[weight] == 0 && std::ranges::all_of(matmuls, [&](NodeId id) {
                   const Node& node = graph_.nodes[id];
                   return is_grouped_matmul(node, 3) && node.operand(0)->value != weight &&
                          keeps_experts(node.operand(1)->type, graph_.type(weight)) &&
                          graph_.type(node.results[0]).is_contiguous();
                 });
    std::vector<graph::Term*> terms;
    for (graph::Term& term : capture_.gradients) {
      if (term.source != source) continue;
      const ValueId value = terms.emplace_back(&term)->ref.value;
      const NodeId id = matmuls.emplace_back(graph_.values[value].producer);
      suits &= id != graph::kNoNode && is_grouped_matmul(graph_.nodes[id], 2) &&
               readers_[value].empty() && leaves_[value] == 1 &&
               keeps_experts(term.ref.type, graph_.type(value));
    }
    if (!suits || matmuls.empty() ||
        !std::ranges::all_of(matmuls, [&](NodeId id) { return shard.is_holder[stages_[id]]; }))
      return false;
    for (const NodeId id : matmuls) {
      Node& node = graph_.nodes[id];
      offsets_[id] = offsets_of(node);
      if (is_grouped_matmul(node, 3)) node.arguments[1].refs[0].type.sizes[0] = shard.experts;
    }
    graph_.values[weight].type.sizes[0] = shard.experts;
    for (graph::Term* term : terms)
      term->ref.type.sizes[0] = graph_.values[term->ref.value].type.sizes[0] = shard.experts;
    capture_.sources[source].is_gathered = false;
    return true;
  }

  // A node that nothing needs goes if it reads rows that no longer come home.
  void rewrite() {
    add_nodes_between();
    std::set<ValueId> gone;
    NodeId id = 0;
    graph_.rebuild([&](Node&& node) {
      const graph::ValueIds outputs = node.outputs();
      if (offsets_.contains(id)) {
        if (!is_needed_at_home_.contains(outputs[0])) gone.insert(outputs[0]);
        add_on_experts(id, std::move(node));
      } else if (std::ranges::any_of(node.inputs(), [&](ValueId v) { return gone.contains(v); })) {
        gone.insert(outputs.begin(), outputs.end());
      } else {
        graph_.add_node(std::move(node));
      }
      ++id;
    });
  }

 private:
  // Whether a node that runs with the experts can read the value there.
  [[nodiscard]] bool finds_there(NodeId reader, const Ref& offsets, const Ref& ref,
                                 bool is_transposed) const {
    const auto made = producers_.find(ref.value);
    return made != producers_.end() && stages_[made->second] == stages_[reader] &&
           offsets_.at(made->second).value == offsets.value &&
           offsets_.at(made->second).type == offsets.type &&
           keeps_rows(ref.type, graph_.type(ref.value), is_transposed);
  }

  // Visits the operands that have a row for each token, and says whether those are its columns.
  template <class AnyNode, class Visit>
  static void for_each_rows(AnyNode& node, const Visit& visit) {
    if (node.name() == "aten::_grouped_mm") {
      const bool is_gradient = is_grouped_matmul(node, 2);
      visit(node.arguments[0].refs[0], is_gradient);
      if (is_gradient) visit(node.arguments[1].refs[0], false);
      return;
    }
    for (auto& argument : node.arguments) {
      for (auto& ref : argument.refs) visit(ref, false);
    }
  }

  // Going forwards finds what follows from a matmul there, and going back what also leads to one.
  void add_nodes_between() {
    for (NodeId id = 0; id < std::ssize(graph_.nodes); ++id) {
      const Node& node = graph_.nodes[id];
      if (is_live_[id] && !offsets_.contains(id) && treats_rows_apart(graph_, node)) {
        for_each_rows(node, [&](const Ref& ref, bool /*is_transposed*/) {
          const auto made = producers_.find(ref.value);
          if (made != producers_.end() && finds_there(id, offsets_.at(made->second), ref, false))
            offsets_.try_emplace(id, offsets_.at(made->second));
        });
      }
      if (offsets_.contains(id) && graph_.type(node.results[0]).dim() == 2)
        producers_[node.results[0]] = id;
    }
    std::map<ValueId, size_t> reads_there;
    for (auto id = static_cast<NodeId>(graph_.nodes.size()) - 1; id >= 0; --id) {
      if (!offsets_.contains(id)) continue;
      const Node& node = graph_.nodes[id];
      const ValueId result = node.results[0];
      if (node.name() != "aten::_grouped_mm" && !reads_there.contains(result)) {
        offsets_.erase(id);
        producers_.erase(result);
        continue;
      }
      if (producers_.contains(result) &&
          (leaves_[result] > 0 || reads_there[result] < readers_[result].size()))
        is_needed_at_home_.insert(result);
      for_each_rows(node, [&](const Ref& ref, bool is_transposed) {
        if (finds_there(id, offsets_.at(id), ref, is_transposed)) ++reads_there[ref.value];
      });
    }
  }

  ValueId add_beside(const Node& neighbour, Node node, ValueId result) {
    node.results = {result};
    node.backward = neighbour.backward;
    node.is_deferred = neighbour.is_deferred;
    node.position = neighbour.position;
    node.line = neighbour.line;
    graph_.add_node(std::move(node));
    return result;
  }

  [[nodiscard]] runtime::ExpertNodes nodes_for(const Ref& offsets) const {
    return {replicas_, offsets.type.sizes[0]};
  }

  // The same rows are dispatched once, for the forward pass and for a weight's gradient.
  Ref dispatched(NodeId id, const Node& reader, Ref rows, bool is_transposed) {
    const auto transposed_if_so = [&](Ref ref) {
      if (is_transposed) {
        std::swap(ref.type.sizes[0], ref.type.sizes[1]);
        std::swap(ref.type.strides[0], ref.type.strides[1]);
      }
      return ref;
    };
    rows = transposed_if_so(rows);
    const Ref& offsets = offsets_.at(id);
    const auto [found, is_new] = dispatched_.try_emplace(
        {rows.value, concat(rows.type), offsets.value, concat(offsets.type), stages_[id]});
    if (is_new) {
      const auto type = TensorType::contiguous(rows.type.sizes, rows.type.dtype, rows.type.device);
      found->second =
          add_beside(reader, nodes_for(offsets).dispatch(rows, offsets), graph_.add_value(type));
    }
    return transposed_if_so(graph_.ref(found->second));
  }

  void add_on_experts(NodeId id, Node node) {
    for_each_rows(node, [&](Ref& ref, bool is_transposed) {
      if (finds_there(id, offsets_.at(id), ref, is_transposed)) {
        ref.value = twins_.at(ref.value);
      } else {
        ref = dispatched(id, node, ref, is_transposed);
      }
    });
    const ValueId result = node.results[0];
    const TensorType type = graph_.type(result);
    const ValueId there = type.dim() == 2 ? twins_[result] = graph_.add_value(type) : result;
    add_beside(node, runtime::on_experts(node, type), there);
    if (is_needed_at_home_.contains(result))
      add_beside(node, nodes_for(offsets_.at(id)).combine(graph_.ref(there)), result);
  }

  graph::Capture& capture_;
  graph::Graph& graph_;
  std::shared_ptr<comm::Communicator> replicas_;
  // By the numbers that nodes and values had before.
  std::vector<int> stages_;
  std::vector<bool> is_live_;
  std::vector<std::vector<NodeId>> readers_;  // once for each operand
  std::vector<int> leaves_;                   // in how many ways the caller reads a value
  std::map<NodeId, Ref> offsets_;             // of each node that runs with the experts
  std::map<ValueId, NodeId> producers_;       // of the rows that those make
  std::set<ValueId> is_needed_at_home_;
  std::map<ValueId, ValueId> twins_;  // of those rows, as they are there
  std::map<std::tuple<ValueId, std::string, ValueId, std::string, int>, ValueId> dispatched_;
};

}  // namespace

std::map<size_t, ExpertShard> find_expert_shards(const std::vector<graph::NamedTensor>& state,
                                                 const runtime::Parameters& parameters,
                                                 const std::vector<int>& placement) {
  std::map<size_t, ExpertShard> shards;
  for (size_t i = 0; i < state.size(); ++i) {
    const auto& [name, tensor] = state[i];
    const runtime::ReplicaShards::Shard* shard = parameters.find_given_shard(tensor);
    if (shard == nullptr || !shard->chunked || shard->chunked->dim != 0) continue;
    shards[i].experts = shard->local.size(0);
    for (const int rank : placement)
      shards[i].is_holder.push_back(parameters.holdings().holds(rank, name));
  }
  return shards;
}

std::vector<size_t> send_tokens_to_experts(graph::Capture& capture, const graph::Cut& cut,
                                           const std::map<size_t, ExpertShard>& shards,
                                           const std::shared_ptr<comm::Communicator>& replicas) {
  std::vector<size_t> kept;
  if (shards.empty()) return kept;
  ExpertRewriter rewriter(capture, cut, replicas);
  for (size_t i = 0; i < capture.sources.size(); ++i) {
    const graph::Source& source = capture.sources[i];
    if (source.kind == graph::Source::Kind::state && shards.contains(source.index) &&
        rewriter.keep_sharded(i, shards.at(source.index)))
      kept.push_back(i);
  }
  if (!kept.empty()) rewriter.rewrite();
  return kept;
}

}  // namespace headrace::pipeline
