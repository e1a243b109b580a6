#include "headrace/pipeline/eager/rows.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <functional>
#include <memory>
#include <utility>

#include "headrace/dispatch/random.h"
#include "headrace/graph/rewrites.h"
#include "headrace/graph/shapes.h"
#include "headrace/graph/signature.h"
#include "headrace/graph/traits.h"
#include "headrace/runtime/facts.h"
#include "headrace/shard/rank_state.h"
#include "headrace/shard/rules/table.h"
#include "headrace/shard/solver.h"

namespace headrace::pipeline {
namespace {

using dispatch::memory_of;
using graph::is_one_of;
using graph::Operator;
using graph::Stack;
using graph::Tensors;
using graph::TensorType;
using Kind = RowNote::Kind;

constexpr size_t kMostRecipes = 4096;

bool follows_rows(Kind kind) { return kind >= Kind::rows; }
bool is_located(Kind kind) { return kind == Kind::rows || kind == Kind::indices; }

RowNote rows_along(const at::Tensor& tensor, int64_t dim, Kind kind = Kind::rows) {
  if (dim >= tensor.dim() || tensor.size(dim) < 2) return {.kind = Kind::unlocated};
  return {.kind = kind, .dim = dim, .count = tensor.size(dim)};
}

std::shared_ptr<const std::optional<shard::Recipe>> recipe_for(const Operator& op,
                                                               const Stack& arguments) {
  thread_local std::unordered_map<std::string, std::shared_ptr<const std::optional<shard::Recipe>>>
      known;
  if (known.size() >= kMostRecipes) known.clear();
  auto& recipe = known[graph::key_of(op, arguments) + std::to_string(shard::rules_version())];
  if (!recipe) {
    const dispatch::Bypass bypass;
    const c10::impl::ExcludeDispatchKeyGuard no_modes(c10::python_ks);
    recipe = std::make_shared<const std::optional<shard::Recipe>>(shard::describe(op, arguments));
  }
  return recipe;
}

bool takes_shapes(const Operator& op, const Stack& arguments) {
  if (!dispatch::is_aten(op)) return true;
  try {
    graph::shapes_from_types(op, arguments, [](const at::Tensor&) { return at::Tensor(); });
    return true;
  } catch (const c10::Error&) {
    return false;
  }
}

bool has_kind(const auto& operands, Kind kind) {
  return std::ranges::any_of(operands, [&](const auto& each) { return each.note.kind == kind; });
}

// From a dimension, or from a list of indices in which the first ones may be absent.
int64_t indexed_dim(const c10::IValue& argument, int64_t dims) {
  int64_t dim = argument.isInt() ? c10::maybe_wrap_dim(argument.toInt(), dims) : 0;
  while (argument.isList() && dim + 1 < std::ssize(argument.toListRef()) &&
         graph::operands_of({argument.toListRef()[dim]}).empty()) {
    ++dim;
  }
  return dim;
}

bool fills_exactly(const at::Tensor& target, const at::Tensor& mask, const at::Tensor& values) {
  const dispatch::Bypass bypass;
  return mask.expand(target.sizes()).count_nonzero().item<int64_t>() == values.numel();
}

// Composites that seem not to: one reads the largest class, the other folds the rows into channels.
bool keeps_first_dim_apart(const Operator& op, const Stack& arguments) {
  if (is_one_of(op, {"one_hot"})) return arguments[1].toInt() >= 0;
  return is_one_of(op, {"instance_norm"}) && graph::operands_of({arguments[3]}).empty();
}

bool is_view_of_first(const Operator& op, const Stack& arguments) {
  const std::vector<c10::Argument>& returns = op.schema().returns();
  return returns.size() == 1 && returns[0].alias_info() != nullptr && !arguments.empty() &&
         arguments[0].isTensor() && arguments[0].toTensor().defined();
}

// Whether it takes indices of that dimension, though a micro-batch may have no others.
bool indexes_dim(const Operator& op, const Stack& arguments, int64_t dim) {
  const std::optional<int> slot = op.schema().argumentIndexWithName("dim");
  if (!is_one_of(op, {"select", "slice", "split", "split_with_sizes", "unbind"}) || !slot ||
      !arguments[*slot].isInt())
    return false;
  const bool takes_all = is_one_of(op, {"slice"}) &&
                         arguments[3].toOptional<int64_t>().value_or(INT64_MAX) == INT64_MAX;
  const int64_t own = arguments[*slot].toInt();
  return !takes_all && (own == dim || own + arguments[0].toTensor().dim() == dim);
}

std::string misfit(const Operator& op, const c10::Error& error) {
  return concat(op.schema().name(), " does not take a micro-batch's shapes (", error.msg(), ')');
}

std::string mixes(const Operator& op) {
  return op.schema().name() + " may mix the rows of the batch";
}

graph::Role observed_role(const Operator& op) {
  const bool is_split = is_one_of(op, {"unsafe_split", "unsafe_split_with_sizes"});
  return dispatch::has_own_kernel(op) && !is_split ? graph::role_of(op) : graph::Role::metadata;
}

}  // namespace

void RowTracker::refuse(std::string cause) {
  if (cause_.empty()) cause_ = std::move(cause);
}

void RowTracker::admit(const at::Tensor& tensor, const RowNote& note) {
  calls_.add_input(tensor);
  for (int64_t dim = 0; dispatch::is_plain(tensor) && dim < tensor.dim(); ++dim)
    input_sizes_ = dispatch::mix_seed(input_sizes_, tensor.size(dim));
  add_region(tensor, note);
  if (stage_ == 0 || forward_ != nullptr || !dispatch::is_plain(tensor) || !follows_rows(note.kind))
    return;
  const std::scoped_lock lock(registry_.mutex_);
  registry_.received_.push_back(tensor.storage().getWeakStorageImpl());
}

void RowTracker::add_region(const at::Tensor& tensor, const RowNote& note) {
  if (!dispatch::is_plain(tensor) || note.kind == Kind::fixed) return;
  const TensorType type = TensorType::of(tensor);
  const int64_t begin = type.offset * type.item_bytes();
  const int64_t step =
      is_located(note.kind) ? note.inner * type.strides[note.dim] * type.item_bytes() : 0;
  regions_.emplace(memory_of(tensor),
                   Region{.storage = tensor.storage().getWeakStorageImpl(),
                          .begin = begin,
                          .end = begin + type.extent_bytes(),
                          .kind = is_located(note.kind) && step == 0 ? Kind::uniform : note.kind,
                          .step = step,
                          .count = note.count,
                          .was_resizable = tensor.storage().resizable()});
}

RowTracker::Operand RowTracker::find(const at::Tensor& tensor) {
  Operand operand{.tensor = tensor};
  TensorType type = TensorType::of(tensor);
  const int64_t begin = type.offset * type.item_bytes();
  const auto [first, last] = regions_.equal_range(memory_of(tensor));
  const auto found = std::find_if(first, last, [&](const auto& entry) {
    return type.numel() == 0 || (begin >= entry.second.begin && begin < entry.second.end);
  });
  if (found == last) return operand;
  const Region& region = found->second;
  operand.note.kind = region.kind;
  operand.cause = region.cause;
  if (!is_located(region.kind)) return operand;
  type.offset = (begin - region.begin) / type.item_bytes();
  const shard::Axis axis{.starts = {0, region.count}};
  const shard::SplitDim dim = shard::split_dim(type, {.axis = &axis, .inner = region.step}, axes_);
  if (dim && !dim.is_range) {
    operand.note = {
        .kind = region.kind, .dim = dim.dim, .inner = dim.split.inner, .count = region.count};
  } else {
    operand.note.kind = type.numel() == 0 ? Kind::unlocated : Kind::mixed;
    operand.cause = "a view takes some of the rows of the batch";
  }
  return operand;
}

// A write to a view decides what all of its memory is.
void RowTracker::assign(const at::Tensor& tensor, const RowNote& note, std::string cause) {
  if (note.kind == Kind::mixed && tensor.requires_grad()) refuse(cause);
  const Kind before = find(tensor).note.kind;
  if (follows_rows(before) && note.kind != Kind::mixed) return;
  regions_.erase(memory_of(tensor));
  if (note.kind == Kind::fixed) return;
  add_region(tensor, note);
  Region& region = regions_.find(memory_of(tensor))->second;
  region.begin = 0;
  region.end = static_cast<int64_t>(tensor.storage().nbytes());
  region.cause = std::move(cause);
  if (!follows_rows(note.kind)) return;
  const std::scoped_lock lock(registry_.mutex_);
  registry_.entries_.insert_or_assign(
      memory_of(tensor), RowRegistry::Entry{.storage = region.storage, .follows_rows = true});
}

void RowTracker::observe(const Operator& op, Stack& stack, dispatch::Proceed proceed) {
  const bool is_outermost = depth_ == 0 && forward_ == nullptr;
  bool varies = false;
  for (const at::Tensor& tensor : is_outermost ? graph::operands_of(stack) : Tensors()) {
    const Operand operand = find(tensor);
    varies |= tensor.requires_grad() || follows_rows(operand.note.kind);
    note_shape(operand);
  }
  if (const uint64_t numbers = varies ? digest_numbers(op, stack) : 0)
    call_numbers_ = dispatch::mix_seed(call_numbers_, numbers);
  const bool is_digested = varies || (is_outermost && is_one_of(op, {"narrow", "select", "slice"}));
  const Stack arguments = is_digested ? stack : Stack();
  ++depth_;
  const auto ascend = c10::make_scope_exit([this] { --depth_; });
  follow(op, stack, proceed);
  for (const at::Tensor& result : varies ? graph::operands_of(stack) : Tensors()) {
    if (dispatch::is_plain(result) && !result.requires_grad()) note_shape(find(result));
  }
  if (is_digested) calls_.add_call(op, arguments, stack, /*is_optional=*/!varies);
}

// Where the rows may mix, what they have gone into still counts as theirs.
void RowTracker::note_shape(const Operand& operand) {
  if (!follows_rows(operand.note.kind) || (operand.tensor.dim() == 0 && !allows_mixing())) return;
  if (operand.note.kind != Kind::mixed) {
    own_rows_.add(operand.tensor, operand.note);
  } else if (allows_mixing()) {
    own_rows_.add(operand.tensor, {.kind = Kind::unlocated});
  }
}

void RowTracker::follow(const Operator& op, Stack& stack, dispatch::Proceed proceed) {
  if (is_in_composite_) {
    proceed();
    return;
  }
  const bool is_literal = is_one_of(op, {"lift_fresh"});
  if (keeps_first_dim_apart(op, stack) && observe_composite(stack, proceed)) return;
  const graph::Role role = observed_role(op);
  if (role == graph::Role::metadata && is_view_of_first(op, stack)) {
    observe_view(op, stack, proceed);
    return;
  }
  if (role == graph::Role::metadata || role == graph::Role::effect) {
    proceed();
    return;
  }
  const Stack arguments = stack;
  Operands operands;
  for (const at::Tensor& tensor : graph::operands_of(arguments)) operands.push_back(find(tensor));
  uint64_t digest = check_fixed(op, arguments, operands);
  if (forward_ == nullptr) check_writes(op, arguments);
  if (is_literal) digest = std::hash<std::string>()(runtime::checksum_of(operands[0].tensor));
  const bool has_rows = std::ranges::any_of(
      operands, [](const Operand& each) { return follows_rows(each.note.kind); });
  try {
    proceed();
  } catch (const c10::Error& error) {
    const bool indexes_rows =
        is_one_of(op, {"gather", "index", "index_select"}) && follows_rows(operands[0].note.kind);
    if (indexes_rows || !takes_shapes(op, arguments)) refuse(misfit(op, error));
    throw;
  }
  Tensors results;
  for (const c10::IValue& result : stack)
    graph::for_each_tensor(result, [&](const at::Tensor& each) { results.push_back(each); });
  if (role == graph::Role::read && (has_rows || has_kind(operands, Kind::noise)))
    refuse("item() or a branch reads a number that is the micro-batch's own");
  if (std::ranges::any_of(results, [](const at::Tensor& each) {
        return each.defined() && !dispatch::is_plain(each);
      })) {
    if (has_rows) refuse(mixes(op));
    return;
  }
  has_rows ? follow_rows(op, arguments, operands, results, digest)
           : follow_fixed(op, arguments, operands, results, digest);
}

bool RowTracker::observe_composite(Stack& stack, dispatch::Proceed proceed) {
  const Tensors operands = graph::operands_of(stack);
  const RowNote note = find(operands[0]).note;
  if (((note.kind != Kind::rows || note.dim != 0) && note.kind != Kind::unlocated) ||
      std::any_of(operands.begin() + 1, operands.end(),
                  std::bind_front(&RowTracker::follows, this)))
    return false;
  is_in_composite_ = true;
  const auto stop = c10::make_scope_exit([this] { is_in_composite_ = false; });
  proceed();
  assign(stack[0].toTensor(), note);
  return true;
}

// Its sizes and indices may be meant for the whole batch.
void RowTracker::observe_view(const Operator& op, const Stack& stack, dispatch::Proceed proceed) {
  const RowNote note = find(stack[0].toTensor()).note;
  const bool has_rows = follows_rows(note.kind);
  run_.may_count |=
      ((has_rows || !is_one_of(op, {"expand"})) && mentions_rows(op, stack, run_.rows)) ||
      (is_located(note.kind) && indexes_dim(op, stack, note.dim));
  try {
    proceed();
  } catch (const c10::Error& error) {
    if (has_rows) refuse(misfit(op, error));
    throw;
  }
}

// Before the operator runs.
void RowTracker::check_writes(const Operator& op, const Stack& arguments) {
  const auto outlives_call = [&](const at::Tensor& tensor) {
    if (find(tensor).note.kind != Kind::fixed) return false;
    const std::scoped_lock lock(registry_.mutex_);
    return !registry_.entries_.contains(memory_of(tensor));
  };
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].isGenerator()) registry_.rollback.save(arguments[i].toGenerator());
    if (!graph::writes_argument(op, i)) continue;
    for (const at::Tensor& tensor : graph::operands_of({arguments[i]})) {
      if (!outlives_call(tensor)) continue;
      refuse(op.schema().name() + " updates a buffer or another tensor that outlives the call");
      check();
      registry_.rollback.save(tensor);
      ++run_.writes;
    }
  }
  // No schema says that these are written to.
  if (const auto running = graph::running_statistics(op, arguments)) {
    registry_.rollback.save(running->mean);
    registry_.rollback.save(running->variance);
  }
}

