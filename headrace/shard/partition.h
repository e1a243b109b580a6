// Splits a whole batch's graph into the graphs of its micro-batches, whichever replica runs each,
// and into what the caller computes from their results. Together they compute what it does.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "headrace/graph/capture.h"
#include "headrace/shard/solver.h"

namespace headrace::shard {

/// A value of the whole graph, which a micro-batch's graph takes as an argument or a cotangent.
struct PartInput {
  ValueId value = graph::kBlank;
  Split buffer;  // none if it takes all of it
  SplitDim dim;
  Split rebased;  // as in `Use`
  bool is_gradient = false;

  /// From the value's buffer. Hold a `Bypass`.
  [[nodiscard]] at::Tensor take(const at::Tensor& whole, const TensorType& type, size_t part) const;
};

/// A value of the whole graph, of which each micro-batch's graph returns a part.
struct PartResult {
  ValueId value = graph::kBlank;
  RowLayout layout;
  SplitDim dim;
  bool is_backward = false;

  /// From a tensor for each micro-batch. An undefined one stands for zeros. Hold a `Bypass`.
  [[nodiscard]] at::Tensor join(const graph::Tensors& parts, const TensorType& type) const;
};

/// One trip of all micro-batches through the pipeline.
struct Round {
  std::vector<PartInput> inputs;
  std::vector<PartResult> results;  // the outputs of each graph
  std::vector<graph::Capture> graphs;
  std::map<size_t, size_t> graph_of;  // by micro-batch
};

/// A random operator of which each micro-batch draws its own part.
struct Draw {
  std::vector<SplitDim> operands;
  std::vector<SplitDim> results;
};

struct Partitioning {
  size_t microbatches = 1;  // at most, for each replica
  size_t replicas = 1;
  size_t replica = 0;
  size_t ranks = 1;
  /// By argument: the dimension to try first, or nothing to leave it whole.
  std::vector<std::optional<int64_t>> dims;
  std::vector<bool> is_fixed;  // by argument: no other is tried
  /// By argument, as in `Seeds`. If any is, `rows` has each micro-batch's, and `owners` its
  /// replica.
  std::vector<bool> is_late;
  std::vector<int64_t> inners;  // of their dimensions' splits, where those have several blocks
  std::vector<int64_t> rows;
  std::vector<size_t> owners;
  bool is_for_planning = false;  // the first micro-batch's graph then stands for all

  bool operator==(const Partitioning&) const = default;
};

struct Partition {
  graph::Capture capture;      // the whole graph, for the caller
  bool is_split = false;       // otherwise each replica runs all of it, as its one micro-batch
  std::vector<size_t> owners;  // the replica of each micro-batch
  std::vector<Round> rounds;   // with the graphs of this replica's
  // The caller's:
  std::vector<graph::Term> terms;
  std::vector<NodeId> effects;
  std::vector<size_t> state;      // the entries that it reads
  std::vector<bool> is_gradient;  // by value: it flows from a cotangent
  bool is_random = false;
  bool joins_rows = false;  // it computes with rows that the micro-batches give it

  std::vector<std::optional<int64_t>> dims;  // that were found, by argument
  bool has_searched = false;                 // for them, since those that came first mix the rows
  std::vector<std::string> barriers;         // as in `Plan`
  std::string obstacle;  // what first mixes the rows, along the dimensions that came first
  /// How the micro-batches divide each collective's result, on which the shards must agree.
  std::string collectives;
  std::vector<Condition> conditions;
  std::map<uint64_t, Draw> draws;  // by stream
  std::unique_ptr<Axes> axes;

  /// Whether it serves a call whose values `known` gives.
  [[nodiscard]] bool holds(graph::Evaluator& known) const;
};

/// `input` gives the tensor behind a source. It is asked only for those that are not late.
Partition partition(graph::Capture capture, const Partitioning& partitioning,
                    const std::function<at::Tensor(const graph::Source&)>& input, uint64_t seed);

}  // namespace headrace::shard
