#include "headrace/shard/execution.h"

#include <ATen/Dispatch.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "headrace/dispatch/tensor_type.h"

namespace headrace::shard {
namespace {

using layout::Reduction;

struct Input {
  size_t argument = 0;
  std::optional<size_t> item;
  SpecPointer spec;  // dense, in the layout that the operator needs
  bool moves = false;
  bool is_written = false;
  bool is_unread = false;
  bool may_resize = false;
  bool may_have_gaps = false;
  std::optional<Sizes> stand_in;  // its shape, if the shard is empty
};

struct Output {
  Layout layout;
  Order order;
  SpecPointer spec;  // null if a size is unknown
};

struct Written {
  at::Tensor tensor;
  at::Tensor copy;  // which the operator got in its place, if any
  const Input* input;
};

// What leaves a reduction as it is.
c10::Scalar unit_of(Reduction reduction, c10::ScalarType dtype) {
  if (reduction == Reduction::product) return 1;
  if (reduction != Reduction::minimum && reduction != Reduction::maximum) return 0;
  const bool is_least = reduction == Reduction::maximum;
  if (dtype == c10::kBool) return !is_least;
  if (!c10::isIntegralType(dtype, false)) {
    return (is_least ? -1 : 1) * std::numeric_limits<double>::infinity();
  }
  return AT_DISPATCH_INTEGRAL_TYPES(dtype, "unit_of", [&] {
    using Limits = std::numeric_limits<scalar_t>;
    return c10::Scalar(is_least ? Limits::lowest() : Limits::max());
  });
}

bool is_unknown(const layout::Division& division) {
  return division[0].size == layout::kUnknownSize;
}

class Execution {
 public:
  Execution(const ShardedCall& call, const Recipe& recipe, const layout::Solution& solution)
      : kernel_(recipe.kernel),
        multiples_(recipe.multiples),
        has_addends_(!recipe.addends.empty()) {
    const bool writes = std::ranges::any_of(call.slots(), &Slot::is_written);
    for (const auto& [label, division] : solution.labels) {
      const auto ranges = layout::ranges_of(division, call.grid->coordinate());
      layout::Range& range = ranges_[label];
      range = {ranges.empty() ? layout::size_of(division) : ranges[0].start,
               layout::local_size(division, call.grid->coordinate())};
      if (range.length > 0 || range.start == 0 || recipe.accepts_anything || writes) continue;
      range.length = 1;
      is_idle_ = true;
    }
    for (size_t i = 0; i < call.slots().size(); ++i) {
      if (call.slots()[i].spec) add_input(call, recipe, i, *solution.operands[i]);
    }
    for (const Layout& layout : solution.results) {
      const size_t index = outputs_.size();
      const bool has_order =
          index < recipe.orders.size() && recipe.orders[index].size() == layout.dims.size();
      Output& output = outputs_.emplace_back(
          layout, has_order ? recipe.orders[index] : layout::row_major(layout.dims.size()));
      if (std::ranges::any_of(layout.dims, is_unknown)) continue;
      output.spec = call.grid->dense_spec(layout, output.order);
    }
    for (const auto& [name, labels] : recipe.size_arguments) add_sizes(call, name, labels);
    find_returned_arguments(call.op.schema());
  }

  void operator()(const Invocation& call) const {
    c10::SmallVector<Written, 1> written;
    c10::SmallVector<c10::IValue, 1> returned;
    for (const auto& [index, argument] : returned_) returned.push_back(call.stack[argument]);
    for (const size_t list : lists_) call.stack[list] = call.stack[list].toList().copy();
    for (const Input& input : inputs_) {
      c10::IValue& argument = call.stack[input.argument];
      if (input.item) {
        const c10::List<c10::IValue> list = argument.toList();
        list.set(*input.item, local_of(list.get(*input.item).toTensor(), input, call, written));
      } else {
        argument = local_of(argument.toTensor(), input, call, written);
      }
    }
    for (const auto& [argument, value] : sizes_) call.stack[argument] = value;
    kernel_ ? kernel_(LocalCall{call, ranges_}) : call.op.callBoxed(call.stack);
    for (const Written& each : written) write_back(each, call);
    wrap_results(call, returned);
  }