uint64_t RowTracker::check_fixed(const Operator& op, const Stack& arguments,
                                 const Operands& operands) {
  uint64_t digest = is_one_of(op, {"arange"}) ? 0 : digest_numbers(op, arguments);
  for (const Operand& operand : operands) {
    if (follows_rows(operand.note.kind)) continue;
    const std::scoped_lock lock(registry_.mutex_);
    const at::Tensor& tensor = operand.tensor;
    if (tensor.requires_grad()) {
      registry_.weight_shapes_.insert(tensor.sizes().vec());
      if (tensor.is_view()) registry_.weight_shapes_.insert(tensor._base().sizes().vec());
    }
    // A sum of as many ones as there are rows counts them.
    if (operand.note.kind == Kind::uniform && is_one_of(op, {"count_nonzero", "sum"}))
      digest = dispatch::mix_seed(digest, tensor.numel());
    run_.reads_earlier_run |= registry_.earlier_run_.contains(memory_of(tensor));
    const auto found = registry_.entries_.find(memory_of(tensor));
    if (found == registry_.entries_.end()) {
      if (const uint64_t own = forward_ != nullptr ? forward_digest(tensor) : 0)
        digest = dispatch::mix_seed(digest, own);
      registry_.read_.insert(memory_of(tensor));
      continue;
    }
    if (found->second.follows_rows) refuse(std::string(kForeignRead));
    if (found->second.digest != 0) digest = dispatch::mix_seed(digest, found->second.digest);
  }
  return digest;
}

