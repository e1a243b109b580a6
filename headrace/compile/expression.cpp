#include "headrace/compile/expression.h"

#include <utility>

namespace headrace::compile {

using codegen::Opcode;
using codegen::Type;

Expression::Expression(Formula& code, codegen::Instruction instruction)
    : code_(&code), index_(static_cast<int>(code.body.size())) {
  code.body.push_back(instruction);
}

Expression Expression::load(Formula& code, Walk walk, Type type) {
  code.inputs.push_back(std::move(walk));
  return {code,
          {.opcode = Opcode::load, .type = type, .a = static_cast<int>(code.inputs.size()) - 1}};
}

Expression Expression::scalar(Formula& code, Scalar value, Type type) {
  code.scalars.push_back(value);
  return {code,
          {.opcode = Opcode::scalar, .type = type, .a = static_cast<int>(code.scalars.size()) - 1}};
}

Expression Expression::to(Type type) const {
  if (type == this->type()) return *this;
  return {*code_, {.opcode = Opcode::cast, .type = type, .a = index_}};
}

Expression Expression::apply(Opcode opcode) const {
  return {*code_, {.opcode = opcode, .type = type(), .a = index_}};
}

Expression Expression::apply(Opcode opcode, Expression other) const {
  const bool compares = opcode == Opcode::less || opcode == Opcode::less_equal ||
                        opcode == Opcode::equal || opcode == Opcode::not_equal;
  return {*code_,
          {.opcode = opcode,
           .type = compares ? Type::boolean : type(),
           .a = index_,
           .b = other.index_}};
}

Expression Expression::select(Expression if_true, Expression if_false) const {
  return {*code_,
          {.opcode = Opcode::select,
           .type = if_true.type(),
           .a = index_,
           .b = if_true.index_,
           .c = if_false.index_}};
}

Expression Expression::row_mean() const {
  int64_t count = 1;
  for (size_t d = 0; d < code_->sizes.size(); ++d) count *= code_->reduced[d] ? code_->sizes[d] : 1;
  return row_sum() / number(static_cast<double>(count));
}

}  // namespace headrace::compile
