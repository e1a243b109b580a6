// The part of `RowTracker` for the model's own code in a backward pass.
#include <algorithm>

#include "headrace/dispatch/autograd.h"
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

bool reduces_without_adding(const graph::Operator& op) {
  return graph::is_one_of(op, {"amax", "amin", "linalg_vector_norm", "logsumexp", "max", "mean",
                               "median", "min", "norm", "prod", "std", "var"});
}

auto entry_for(const at::Tensor& tensor) {
  return std::pair(dispatch::memory_of(tensor), tensor.storage().getWeakStorageImpl());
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
  shape.is_ambiguous |=
      is_located(note) && (note.dim != shape.note.dim || note.inner != shape.note.inner);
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

RowTracker::RowTracker(RowRegistry& registry, int stage, Pass pass, int64_t rows,
                       RowRegistry& forward, const ForwardRows& forward_rows)
    : RowTracker(registry, stage, rows) {
  forward_ = &forward;
  forward_rows_ = &forward_rows;
  run_.selects = forward_rows.selects;
  run_.selects_nothing = forward_rows.selects_nothing;
  pass_ = pass;
  const std::scoped_lock lock(forward.mutex_);
  for (const auto& [storage, entry] : forward.left_gradients_[{stage, pass}])
    carried_.emplace(storage, entry.storage);
}

void RowTracker::locate_gradient(const at::Tensor& tensor) {
  const bool is_weight = tensor.is_leaf() && tensor.requires_grad();
  if (is_weight || find(tensor).note.kind != RowNote::Kind::fixed) return;
  const ForwardRows::Shape* shape = forward_rows_->find(tensor);
  const void* memory = dispatch::memory_of(tensor);
  if (shape == nullptr || registry_.entries_.contains(memory)) return;
  {
    const std::scoped_lock lock(forward_->mutex_);
    const auto made = forward_->entries_.find(memory);
    if (forward_->parameters_.contains(memory) ||
        (made != forward_->entries_.end() && !made->second.follows_rows))
      return;
  }
  add_region(tensor, shape->note);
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
  const bool takes = graph::is_one_of(op, {"select", "slice"});
  if ((!takes && !graph::is_one_of(op, {"expand"})) || stack[0].toTensor().requires_grad()) {
    proceed();
    return;
  }
  const Operand base = find(stack[0].toTensor());
  proceed();
  const Operand view = find(stack[0].toTensor());
  if (view.note.kind != RowNote::Kind::mixed) return;
  if (takes && is_located(base.note))
    refuse("a view in the backward pass takes some of the rows of the batch");
  if (view.tensor.numel() > base.tensor.numel() && forward_rows_->find(view.tensor) != nullptr)
    refuse("the backward pass's " + view.cause);
}

// A sum over the rows is a weight's gradient, unless it goes back into the rows.
void RowTracker::observe_gradient(const graph::Operator& op, graph::Stack& stack,
                                  dispatch::Proceed proceed) {
  if (graph::is_one_of(op, {"lift_fresh"})) {
    if (forward_rows_->find(stack[0].toTensor()) != nullptr && stack[0].toTensor().dim() > 0)
      refuse("the backward pass makes rows outside PyTorch, and so may mix them");
    observe(op, stack, proceed);
    return;
  }
  for (const at::Tensor& tensor : graph::operands_of(stack)) locate_gradient(tensor);
  if (const at::Tensor leaf = dispatch::running_accumulation();
      leaf.defined() && forward_->rollback.save_gradient(leaf) && graph::is_one_of(op, {"add_"}))
    forward_->rollback.save(leaf.grad());
  if (!dispatch::has_own_kernel(op) || graph::role_of(op) == graph::Role::metadata) {
    observe_gradient_view(op, stack, proceed);
    return;
  }
  const graph::Stack arguments(stack.begin(), stack.end());  // which the call replaces
  Operands operands;
  std::vector<bool> is_term;
  bool has_gradients = false;
  for (const at::Tensor& tensor : graph::operands_of(arguments)) {
    is_term.push_back(is_weight_gradient(tensor));
    operands.push_back(find(tensor));
    has_gradients |= is_term.back() || follows(tensor);
  }
  check_shapes(op, operands);
  check_gradient_effects(op, arguments, operands, has_gradients);
  if (has_gradients) note_numbers(op, arguments);
  observe(op, stack, proceed);
  const bool has_tensor = !stack.empty() && stack[0].isTensor() && stack[0].toTensor().defined() &&
                          dispatch::is_plain(stack[0].toTensor());
  const Operand result = has_tensor ? find(stack[0].toTensor()) : Operand();
  check_terms(op, arguments, operands, is_term, result);
  if (has_tensor) follow_carried(operands, result);
}

void RowTracker::check_shapes(const graph::Operator& op, const Operands& operands) {
  if (op.hasTag(at::Tag::pointwise) || graph::ignores_contents(op, 0) ||
      graph::is_one_of(op, {"_to_copy"}))
    return;
  for (const Operand& operand : operands) {
    const ForwardRows::Shape* shape = forward_rows_->find(operand.tensor);
    if (shape == nullptr || !shape->is_ambiguous || !is_located(operand.note)) continue;
    refuse(concat("the backward pass's ", op.schema().name(), " may mix the rows of the batch, ",
                  "which could lie along several dimensions of ", operand.tensor.sizes()));
  }
}

// Before the operator runs. Adding terms to a tensor of the model's own is no mixing.
void RowTracker::check_gradient_effects(const graph::Operator& op, const graph::Stack& arguments,
                                        const Operands& operands, bool has_gradients) {
  if (forward_->has_made_up_cotangents && has_gradients && graph::role_of(op) == graph::Role::read)
    refuse_mixing("the backward pass reads a gradient");
  if (dispatch::running_accumulation().defined()) return;
  auto operand = operands.begin();
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].isGenerator()) forward_->rollback.save(arguments[i].toGenerator());
    for (const at::Tensor& tensor : graph::operands_of({arguments[i]})) {
      const bool is_fixed = (operand++)->note.kind == RowNote::Kind::fixed;
      if (!is_fixed || !graph::writes_argument(op, i) ||
          registry_.entries_.contains(dispatch::memory_of(tensor)))
        continue;
      forward_->rollback.save(tensor);
      if (!has_gradients)
        refuse("the backward pass's " + op.schema().name() + " updates a tensor that outlives it");
    }
  }
}