void RowTracker::follow_rows(const Operator& op, const Stack& arguments, const Operands& operands,
                             const Tensors& results, uint64_t digest) {
  const auto has = [&](Kind kind) { return has_kind(operands, kind); };
  if (digest != 0) run_.numbers = dispatch::mix_seed(run_.numbers, digest);
  run_.may_count |= digest != 0 || mentions_rows(op, arguments, run_.rows);
  for (const auto& [tensor, note, cause] : operands) {
    // Whether a composite copies may depend on the sizes.
    for (int64_t dim = 0; is_located(note.kind) && !is_one_of(op, {"clone"}) && dim < tensor.dim();
         ++dim)
      run_.sizes =
          dispatch::mix_seed(run_.sizes, tensor.size(dim) / (dim == note.dim ? note.count : 1));
  }
  if (!has(Kind::mixed) &&
      (follow_selection(op, arguments, operands, results) ||
       (!has(Kind::unlocated) && follow_rule(op, arguments, operands, results)))) {
    return;
  }
  const auto mixed =
      std::ranges::find(operands, Kind::mixed, [](const Operand& each) { return each.note.kind; });
  const Kind kind = has(Kind::unlocated) && mixed == operands.end() ? Kind::unlocated : Kind::mixed;
  for (const at::Tensor& result : results) {
    // The operators inside a library's own have been followed.
    if (!result.defined() || (!dispatch::is_aten(op) && follows_rows(find(result).note.kind)))
      continue;
    assign(result, {.kind = kind}, mixed != operands.end() ? mixed->cause : mixes(op));
  }
}