 private:
  [[nodiscard]] int64_t local_size(char label) const {
    const auto multiple = std::ranges::find(multiples_, label, &layout::Multiple::label);
    if (multiple == multiples_.end()) return ranges_.at(label).length;
    return multiple->outer * ranges_.at(multiple->base).length * multiple->inner;
  }

  void add_input(const ShardedCall& call, const Recipe& recipe, size_t operand,
                 const Layout& needed) {
    const Slot& slot = call.slots()[operand];
    Input input{.argument = slot.argument,
                .item = slot.item,
                .spec = call.grid->dense_spec(needed, slot.spec->order),
                .moves = needed != slot.spec->layout,
                .is_written = slot.is_written,
                .is_unread = std::ranges::count(recipe.unread, operand) > 0,
                .may_resize = call.op.schema().arguments()[slot.argument].is_out(),
                .may_have_gaps = recipe.accepts_anything || slot.is_written};
    Sizes sizes = input.spec->local_sizes;
    for (size_t dim = 0; is_idle_ && dim < sizes.size(); ++dim) {
      if (sizes[dim] != 0 || slot.spec->sizes[dim] == 0) continue;
      sizes[dim] = local_size(recipe.operands[operand][dim]);
      input.stand_in = sizes;
    }
    if (slot.item && (lists_.empty() || lists_.back() != slot.argument)) {
      lists_.push_back(slot.argument);
    }
    inputs_.push_back(std::move(input));
  }

  void add_sizes(const ShardedCall& call, const std::string& name, const Labels& labels) {
    if (!call.has(name)) return;
    const c10::IValue& given = call[name];
    Sizes sizes = given.isInt() ? Sizes{given.toInt()} : given.toIntVector();
    for (size_t dim = 0; dim < std::min(sizes.size(), labels.size()); ++dim) {
      if (labels[dim] != kWhole) sizes[dim] = local_size(labels[dim]);
    }
    sizes_.emplace_back(&given - call.stack.data(),
                        given.isInt() ? c10::IValue(sizes[0]) : c10::IValue(sizes));
  }

  void find_returned_arguments(const c10::FunctionSchema& schema) {
    for (size_t index = 0; index < schema.returns().size(); ++index) {
      const c10::AliasInfo* alias = schema.returns()[index].alias_info();
      for (size_t i = 0; alias != nullptr && alias->isWrite() && i < schema.arguments().size();
           ++i) {
        const c10::AliasInfo* other = schema.arguments()[i].alias_info();
        if (other != nullptr && *other == *alias) returned_.emplace_back(index, i);
      }
    }
  }

  static at::Tensor blank(const at::Tensor& tensor, const Spec& spec) {
    const LocalShard* local_shard = LocalShard::of(tensor);
    return (local_shard != nullptr ? local_shard->memory() : tensor)
        .new_empty_strided(spec.local_sizes, spec.local_strides, tensor.options());
  }

  static at::Tensor local_of(const at::Tensor& tensor, const Input& input, const Invocation& call,
                             c10::SmallVectorImpl<Written>& written) {
    const LocalShard* local_shard = LocalShard::of(tensor);
    const at::Tensor& own = local_shard != nullptr ? local_shard->stored() : tensor;
    const bool is_direct =
        !input.moves && own.defined() && (!input.may_resize || local_shard == nullptr);
    at::Tensor local = own;
    if (!is_direct) {
      local = input.is_unread ? blank(tensor, *input.spec)
                              : read_as(tensor, *call.grid, input.spec->layout);
      // A shard that was cut from a dense tensor has gaps, which some kernels would not notice.
      if (!input.may_have_gaps) local = densely(std::move(local), *input.spec);
    }
    if (input.is_written) {
      if (!is_direct && !input.is_unread) local = dense_copy(local, *input.spec);
      if (local_shard != nullptr)
        written.push_back({tensor, is_direct ? at::Tensor() : local, &input});
    }
    return input.stand_in ? local.new_zeros(*input.stand_in) : local;
  }