void RowTracker::check_terms(const graph::Operator& op, const graph::Stack& arguments,
                             const Operands& operands, const std::vector<bool>& is_term,
                             const Operand& result) {
  const auto rows = std::ranges::find(operands, RowNote::Kind::rows,
                                      [](const Operand& each) { return each.note.kind; });
  const bool has_rows = rows != operands.end();
  const bool has_terms = std::ranges::count(is_term, true) > 0 &&
                         (operands.size() > 1 || !graph::ignores_contents(op, 0));
  if (has_terms && !is_linear_in(op, arguments, is_term, has_rows))
    refuse("the backward pass's " + op.schema().name() + " is not linear in a weight's gradient");
  if (!result.tensor.defined()) return;
  const bool is_mixed = result.note.kind == RowNote::Kind::mixed;
  if (has_rows && is_mixed && reduces_without_adding(op) &&
      forward_->has_weight_of_size(result.tensor.numel()))
    refuse("the backward pass's " + result.cause);
  const bool is_zero = graph::is_one_of(op, {"new_zeros", "zero_", "zeros", "zeros_like"});
  if (has_terms || is_mixed || (is_zero && forward_->has_weight_like(result.tensor)))
    terms_.insert(entry_for(result.tensor));
  if (has_rows) check_rows_stay_apart(operands, rows->tensor, result);
}

// An earlier pass's result may be added up for a log. Where it meets a gradient, it counts as a
// number that the first pass did not have.
void RowTracker::follow_carried(const Operands& operands, const Operand& result) {
  const auto is_carried = [&](const Operand& each) {
    return carried_.contains(dispatch::memory_of(each.tensor));
  };
  if (std::ranges::none_of(operands, is_carried)) return;
  carried_.insert(entry_for(result.tensor));
  if (result.tensor.numel() > 1 && forward_rows_->find(result.tensor) != nullptr)
    gradient_numbers_ = dispatch::mix_seed(gradient_numbers_, 1);
}

uint64_t RowTracker::forward_digest(const at::Tensor& tensor) {
  const std::scoped_lock lock(forward_->mutex_);
  const auto found = forward_->entries_.find(dispatch::memory_of(tensor));
  return found != forward_->entries_.end() ? found->second.digest : 0;
}

void RowTracker::note_numbers(const graph::Operator& op, const graph::Stack& arguments) {
  const auto add = [&](uint64_t digest) {
    if (digest != 0) gradient_numbers_ = dispatch::mix_seed(gradient_numbers_, digest);
    run_.may_count |= digest != 0;
  };
  add(digest_numbers(op, arguments));
  for (const at::Tensor& tensor : graph::operands_of(arguments)) {
    const auto own = registry_.entries_.find(dispatch::memory_of(tensor));
    add(own != registry_.entries_.end() ? own->second.digest : forward_digest(tensor));
  }
  // Which others a composite calls may depend on the sizes. A nested backward pass adds to a
  // gradient only from the second micro-batch on.
  if (op.hasTag(at::Tag::pointwise) && !graph::is_one_of(op, {"add", "add_", "clone"}))
    gradient_numbers_ = dispatch::mix_seed(gradient_numbers_, std::hash<graph::Operator>()(op));
}

void RowTracker::finish_backward() {
  forward_->keep_results(stage_, pass_, registry_);
  check_raw_memory();
  check();
  run_.numbers = gradient_numbers_;
  forward_->compare_backward(stage_, pass_, run_);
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
