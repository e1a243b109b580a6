// How one node runs on a micro-batch, from its operator's dimension rule.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "headrace/graph/interpreter.h"
#include "headrace/shard/call.h"
#include "headrace/shard/split.h"

namespace headrace::shard {

using graph::NodeId;
using graph::ValueId;

/// What a micro-batch has of a value.
struct RowLayout {
  enum class Kind : std::uint8_t {
    whole,
    split,
    pending,    // a term of it
    auxiliary,  // its own, which an operator leaves for its backward pass
    counts,     // of its own rows in each group of a sort
  };
  Kind kind = Kind::whole;
  Split split;  // of the buffer. For counts, of the sorted dimension.
  layout::Reduction reduction = layout::Reduction::sum;
  /// It holds indices into a dimension that is split so, which count from the micro-batch's first.
  Split indexes;
  /// Of a pending sum: that micro-batch's term is all of it, and the others' are zeros.
  std::optional<size_t> owner;

  /// Whether the whole value follows from the micro-batches'.
  [[nodiscard]] bool can_be_joined() const {
    return kind == Kind::pending || (kind == Kind::split && !split.is_sorted() && !indexes);
  }
};

/// How a node reads an operand.
struct Use {
  enum class Form : std::uint8_t {
    whole,  // though with a `dim` it is broadcast to the micro-batch's size
    split,
    local,  // whatever the micro-batch has
    term,   // its pending term, or else the micro-batch's share of the whole
  };
  Form form = Form::whole;
  Split buffer;
  SplitDim dim;
  Split rebased;  // if set, the micro-batch's first index of this is subtracted
};

struct SizeArgument {
  size_t argument = 0;
  size_t position = 0;  // in a list
  Split split;
};

struct Solution {
  std::vector<Use> uses;           // by `refs_of`
  std::vector<RowLayout> outputs;  // by `Node::outputs`
  std::vector<SizeArgument> sizes;
  const Axis* averaged = nullptr;  // the first result is scaled by the micro-batch's share of it
  /// Only that micro-batch runs the node. For the others, it makes zeros and writes nothing.
  std::optional<size_t> owner;
  /// If set, it fits the node's other arguments to a micro-batch.
  std::function<void(graph::Node&, size_t part)> localize;
};

/// Its operands, blank ones too.
c10::SmallVector<const graph::Ref*, 4> refs_of(const graph::Node& node);

/// Whether the values that a partition has read still are as it needs them.
using Condition = std::function<bool(graph::Evaluator&)>;

/// What is known of a graph's values while a split spreads through it.
struct RowLayouts {
  Split rows;  // of the batch dimension
  std::vector<RowLayout> layouts;
  /// The value depends on a weight, or on other replicas. The rest can be had whole at any time.
  std::vector<bool> is_late;
  /// How one that is not late would be split along with the arguments.
  std::vector<Split> hints;
  std::vector<bool> is_uniform;  // a fill or random numbers, and so the same in any order
  std::vector<Condition> conditions;
  /// How the dimension is split that a known index or mask has selected from.
  std::map<ValueId, Split> selected_from;
  std::map<ValueId, Split> sorted_by;   // the keys of a sort, and what it has made of their rows
  std::set<int64_t> sizes_within_rows;  // the elements of what a loop over the rows works on
};

/// A rule, and the split of each label that is cut.
struct Labelling {
  Recipe recipe;
  std::map<char, Split> splits;
  std::map<size_t, Split> rebased;        // by operand
  std::vector<size_t> local;              // operands that it takes as the micro-batch has them
  std::map<size_t, RowLayout> overrides;  // by output: its kind if that is not whole, and `indexes`
};

/// A node, and how some of its operands or outputs are split.
struct Question {
  NodeId id = graph::kNoNode;
  std::vector<SplitDim> operands;
  std::vector<SplitDim> outputs;
  bool has_wholes = false;  // its split operands have been joined too
};

class Solver {
 public:
  /// `known` gives the values that are not late.
  Solver(const graph::Graph& graph, Axes& axes, graph::Evaluator& known)
      : graph(graph), axes(axes), known(known), recipes_(graph.nodes.size()) {}

  /// Nothing if the node mixes the rows, or has no rule.
  std::optional<Solution> solve(const Question& question, RowLayouts& state);

  /// With labels for each of `refs_of`. Null if the operator has none.
  const Recipe* recipe_of(NodeId id);

  const graph::Graph& graph;
  Axes& axes;
  graph::Evaluator& known;

 private:
  std::unordered_map<std::string, std::optional<Recipe>> by_signature_;
  std::vector<const std::optional<Recipe>*> recipes_;
};

/// The label of a dimension of an output, which for an in-place operator is its operand's.
char output_label(const graph::Node& node, const Recipe& recipe, size_t output, int64_t dim);

/// The splits that follow from one label's. Empty if that label cannot be cut so.
std::map<char, Split> splits_from(const Recipe& recipe, char label, Split split);

}  // namespace headrace::shard