// As for a class token, and for a recurrent layer's first state.
bool RowTracker::makes_uniform_rows(const Operator& op, const Stack& arguments,
                                    const Operands& operands) const {
  if (is_one_of(op, {"repeat"})) {
    const std::vector<int64_t> repeats = arguments[1].toIntVector();
    const c10::IntArrayRef sizes = operands[0].tensor.sizes();
    return registry_.parameters_.contains(memory_of(operands[0].tensor)) &&
           std::equal(sizes.rbegin(), sizes.rend(), repeats.rbegin(),
                      [](int64_t size, int64_t times) { return size == 1 || times == 1; });
  }
  if (!is_one_of(op, {"addmm", "mm"}) || op.schema().is_mutable()) return false;
  const Operand& rows = operands[operands.size() - 2];
  return rows.note.kind == Kind::uniform && std::ranges::all_of(operands, [&](const Operand& each) {
           return &each == &rows || registry_.parameters_.contains(memory_of(each.tensor));
         });
}

void RowTracker::follow_fixed(const Operator& op, const Stack& arguments, const Operands& operands,
                              const Tensors& results, uint64_t digest) {
  const auto is = [](Kind kind) {
    return [kind](const Operand& each) { return each.note.kind == kind; };
  };
  Kind kind = Kind::fixed;
  // A layer's own generator may start anew for each micro-batch.
  const bool has_generator = std::ranges::any_of(arguments, &c10::IValue::isGenerator);
  if (has_generator) {
    refuse(op.schema().name() + " draws from a generator of the layer's own");
  } else if (dispatch::is_random(op, arguments) || std::ranges::any_of(operands, is(Kind::noise))) {
    kind = Kind::noise;
  } else if (is_one_of(op, {"arange"}) && op.schema().overload_name().empty()) {
    kind = Kind::positions;
  } else if (is_one_of(op, {"empty", "empty_strided", "full", "ones", "scalar_tensor", "zeros"}) ||
             (graph::ignores_contents(op, 0) && operands.size() == 1) ||
             (op.hasTag(at::Tag::pointwise) && std::ranges::all_of(operands, is(Kind::uniform))) ||
             makes_uniform_rows(op, arguments, operands)) {
    kind = Kind::uniform;
  }
  for (const at::Tensor& result : results) {
    if (!result.defined()) continue;
    assign(result, {.kind = kind});
    const std::scoped_lock lock(registry_.mutex_);
    registry_.entries_.insert_or_assign(
        memory_of(result),
        RowRegistry::Entry{.storage = result.storage().getWeakStorageImpl(), .digest = digest});
  }
}