  static void write_back(const Written& written, const Invocation& call) {
    const LocalShard& local_shard = *LocalShard::of(written.tensor);
    if (!written.copy.defined()) {
      local_shard.note_write();
    } else if (written.copy.sizes() == c10::IntArrayRef(written.input->spec->local_sizes)) {
      local_shard.write(written.copy, written.input->spec->layout);
    } else {
      dispatch::take_over(written.tensor, replicated(written.copy, call));
    }
  }

  static at::Tensor replicated(const at::Tensor& whole, const Invocation& call) {
    if (!dispatch::is_plain(whole)) return whole;
    SpecPointer spec = call.grid->dense_spec(Layout::replicated(whole.sizes().vec()),
                                             layout::order_of(whole.sizes(), whole.strides()));
    at::Tensor local = densely(whole, *spec);
    return LocalShard::wrap(call.grid, std::move(spec), std::move(local));
  }

  static SpecPointer completed_spec(const Output& output, const at::Tensor& local, Grid& grid) {
    Layout layout = output.layout;
    for (int64_t dim = 0; dim < std::min(std::ssize(layout.dims), local.dim()); ++dim) {
      if (is_unknown(layout.dims[dim])) layout.dims[dim] = layout::undivided(local.size(dim));
    }
    return grid.dense_spec(layout, output.order);
  }

  [[nodiscard]] at::Tensor wrap(at::Tensor local, size_t index, const Invocation& call) const {
    if (!local.defined()) return local;
    if (index >= outputs_.size()) return replicated(local, call);
    const Output& output = outputs_[index];
    SpecPointer spec = output.spec ? output.spec : completed_spec(output, local, *call.grid);
    // A product of stand-ins is zero, but the rank may still hold a term of the addend.
    const bool is_kept = has_addends_ && local.sizes() == c10::IntArrayRef(spec->local_sizes);
    if (is_idle_ && !is_kept && local.dim() == std::ssize(spec->sizes)) {
      local =
          local.new_full(spec->local_sizes, unit_of(spec->layout.reduction, local.scalar_type()));
    }
    if (local.sizes() != c10::IntArrayRef(spec->local_sizes)) {
      fail(call.op.operator_name(), ": its rule makes result ", index, ' ',
           describe(spec->layout, call.grid->shape()), " with a shard of [",
           join(spec->local_sizes), "], but it returned ", local.sizes(), ". Correct the rule.");
    }
    local = densely(std::move(local), *spec);
    return LocalShard::wrap(call.grid, std::move(spec), std::move(local));
  }

  void wrap_results(const Invocation& call, c10::SmallVectorImpl<c10::IValue>& returned) const {
    size_t next = 0;
    for (size_t index = 0, given = 0; index < call.stack.size(); ++index) {
      c10::IValue& result = call.stack[index];
      if (given < returned_.size() && returned_[given].first == index) {
        result = std::move(returned[given++]);
        ++next;
      } else if (result.isTensor()) {
        result = wrap(std::move(result).toTensor(), next++, call);
      } else if (result.isTensorList()) {
        std::vector<at::Tensor> tensors = result.toTensorVector();
        for (at::Tensor& tensor : tensors) tensor = wrap(tensor, next++, call);
        result = std::move(tensors);
      }
    }
  }

  std::function<void(const LocalCall&)> kernel_;
  std::vector<layout::Multiple> multiples_;
  bool has_addends_;
  std::map<char, layout::Range> ranges_;
  bool is_idle_ = false;  // its share of the work is empty, and it runs on stand-ins of size 1
  std::vector<Input> inputs_;
  std::vector<size_t> lists_;
  std::vector<std::pair<size_t, c10::IValue>> sizes_;
  std::vector<Output> outputs_;
  std::vector<std::pair<size_t, size_t>> returned_;  // results that are arguments
};

}  // namespace

Plan plan_execution(const ShardedCall& call, const Recipe& recipe,
                    const layout::Solution& solution) {
  return Execution(call, recipe, solution);
}

}  // namespace headrace::shard
