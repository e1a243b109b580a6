// The text form of a graph:
//
//     %x: f32[4, 8] = argument
//     %7: f32[4, 2] = aten::mm(%x, %weight as f32[8, 2 : 1, 8])
//     %8: f32[4, 2] = aten::relu_(copy %7)
//
// `as` reads a buffer through a view, and `copy` marks the operand that is written to.
#pragma once

#include <iosfwd>
#include <string>
#include <vector>

#include "headrace/graph/capture.h"

namespace headrace::graph {

class Printer {
 public:
  explicit Printer(const Capture& capture);

  [[nodiscard]] std::string value(ValueId id) const;
  [[nodiscard]] std::string values(c10::ArrayRef<ValueId> ids) const;
  [[nodiscard]] std::string ref(const Ref& ref) const;
  [[nodiscard]] std::string node(const Node& node) const;
  [[nodiscard]] std::string term(const Term& term) const;

 private:
  [[nodiscard]] std::string argument(const Argument& argument, const c10::IValue& part,
                                     size_t& next) const;

  const Capture& capture_;
  std::vector<std::string> names_;
};

std::ostream& operator<<(std::ostream& out, const Capture& capture);

}  // namespace headrace::graph