// By a mask of the rows, or by the places that one gives. The selected rows are then the rows.
bool RowTracker::follow_selection(const Operator& op, const Stack& arguments,
                                  const Operands& operands, const Tensors& results) {
  const Operand& self = operands[0];
  if (is_one_of(op, {"nonzero"})) {
    run_.selects = true;
    run_.selects_nothing |= results[0].numel() == 0;
    assign(results[0], rows_along(results[0], 0, Kind::indices));
    return true;
  }
  if (op.schema().name().starts_with("aten::new_")) {
    assign(results[0], {.kind = Kind::uniform});
    return true;
  }
  const bool reads = is_one_of(op, {"index", "index_select", "masked_select"});
  if (!reads &&
      !is_one_of(op, {"index_put", "index_put_", "_index_put_impl_", "index_add", "index_add_",
                      "index_copy", "index_copy_", "masked_scatter", "masked_scatter_"})) {
    return false;
  }
  const int64_t dim = indexed_dim(arguments[1], self.tensor.dim());
  if (operands.size() < 2) return false;
  const Operand& index = operands[1];
  const bool is_mask =
      index.tensor.element_size() == 1 && index.note.kind == Kind::rows && index.note.dim == 0;
  const bool is_each_row = index.note.kind == Kind::positions && is_located(self.note.kind) &&
                           index.tensor.sizes() == c10::IntArrayRef{self.tensor.size(dim)};
  if (!is_mask && !is_each_row && index.note.kind != Kind::indices &&
      index.note.kind != Kind::unlocated)
    return false;
  // Another index, or the values to scatter, would go with the rows in their order.
  const auto goes_by_place = [&](const Operand& each) {
    if (is_one_of(op, {"masked_scatter", "masked_scatter_"}))
      return !follows_rows(each.note.kind) ||
             !fills_exactly(self.tensor, index.tensor, each.tensor);
    return each.note.kind == Kind::positions ||
           (each.note.kind == Kind::fixed && each.tensor.numel() > 1 &&
            !each.tensor.is_floating_point());
  };
  if (std::any_of(operands.begin() + 2, operands.end(), goes_by_place)) return false;
  if (is_located(self.note.kind) ? self.note.dim != dim : self.note.kind == Kind::fixed)
    return false;
  run_.selects |= !is_each_row;
  run_.selects_nothing |= results[0].numel() == 0;
  if (reads ? is_each_row : follows_rows(self.note.kind)) {
    assign(results[0], self.note);
  } else if (reads) {
    assign(results[0], rows_along(results[0], dim));
  } else {
    const int64_t size = results[0].size(dim);
    const bool has_all = run_.rows > 1 && size % run_.rows == 0;
    assign(
        results[0],
        has_all
            ? RowNote{.kind = Kind::rows, .dim = dim, .inner = size / run_.rows, .count = run_.rows}
            : rows_along(results[0], dim));
  }
  return true;
}

