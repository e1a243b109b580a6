// Runs nodes with ATen's own kernels. Callers hold a `dispatch::Bypass`.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <unordered_map>
#include <vector>

#include "headrace/base/error.h"
#include "headrace/graph/eviction.h"
#include "headrace/graph/graph.h"

namespace headrace::graph {

/// An operator returned another shape than when it was captured.
class ShapeChanged : public Error {
 public:
  using Error::Error;
};

/// Where a node finds its operands and leaves its results.
class Environment {
 public:
  Environment() = default;
  Environment(const Environment&) = delete;
  Environment& operator=(const Environment&) = delete;
  virtual ~Environment() = default;

  virtual const at::Tensor& get(ValueId value) = 0;
  virtual void set(ValueId value, at::Tensor tensor) = 0;
  /// Uninitialised memory for that value.
  virtual at::Tensor allocate(ValueId /*value*/, const TensorType& type) {
    return dispatch::allocate(type);
  }
  /// The same, holding the contents of `old` unless that is blank.
  virtual at::Tensor writable(ValueId value, ValueId old, const TensorType& type);
};

/// `buffer` as `type` reads it.
at::Tensor read_as(const at::Tensor& buffer, const TensorType& type);

/// Each result gets the strides that it had in the capture, since refs rely on them. With an
/// `out_form` of the operator, its one result goes to the environment's memory.
void run_node(const Graph& graph, const Node& node, Environment& environment, uint64_t seed,
              const std::optional<Operator>& out_form = {});

/// Computes values on demand, each once, and only the nodes they need.
class Evaluator : public Environment {
 public:
  /// `input` supplies the values that no node produces.
  Evaluator(const Graph& graph, std::function<at::Tensor(ValueId)> input, uint64_t seed);

  at::Tensor evaluate(const Ref& ref);

  /// From now on it holds about one layer's activations, and may compute a value twice.
  void evict_activations() { eviction_.emplace(); }
  /// The most that those have taken.
  [[nodiscard]] int64_t peak_bytes() const { return eviction_ ? eviction_->peak_bytes() : 0; }

  /// Lets go of all values, or of those that are marked.
  void clear() { values_.clear(); }
  void forget(const std::vector<bool>& marked) {
    std::erase_if(values_, [&](const auto& entry) -> bool { return marked[entry.first]; });
  }

  const at::Tensor& get(ValueId value) override;
  void set(ValueId value, at::Tensor tensor) override;

 private:
  const Graph& graph_;
  std::function<at::Tensor(ValueId)> input_;
  uint64_t seed_;
  std::unordered_map<ValueId, at::Tensor> values_;
  std::optional<Eviction> eviction_;
};

}  // namespace headrace::graph
