// An operator's arguments and results, as the rule that writes its formula sees them.
#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "headrace/compile/formulas.h"

namespace headrace::compile {

/// In place of `DimVector`'s own constructor, in which GCC 12 sees a use before initialisation.
inline c10::DimVector repeated(size_t count, int64_t value) {
  c10::DimVector values;
  for (size_t i = 0; i < count; ++i) values.push_back(value);
  return values;
}

/// Nothing for the dtypes that kernels lack.
std::optional<codegen::Type> kernel_type(c10::ScalarType dtype);

/// Arguments go by position. The space is that of the first result until `span` says otherwise.
/// What cannot be expressed is noted, and leaves the operator to ATen.
class Operands {
 public:
  /// `results` has a blank for each one that is dropped, and at least one that is not.
  Operands(const graph::Node& node, std::vector<graph::Ref> results);

  /// A tensor, broadcast, or a number. In the type that the operator computes in: that of eager's
  /// promotion, widened.
  Expression operator[](size_t index);
  /// The same, but with no dimensions it is not rounded to half precision, as in eager's `mul`.
  Expression factor(size_t index);
  /// In its own dtype.
  Expression raw(size_t index);
  Expression mask(size_t index) { return raw(index).to(codegen::Type::boolean); }
  /// Rounded to the dtype that the first two arguments promote to, numbers included.
  Expression compared(size_t index);
  /// A tensor that has an element for each point of `dims`, in order, whatever its own shape.
  Expression over(size_t index, Dims dims) { return raw_over(index, dims).to(type_); }
  Expression raw_over(size_t index, Dims dims);
  Expression constant(double value);
  /// The coordinate along a dimension, as an i32.
  Expression position(int64_t dim);

  [[nodiscard]] std::string_view overload() const { return node_.op.schema().overload_name(); }
  [[nodiscard]] bool has(size_t index) const;
  [[nodiscard]] const c10::IValue& option(size_t index) const;
  /// Nothing unless the argument is a number.
  [[nodiscard]] std::optional<double> number(size_t index) const;
  /// Empty unless the argument is a string.
  [[nodiscard]] std::string_view text(size_t index) const;
  /// Of an argument that is a tensor.
  [[nodiscard]] const graph::TensorType& type(size_t index) const;
  [[nodiscard]] std::span<const graph::Ref> tensors(size_t index) const;
  /// Of the first that is not dropped.
  [[nodiscard]] const graph::TensorType& result_type() const;
  [[nodiscard]] bool wants(size_t result) const;
  /// Whether the result's dtype is also the one that the arguments promote to.
  [[nodiscard]] bool keeps_precision() const { return result_type().dtype == common_; }

  /// Makes the space that of `type`, in the order of its memory, with rows along `reduced`.
  void span(const graph::TensorType& type, Dims reduced);
  [[nodiscard]] Dims all() const;
  [[nodiscard]] Dims reduced() const { return code_.reduced; }
  [[nodiscard]] Dims kept() const { return all() & ~code_.reduced; }
  /// Whether rows run along memory, as a reduction of them needs.
  [[nodiscard]] bool has_dense_rows() const;

  /// Sets a result that varies along `dims`.
  void give(size_t result, Expression value, Dims dims);
  /// Sets a result that varies along `dims` to the sum of `term` over the others.
  void give_column_sum(size_t result, Expression term, Dims dims, double divisor = 1);
  /// Adds to the first result, along `dim`, a tensor that has the shape of that part.
  void append(const graph::Ref& piece, int64_t dim);
  void append_constant(double value, int64_t length, int64_t dim);

  void loses_alone() { code_.wins_alone = false; }
  void refuse() { is_refused_ = true; }
  /// `first` is the first result, unless that has been set.
  std::optional<Formula> finish(std::optional<Expression> first) &&;

 private:
  Expression load(const graph::Ref& ref, c10::DimVector strides, int64_t shift = 0);
  Expression constant(double value, c10::ScalarType common);
  c10::DimVector strides_over(const graph::TensorType& type, Dims dims);
  void add_piece(Expression value, int64_t length, int64_t dim);
  void add_result(size_t result, Dims dims, Formula::Result entry);

  const graph::Node& node_;
  std::vector<graph::Ref> results_;
  c10::ScalarType common_;
  codegen::Type type_;
  Formula code_;
  std::vector<int> pieces_;
  bool is_refused_ = false;
};

}  // namespace headrace::compile