bool RowTracker::follow_rule(const Operator& op, const Stack& arguments, const Operands& operands,
                             const Tensors& results) {
  const auto found = recipe_for(op, arguments);
  if (!*found) return false;
  const shard::Recipe& recipe = **found;
  const auto first = std::ranges::find_if(
      operands, [](const Operand& each) { return is_located(each.note.kind); });
  const RowNote& rows = first->note;
  const shard::Labels& labels = recipe.operands[first - operands.begin()];
  if (rows.dim >= std::ssize(labels)) return false;
  const shard::Axis axis{.starts = {0, rows.count}};
  const auto splits =
      shard::splits_from(recipe, labels[rows.dim], {.axis = &axis, .inner = rows.inner});
  const auto note_for = [&](const shard::Labels& term) {
    for (int64_t dim = 0; dim < std::ssize(term); ++dim) {
      if (const auto split = splits.find(term[dim]); split != splits.end())
        return RowNote{
            .kind = Kind::rows, .dim = dim, .inner = split->second.inner, .count = rows.count};
    }
    return RowNote{.kind = Kind::mixed};
  };
  for (size_t i = 0; i < operands.size(); ++i) {
    const RowNote wanted = note_for(recipe.operands[i]);
    const RowNote& actual = operands[i].note;
    if (actual.kind == Kind::indices) return false;  // they count from the micro-batch's first row
    const bool has_rows = wanted.kind == Kind::rows && operands[i].tensor.stride(wanted.dim) != 0;
    if (actual.kind == Kind::rows && (!has_rows || actual.dim != wanted.dim ||
                                      actual.inner * actual.count != wanted.inner * wanted.count))
      return false;
    if (has_rows ? actual.kind == Kind::fixed || actual.kind == Kind::positions
                 : actual.kind == Kind::noise)
      return false;
  }
  for (size_t i = 0; i < results.size(); ++i) {
    if (!results[i].defined() || i >= recipe.results.size() ||
        recipe.results[i] == shard::kAuxiliary)
      continue;
    assign(results[i], note_for(recipe.results[i]), mixes(op));
  }
  return true;
}

bool RowTracker::follows(const at::Tensor& tensor) {
  return dispatch::is_plain(tensor) && follows_rows(find(tensor).note.kind);
}

RowNote RowTracker::note_of(const at::Tensor& tensor) {
  calls_.add_output(tensor);
  if (!dispatch::is_plain(tensor)) return {.kind = Kind::unlocated};
  const Operand found = find(tensor);
  if (found.note.kind == Kind::mixed) refuse(found.cause);
  note_shape(found);
  return found.note;
}

void RowTracker::note_outputs(const Tensors& outputs) {
  for (const at::Tensor& output : registry_.allows_mixing() ? outputs : Tensors())
    run_.outputs += runtime::checksum_of(output);
}

void RowTracker::check() const {
  if (!cause_.empty() && !allows_mixing()) refuse_mixing(cause_);
}

// numpy() calls no operator, but leaves a storage that cannot be resized.
void RowTracker::check_raw_memory() {
  for (const auto& [memory, region] : regions_) {
    if (follows_rows(region.kind) && region.was_resizable &&
        !region.storage._unsafe_get_target()->resizable())
      refuse("NumPy reads the rows, and so may mix them");
  }
}

void RowTracker::finish() {
  check_raw_memory();
  check();
  run_.calls = calls_.value();
  registry_.compare_forward(stage_, run_);
}

}  // namespace headrace::pipeline
