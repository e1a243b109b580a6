// The part of `RowTracker` for the model's own code in a backward pass.
#include <algorithm>

#include "headrace/dispatch/phantom.h"
#include "headrace/dispatch/random.h"
#include "headrace/graph/shapes.h"
#include "headrace/graph/traits.h"
#include "headrace/pipeline/eager/rows.h"

namespace headrace::pipeline {
namespace {

// Whether the micro-batches' results add up to the whole batch's, if those operands do. An operator
// that also `has_rows` adds their sum.
bool is_linear_in(const graph::Operator& op, const graph::Stack& arguments,
                  const std::vector<bool>& is_term, bool has_rows) {
  const graph::Tensors operands = graph::operands_of(arguments);
  if (graph::is_one_of(op, {"add", "add_", "addmm", "addmm_", "cat", "index_add", "index_add_",
                            "scatter_add", "scatter_add_", "stack", "sub", "sub_", "where"})) {
    for (size_t i = 0; i < operands.size(); ++i) {
      if (!is_term[i] && operands[i].is_floating_point() && !has_rows) return false;
    }
    return operands.size() > 1;
  }
  if (graph::is_one_of(op, {"copy_"})) return is_term[1] || has_rows;
  if (std::ranges::count(is_term, true) > 1) return false;
  if (graph::is_one_of(op, {"bmm", "mm", "mul", "mul_", "mv"})) return true;
  if (graph::is_one_of(op, {"masked_fill", "masked_fill_"}))
    return is_term[0] && arguments[2].isScalar() && arguments[2].toScalar().equal(0);
  return is_term[0] && !op.schema().argumentIndexWithName("rounding_mode") &&
         graph::is_one_of(op, {"_to_copy", "clone", "div", "div_", "flip", "gather", "index",
                               "index_select", "mean", "neg", "sum", "tril", "triu"});
}

bool is_located(const RowNote& note) {
  return note.kind == RowNote::Kind::rows || note.kind == RowNote::Kind::indices;
}

std::pair<bool, std::vector<int64_t>> shape_of(const at::Tensor& tensor) {
  return {c10::isIntegralType(tensor.scalar_type(), /*includeBool=*/false), tensor.sizes().vec()};
}

}  // namespace

void ForwardRows::add(const at::Tensor& tensor, const RowNote& note) {
  Shape& shape = shapes.try_emplace(shape_of(tensor), note).first->second;
  if (!is_located(shape.note)) shape.note = note;
  shape.is_ambiguous |= is_located(note) && (note.dim != shape.note.dim ||
                                             note.inner != shape.note.inner);
}

const ForwardRows::Shape* ForwardRows::find(const at::Tensor& tensor) const {
  const auto found = shapes.find(shape_of(tensor));
  return found != shapes.end() ? &found->second : nullptr;
}

ForwardRows RowTracker::take_forward_rows() {
  own_rows_.selects = run_.selects;
  own_rows_.selects_nothing = run_.selects_nothing;
  return std::move(own_rows_);
}

RowTracker::RowTracker(RowRegistry& registry, int stage, int64_t rows, RowRegistry& forward,
                       const ForwardRows& forward_rows)
    : RowTracker(registry, stage, rows) {
  forward_ = &forward;
  forward_rows_ = &forward_rows;
  run_.selects = forward_rows.selects;
  run_.selects_nothing = forward_rows.selects_nothing;
}

// Where the forward pass has seen no such shape, the rows come first if there are as many.
void RowTracker::locate_gradient(const at::Tensor& tensor) {
  const bool is_weight = tensor.is_leaf() && tensor.requires_grad();
  if (is_weight || find(tensor).note.kind != RowNote::Kind::fixed) return;
  if (const ForwardRows::Shape* shape = forward_rows_->find(tensor)) {
    add_region(tensor, shape->note);
  } else if (tensor.dim() > 0 && tensor.size(0) == run_.rows && run_.rows > 1) {
    add_region(tensor, {.kind = RowNote::Kind::rows, .count = run_.rows});
  }
}

// Nothing says so, but it has the shape of a weight and the forward pass has not seen it.
bool RowTracker::is_weight_gradient(const at::Tensor& tensor) {
  const void* memory = dispatch::memory_of(tensor);
  if (terms_.contains(memory)) return true;
  if (tensor.requires_grad() || c10::isIntegralType(tensor.scalar_type(), /*includeBool=*/true) ||
      registry_.entries_.contains(memory))
    return false;
  if (!forward_->has_weight_like(tensor)) return false;
  const std::scoped_lock lock(forward_->mutex_);
  return !forward_->entries_.contains(memory) && !forward_->read_.contains(memory);
}

void RowTracker::observe_gradient_view(const graph::Operator& op, const graph::Stack& stack,
                                       dispatch::Proceed proceed) {
  const bool may_take_rows = graph::is_one_of(op, {"select", "slice"}) &&
                             !stack[0].toTensor().requires_grad() &&
                             is_located(find(stack[0].toTensor()).note);
  proceed();
  if (may_take_rows && find(stack[0].toTensor()).note.kind == RowNote::Kind::mixed)
    refuse("a view in the backward pass takes some of the rows of the batch");
}

// A sum over the rows is a weight's gradient, unless it goes back into the rows.
void RowTracker::observe_gradient(const graph::Operator& op, graph::Stack& stack,
                                  dispatch::Proceed proceed) {
  for (const at::Tensor& tensor : graph::operands_of(stack)) locate_gradient(tensor);
  if (!dispatch::has_own_kernel(op) || graph::role_of(op) == graph::Role::metadata) {
    observe_gradient_view(op, stack, proceed);
    return;
  }
  const graph::Stack arguments(stack.begin(), stack.end());  // which the call replaces
  Operands operands;
  std::vector<bool> is_term;
  for (const at::Tensor& tensor : graph::operands_of(arguments)) {
    is_term.push_back(is_weight_gradient(tensor));
    const Operand& operand = operands.emplace_back(find(tensor));
    const ForwardRows::Shape* shape = forward_rows_->find(tensor);
    if (shape != nullptr && shape->is_ambiguous && is_located(operand.note) &&
        !op.hasTag(at::Tag::pointwise) && !graph::ignores_contents(op, 0) &&
        !graph::is_one_of(op, {"_to_copy"})) {
      refuse(concat("the backward pass's ", op.schema().name(), " may mix the rows of the batch, ",
                    "which could lie along several dimensions of ", tensor.sizes()));
    }
  }
  observe(op, stack, proceed);
  const bool has_tensor = !stack.empty() && stack[0].isTensor() && stack[0].toTensor().defined() &&
                          dispatch::is_plain(stack[0].toTensor());
  const Operand result = has_tensor ? find(stack[0].toTensor()) : Operand();
  const auto rows = std::ranges::find(operands, RowNote::Kind::rows,
                                      [](const Operand& each) { return each.note.kind; });
  const bool has_rows = rows != operands.end();
  const bool has_terms = std::ranges::count(is_term, true) > 0 &&
                         (operands.size() > 1 || !graph::ignores_contents(op, 0));
  if (has_terms && !is_linear_in(op, arguments, is_term, has_rows))
    refuse("the backward pass's " + op.schema().name() + " is not linear in a weight's gradient");
  const bool is_zero = graph::is_one_of(op, {"new_zeros", "zero_", "zeros", "zeros_like"});
  if (has_tensor && (has_terms || result.note.kind == RowNote::Kind::mixed ||
                     (is_zero && forward_->has_weight_like(result.tensor)))) {
    const c10::Storage& storage = result.tensor.storage();
    terms_.try_emplace(storage.unsafeGetStorageImpl(), storage.getWeakStorageImpl());
  }
  if (has_rows) check_rows_stay_apart(operands, rows->tensor, result);
  const auto has_gradient = [&](const Operand& each) { return follows(each.tensor); };
  if (has_terms || std::ranges::any_of(operands, has_gradient)) note_numbers(op, arguments);
}

// Not those that this pass has made into tensors, since its first run may fill a cache.
void RowTracker::note_numbers(const graph::Operator& op, const graph::Stack& arguments) {
  const auto add = [&](uint64_t digest) {
    if (digest != 0) gradient_numbers_ = dispatch::mix_seed(gradient_numbers_, digest);
  };
  add(digest_numbers(op, arguments));
  // Which others a composite calls may depend on the sizes. A nested backward pass adds to a
  // gradient only from the second micro-batch on.
  if (op.hasTag(at::Tag::pointwise) && !graph::is_one_of(op, {"add", "add_", "clone"}))
    add(std::hash<graph::Operator>()(op));
  const std::scoped_lock lock(forward_->mutex_);
  for (const at::Tensor& tensor : graph::operands_of(arguments)) {
    const auto found = forward_->entries_.find(dispatch::memory_of(tensor));
    if (found != forward_->entries_.end() && !found->second.follows_rows) add(found->second.digest);
  }
}

void RowTracker::finish_backward(Pass pass) {
  check();
  run_.numbers = gradient_numbers_;
  forward_->compare_backward(stage_, pass, run_);
}

void RowTracker::check_rows_stay_apart(const Operands& operands, const at::Tensor& rows,
                                       const Operand& result) {
  bool has_positions = false;
  for (const Operand& each : operands) {
    has_positions |= each.note.kind == RowNote::Kind::positions;
    if (each.note.kind == RowNote::Kind::mixed && each.tensor.numel() < rows.numel())
      refuse("the backward pass's " + each.cause);
  }
  if ((operands.size() == 1 || has_positions) && result.note.kind == RowNote::Kind::mixed &&
      result.tensor.sizes() == rows.sizes())
    refuse("the backward pass's " + result.cause);
}

}  // namespace headrace::pipeline
