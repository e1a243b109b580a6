// Bytes that are equal exactly where operators, their constants and their types are.
#pragma once

#include <string>
#include <type_traits>
#include <vector>

#include "headrace/graph/capture.h"

namespace headrace::graph {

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
