// Eager's rules of broadcasting and promotion, as index maps and casts.
#include "headrace/compile/operands.h"

#include <ATen/native/TypeProperties.h>
#include <c10/core/DefaultDtype.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>
#include <ranges>
#include <utility>

#include "headrace/codegen/loop.h"

namespace headrace::compile {
namespace {

using codegen::Type;
using graph::TensorType;

struct KernelDtype {
  c10::ScalarType dtype;
  Type type;
  // The whole numbers that it holds and that a double passes exactly.
  double least = 0;
  double most = 0;
};

constexpr auto kKernelDtypes = std::to_array<KernelDtype>({
    {c10::kFloat, Type::f32},
    {c10::kDouble, Type::f64},
    {c10::kBFloat16, Type::bf16},
    {c10::kHalf, Type::f16},
    {c10::kBool, Type::boolean, 0, 1},
    {c10::kByte, Type::u8, 0, 255},
    {c10::kChar, Type::i8, -128, 127},
    {c10::kShort, Type::i16, -32768, 32767},
    {c10::kInt, Type::i32, -0x1p31, 0x1p31 - 1},
    {c10::kLong, Type::i64, 1 - 0x1p53, 0x1p53 - 1},
});

const KernelDtype& kernel_dtype(c10::ScalarType dtype) {
  return *std::ranges::find(kKernelDtypes, dtype, &KernelDtype::dtype);
}

Type computing_type(c10::ScalarType dtype) {
  return dtype == c10::kBool ? Type::i32 : codegen::widened(kernel_dtype(dtype).type);
}

Expression converted(Expression value, c10::ScalarType common) {
  return value.to(kernel_dtype(common).type).to(computing_type(common));
}

void promote(c10::ScalarType& so_far, c10::ScalarType dtype) {
  so_far = so_far == c10::ScalarType::Undefined ? dtype : c10::promoteTypes(so_far, dtype);
}

at::native::ResultTypeState tensors_promoted(const graph::Node& node) {
  at::native::ResultTypeState state;
  for (const graph::Argument& argument : node.arguments) {
    for (const graph::Ref& ref : argument.refs) {
      if (!ref.type.is_number)
        promote(ref.type.dim() > 0 ? state.dimResult : state.zeroResult, ref.type.dtype);
    }
  }
  return state;
}

c10::ScalarType common_dtype(const graph::Node& node, c10::ScalarType result) {
  c10::ScalarType common = at::native::result_type(tensors_promoted(node));
  promote(common, result);
  return common;
}

c10::Scalar scalar_in(const c10::IValue& value) {
  return value.isScalar() ? value.toScalar() : value.toTensor().item();
}

// A dimension that does not move through memory counts as the outermost.
c10::DimVector memory_order(const TensorType& type) {
  c10::DimVector dims = repeated(type.sizes.size(), 0);
  std::iota(dims.rbegin(), dims.rend(), 0);
  std::ranges::stable_sort(dims, {},
                           [&](int64_t d) { return static_cast<uint64_t>(type.strides[d] - 1); });
  c10::DimVector order = repeated(dims.size(), 0);
  int64_t stride = 1;
  for (const int64_t d : dims) order[d] = std::exchange(stride, stride * type.sizes[d]);
  return order;
}

c10::DimVector broadcast_strides(const TensorType& type, size_t dims) {
  c10::DimVector strides = repeated(dims, 0);
  for (size_t d = 1; d <= std::min(dims, type.sizes.size()); ++d) {
    const size_t own = type.sizes.size() - d;
    if (type.sizes[own] > 1) strides[dims - d] = type.strides[own];
  }
  return strides;
}

}  // namespace

std::optional<Type> kernel_type(c10::ScalarType dtype) {
  if (std::ranges::count(kKernelDtypes, dtype, &KernelDtype::dtype) == 0) return std::nullopt;
  return kernel_dtype(dtype).type;
}

Operands::Operands(const graph::Node& node, std::vector<graph::Ref> results)
    : node_(node),
      results_(std::move(results)),
      common_(common_dtype(node, result_type().dtype)),
      type_(computing_type(common_)) {
  code_.inputs.reserve(node.arguments.size());
  code_.body.reserve(2 * node.arguments.size());
  span(result_type(), {});
}

Expression Operands::operator[](size_t index) {
  const graph::Ref* ref = node_.operand(index);
  return ref == nullptr || ref->type.is_number ? raw(index) : converted(raw(index), common_);
}

Expression Operands::factor(size_t index) {
  const graph::Ref* ref = node_.operand(index);
  return ref != nullptr && ref->type.dim() == 0 ? raw(index).to(type_) : (*this)[index];
}

Expression Operands::raw(size_t index) {
  if (const graph::Ref* ref = node_.operand(index)) {
    if (ref->type.is_number) return Expression::scalar(code_, {.value = ref->value}, type_);
    return load(*ref, broadcast_strides(ref->type, code_.sizes.size()));
  }
  if (!number(index)) refuse();
  return constant(number(index).value_or(0));
}

Expression Operands::compared(size_t index) {
  at::native::ResultTypeState state = tensors_promoted(node_);
  for (const size_t side : {0, 1}) {
    if (!number(side)) continue;
    const c10::Scalar scalar = scalar_in(option(side));
    promote(state.wrappedResult,
            scalar.isFloatingPoint() ? c10::get_default_dtype_as_scalartype() : scalar.type());
  }
  const c10::ScalarType common = at::native::result_type(state);
  const std::optional<double> value = number(index);
  return converted(value ? constant(*value, common) : raw(index), common);
}

Expression Operands::raw_over(size_t index, Dims dims) {
  const graph::Ref& ref = tensors(index).front();
  return load(ref, strides_over(ref.type, dims));
}

Expression Operands::constant(double value) { return constant(value, common_); }

Expression Operands::constant(double value, c10::ScalarType common) {
  const KernelDtype& range = kernel_dtype(common);
  const bool is_held = value >= range.least && value <= range.most && value == std::trunc(value);
  if (!c10::isFloatingType(common) && !is_held) refuse();
  return Expression::scalar(code_, {.constant = value}, computing_type(common));
}

Expression Operands::position(int64_t dim) {
  c10::DimVector strides = repeated(code_.sizes.size(), 0);
  strides[dim] = 1;
  if (code_.sizes[dim] > std::numeric_limits<int32_t>::max()) refuse();
  return Expression::load(code_, {.value = kPositions, .strides = strides}, Type::i32);
}

Expression Operands::load(const graph::Ref& ref, c10::DimVector strides, int64_t shift) {
  if (ref.value == graph::kBlank) refuse();
  return Expression::load(
      code_, {.value = ref.value, .offset = ref.type.offset + shift, .strides = std::move(strides)},
      kernel_dtype(ref.type.dtype).type);
}

// A contiguous tensor can take any shape. Another must have that one, but for sizes of 1.
c10::DimVector Operands::strides_over(const TensorType& type, Dims dims) {
  const bool is_contiguous = type.is_contiguous();
  c10::DimVector strides = repeated(code_.sizes.size(), 0);
  int64_t count = 1;
  int64_t own = type.dim() - 1;
  for (size_t d = strides.size(); d-- > 0;) {
    if (!dims[d] || code_.sizes[d] == 1) continue;
    strides[d] = std::exchange(count, count * code_.sizes[d]);
    if (is_contiguous) continue;
    while (own >= 0 && type.sizes[own] == 1) --own;
    if (own < 0 || type.sizes[own] != code_.sizes[d]) {
      refuse();
      break;
    }
    strides[d] = type.strides[own--];
  }
  if (count != type.numel()) refuse();
  return strides;
}

bool Operands::has(size_t index) const {
  if (index >= node_.arguments.size()) return false;
  const c10::IValue& value = option(index);
  return value.isTensor() ? value.toTensor().defined() : !value.isNone();
}

const c10::IValue& Operands::option(size_t index) const {
  return node_.arguments.at(index).constant;
}

std::optional<double> Operands::number(size_t index) const {
  if (!has(index) || !tensors(index).empty()) return std::nullopt;
  if (!option(index).isScalar() && !option(index).isTensor()) return std::nullopt;
  return scalar_in(option(index)).toDouble();
}

std::string_view Operands::text(size_t index) const {
  return has(index) && option(index).isString() ? option(index).toStringView() : "";
}

const TensorType& Operands::type(size_t index) const { return tensors(index).front().type; }

std::span<const graph::Ref> Operands::tensors(size_t index) const {
  return node_.arguments.at(index).refs;
}

const TensorType& Operands::result_type() const {
  return std::ranges::find_if(results_,
                              [](const graph::Ref& ref) { return ref.value != graph::kBlank; })
      ->type;
}

bool Operands::wants(size_t result) const { return results_.at(result).value != graph::kBlank; }

void Operands::span(const TensorType& type, Dims reduced) {
  code_.sizes = type.sizes;
  code_.order = memory_order(type);
  code_.reduced = reduced;
}

Dims Operands::all() const { return {(uint64_t{1} << code_.sizes.size()) - 1}; }

bool Operands::has_dense_rows() const {
  for (size_t d = 0; d < code_.sizes.size(); ++d) {
    if (code_.sizes[d] > 1 && code_.order[d] == 1) return code_.reduced[d];
  }
  return false;
}

void Operands::add_result(size_t result, Dims dims, Formula::Result entry) {
  const graph::Ref& ref = results_.at(result);
  entry.walk = {.value = ref.value, .strides = strides_over(ref.type, dims)};
  code_.results.push_back(std::move(entry));
}

void Operands::give(size_t result, Expression value, Dims dims) {
  if (!wants(result)) return;
  add_result(result, dims,
             {.pieces = {value.to(kernel_dtype(results_[result].type.dtype).type).index()}});
}

void Operands::give_column_sum(size_t result, Expression term, Dims dims, double divisor) {
  if (!wants(result)) return;
  if (!codegen::is_floating(term.type()) ||
      computing_type(results_[result].type.dtype) != term.type())
    refuse();
  add_result(result, dims, {.pieces = {term.index()}, .sums_columns = true, .divisor = divisor});
}

void Operands::add_piece(Expression value, int64_t length, int64_t dim) {
  if (length == 0) return;
  code_.joined = dim;
  code_.bounds.push_back((code_.bounds.empty() ? 0 : code_.bounds.back()) + length);
  pieces_.push_back(value.to(kernel_dtype(result_type().dtype).type).index());
}

void Operands::append(const graph::Ref& piece, int64_t dim) {
  const c10::DimVector strides = broadcast_strides(piece.type, code_.sizes.size());
  const int64_t start = code_.bounds.empty() ? 0 : code_.bounds.back();
  add_piece(load(piece, strides, -start * strides[dim]), piece.type.sizes[dim], dim);
}

void Operands::append_constant(double value, int64_t length, int64_t dim) {
  add_piece(constant(value), length, dim);
}

std::optional<Formula> Operands::finish(std::optional<Expression> first) && {
  if (first)
    give(0, *first, wants(0) && results_[0].type.numel() < code_.points() ? kept() : all());
  if (!pieces_.empty()) {
    if (code_.bounds.pop_back_val() != code_.sizes[code_.joined]) refuse();
    add_result(0, all(), {.pieces = pieces_});
  }
  const auto wanted = std::ranges::count_if(std::views::iota(size_t{0}, results_.size()),
                                            [&](size_t result) { return wants(result); });
  const bool reduces = codegen::reduces_rows(code_.body);
  if (is_refused_ || std::ssize(code_.results) != wanted || (reduces && !has_dense_rows()) ||
      !codegen::is_well_typed(code_.body)) {
    return std::nullopt;
  }
  if (!reduces) code_.reduced.reset();
  return std::move(code_);
}

}  // namespace headrace::compile
