// Bytes that are equal exactly where operators, their constants and their types are.
#pragma once

#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "headrace/graph/capture.h"

namespace headrace::graph {

// Python numbers that a model computes with. One that changes from call to call, as an annealed
// coefficient does, becomes an input of the graph.

inline constexpr size_t kNumberArgument = 1;

/// The number that the node adds, subtracts, multiplies or divides by, if it could be an input.
std::optional<double> number_of(const Graph& graph, const Node& node);

/// Those of all its nodes, in order.
std::vector<double> numbers_of(const Graph& graph);

/// Gives each of those numbers that `varies` a source. They follow the other constants, in order.
void make_numbers_inputs(Capture& capture, const std::vector<bool>& varies);

/// For such a source.
at::Tensor number_tensor(double number);

class Signature {
 public:
  template <class Plain>
    requires std::is_scalar_v<Plain>
  void add(Plain value) {
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof(Plain));
  }
  void add_text(std::string_view text);
  void add(c10::IntArrayRef numbers);
  void add(const Operator& op);
  void add(const TensorType& type);
  void add(const Ref& ref);
  /// A tensor counts by its type, and a wrapped number by its value only if `with_numbers`.
  void add(const c10::IValue& value, bool with_numbers);

  [[nodiscard]] std::string take() && { return std::move(bytes_); }

 private:
  std::string bytes_;
};

/// Equal for calls of one operator with equal types and constants, in the same modes.
std::string key_of(const Operator& op, const Stack& arguments);

/// Of the sources, nodes and outputs that it has so far, but for the nodes' `number_of`.
std::string computation_signature(const Capture& capture);

/// Of what it does besides: its updates, and the values that the model keeps.
std::string effect_signature(const Capture& capture);

}  // namespace headrace::graph
