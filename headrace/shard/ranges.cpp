#include "headrace/shard/ranges.h"

#include <c10/core/WrapDimMinimal.h>

#include <algorithm>
#include <utility>

#include "headrace/dispatch/sharded.h"
#include "headrace/graph/traits.h"

namespace headrace::shard {
namespace {

using graph::is_one_of;
using graph::Node;
using graph::Ref;
using Kind = RowLayout::Kind;
using Form = Use::Form;
using Counts = std::vector<int64_t>;

// The indices of a dimension that the gradient of a `slice` or a `select` is put at.
struct Slice {
  int64_t dim = 0;
  int64_t size = 0;  // of that dimension
  int64_t start = 0;
  int64_t count = 1;
  int64_t step = 1;

  static std::optional<Slice> of(const Node& node) {
    if (!is_one_of(node.op, {"select_backward", "slice_backward"}) || node.op.schema().is_mutable())
      return std::nullopt;
    const auto number = [&](const char* name) { return node.argument(name)->constant.toInt(); };
    const Sizes sizes = node.argument("input_sizes")->constant.toIntVector();
    const int64_t dim = c10::maybe_wrap_dim(number("dim"), std::ssize(sizes));
    const bool selects = node.argument("index") != nullptr;
    const int64_t start = number(selects ? "index" : "start");
    return {{.dim = dim,
             .size = sizes[dim],
             .start = std::clamp<int64_t>(start < 0 ? start + sizes[dim] : start, 0, sizes[dim]),
             .count = selects ? 1 : node.operand(0)->type.sizes[dim],
             .step = selects ? 1 : number("step")}};
  }

  [[nodiscard]] Counts counts_in(Split rows) const {
    Counts counts(rows.axis->parts());
    for (size_t part = 0; part < counts.size(); ++part)
      counts[part] = before(rows.start(part + 1)) - before(rows.start(part));
    return counts;
  }
  [[nodiscard]] int64_t before(int64_t index) const {
    return count_before(index - start, step, count);
  }

  void localize(Node& node, Split rows, size_t part) const {
    const auto set = [&](const char* name, c10::IValue value) {
      const std::optional<int> index = node.op.schema().argumentIndexWithName(name);
      if (index) node.arguments[*index].constant = std::move(value);
    };
    const int64_t skipped = before(rows.start(part));
    const int64_t own = before(rows.start(part + 1)) - skipped;
    const int64_t first = own > 0 ? start + (skipped * step) - rows.start(part) : 0;
    set("index", first);
    set("start", first);
    set("end", first + (own * step));
  }
};

class RangeSolver {
 public:
  RangeSolver(Solver& solver, NodeId id, RowLayouts& state)
      : graph_(solver.graph),
        axes_(solver.axes),
        id_(id),
        node_(graph_.nodes[id]),
        refs_(refs_of(node_)),
        state_(state) {}

  std::optional<Solution> run() {
    if (node_.random || node_.has_effect) return std::nullopt;
    const std::optional<size_t> owner = common_owner();
    if (const std::optional<Slice> slice = Slice::of(node_)) {
      if (std::optional<Solution> solution = put_among_zeros(*slice, owner)) return solution;
    }
    if (owner) return run_alone(*owner);
    const bool joins = is_one_of(node_.op, {"cat", "stack"}) && !node_.op.schema().is_mutable();
    return joins ? join() : std::nullopt;
  }

 private:
  [[nodiscard]] RowLayout layout_of(const Ref& ref) const {
    return ref.value == graph::kBlank ? RowLayout() : state_.layouts[ref.value];
  }

  [[nodiscard]] std::optional<size_t> owner_of(const Ref& ref) const {
    const RowLayout layout = layout_of(ref);
    if (layout.kind != Kind::split) return layout.owner;
    return layout.can_be_joined() ? part_holding(ref.type, layout.split) : std::nullopt;
  }

  // A selection that happens to lie in one micro-batch stays split, like the rows it goes back to.
  [[nodiscard]] std::optional<size_t> common_owner() const {
    std::optional<size_t> owner;
    bool takes_part = false;
    for (const Ref* ref : refs_) {
      const RowLayout layout = layout_of(*ref);
      if (layout.kind == Kind::whole) continue;
      const std::optional<size_t> own = owner_of(*ref);
      if (!own || (owner && own != owner)) return std::nullopt;
      owner = own;
      takes_part |= layout.owner || layout.split.axis->count(*own) < layout.split.axis->total();
    }
    return takes_part ? owner : std::nullopt;
  }

  [[nodiscard]] Use use_of(const Ref& ref) const {
    const RowLayout layout = layout_of(ref);
    if (layout.kind == Kind::split) return {.form = Form::split, .buffer = layout.split};
    return {.form = layout.owner ? Form::local : Form::whole};
  }

  // How a dimension of that size is split if it holds the rows, outermost.
  [[nodiscard]] Split rows_in(int64_t size) const {
    const Split& rows = state_.rows;
    if (size == 0 || size % rows.period() != 0) return {};
    return {.axis = rows.axis, .inner = size / rows.axis->total()};
  }

  [[nodiscard]] RowLayout split_along(const TensorType& type, int64_t dim, Split split) const {
    return {.kind = Kind::split,
            .split = buffer_split(type, type, {.dim = dim, .split = split}, axes_)};
  }

  // Of a whole buffer of which the owner writes its own rows.
  [[nodiscard]] Split rows_around(const Ref& written, size_t owner) const {
    const TensorType& type = graph_.type(written.value);
    for (int64_t dim = 0; dim < type.dim(); ++dim) {
      const Split rows = rows_in(type.sizes[dim]);
      const Split split = rows ? split_along(type, dim, rows).split : Split();
      if (split && type.sizes[dim] == state_.rows.period() &&
          part_holding(written.type, split) == owner)
        return split;
    }
    return {};
  }

  // A write to one micro-batch's rows leaves its buffer split.
  std::optional<RowLayout> written_layout(const Ref& ref, size_t owner, Use& use) {
    if (use.form == Form::whole && ref.value != graph::kBlank) {
      if (const Split rows = rows_around(ref, owner)) use = {.form = Form::split, .buffer = rows};
    }
    if (use.form != Form::split) return std::nullopt;
    return RowLayout{.kind = Kind::split, .split = use.buffer};
  }

  Solution run_alone(size_t owner) {
    const RowLayout owned{.kind = Kind::pending, .owner = owner};
    Solution solution{.owner = owner};
    for (const ValueId result : node_.results) {
      if (result == graph::kBlank) continue;
      solution.outputs.push_back(owned);
      if (!node_.backward) state_.sizes_within_rows.insert(graph_.type(result).numel());
    }
    for (const graph::Argument& argument : node_.arguments) {
      for (const Ref& ref : argument.refs) {
        Use& use = solution.uses.emplace_back(use_of(ref));
        if (use.form == Form::split && !node_.backward)
          state_.sizes_within_rows.insert(graph_.type(ref.value).numel() / state_.rows.period());
        if (argument.updates.empty()) continue;
        solution.outputs.push_back(written_layout(ref, owner, use).value_or(owned));
      }
    }
    solution.outputs.resize(node_.outputs().size());
    return solution;
  }

  // Nothing says so, and a wrong guess costs only a barrier. The gradient of `x[i, j]` is that of
  // two selections in a row.
  [[nodiscard]] bool puts_back_rows(const Slice& slice, size_t owner) const {
    if (state_.sizes_within_rows.contains(graph_.type(node_.results[0]).numel())) return false;
    for (auto next = static_cast<size_t>(id_) + 1; next < graph_.nodes.size(); ++next) {
      const std::optional<Slice> outer = Slice::of(graph_.nodes[next]);
      if (!outer || graph_.nodes[next].operand(0)->value != graph_.nodes[next - 1].results[0])
        break;
      if (outer->size == state_.rows.period() && outer->count < outer->size &&
          outer->counts_in(state_.rows)[owner] == outer->count)
        return false;
    }
    return slice.counts_in(rows_in(slice.size))[owner] == slice.count;
  }

  std::optional<Solution> put_among_zeros(const Slice& slice, std::optional<size_t> owner) {
    const Ref& gradient = *refs_[0];
    const Split rows = rows_in(slice.size);
    if (!rows || slice.count == slice.size) return std::nullopt;
    Use use = use_of(gradient);
    if (owner) {
      if (!puts_back_rows(slice, *owner)) return std::nullopt;
    } else {
      if (use.form != Form::split || !layout_of(gradient).can_be_joined()) return std::nullopt;
      use.dim = split_dim(gradient.type, use.buffer, axes_);
      if (node_.argument("index") != nullptr || use.dim.dim != slice.dim ||
          use.dim.split != axes_.of_counts(slice.counts_in(rows)))
        return std::nullopt;
    }
    const RowLayout result = split_along(graph_.type(node_.results[0]), slice.dim, rows);
    if (!result.split) return std::nullopt;
    return {
        {.uses = {use},
         .outputs = {result},
         .sizes = {{.argument = 1, .position = static_cast<size_t>(slice.dim), .split = rows}},
         .owner = owner,
         .localize = [slice, rows](Node& node, size_t part) { slice.localize(node, rows, part); }}};
  }

  // What each micro-batch has of an operand of a `cat` or a `stack`. Empty if it cannot be told. A
  // whole one, such as the zeros for a row that has no gradient, goes with the rows at its place.
  Counts share_of(const Ref& ref, const Slice& place, bool stacks, Use& use) const {
    Counts counts(state_.rows.axis->parts());
    if (const std::optional<size_t> owner = owner_of(ref)) {
      counts[*owner] = place.count;
      return counts;
    }
    const RowLayout layout = layout_of(ref);
    if (layout.kind == Kind::whole && rows_in(place.size)) {
      counts = place.counts_in(rows_in(place.size));
      return std::ranges::max(counts) == place.count ? counts : Counts();
    }
    if (stacks || layout.kind != Kind::split || !layout.can_be_joined()) return {};
    use.dim = split_dim(ref.type, layout.split, axes_);
    if (use.dim.dim != place.dim || use.dim.split.period() != place.count) return {};
    for (size_t part = 0; part < counts.size(); ++part)
      counts[part] = use.dim.split.local(place.count, part);
    return counts;
  }

  // Parts of the rows, in their order.
  std::optional<Solution> join() {
    const TensorType& type = graph_.type(node_.results[0]);
    if (type.numel() == 0) return std::nullopt;
    const bool stacks = node_.name() == "aten::stack";
    Slice place{.dim = c10::maybe_wrap_dim(node_.argument("dim")->constant.toInt(), type.dim())};
    place.size = type.sizes[place.dim];
    Solution solution;
    std::vector<Counts> shares;
    Counts total(state_.rows.axis->parts());
    size_t reached = 0;
    for (const Ref* ref : refs_) {
      if (ref->type.numel() == 0 || ref->type.dtype != type.dtype) return std::nullopt;
      place.count = stacks ? 1 : ref->type.sizes[place.dim];
      const Counts& share = shares.emplace_back(
          share_of(*ref, place, stacks, solution.uses.emplace_back(use_of(*ref))));
      if (share.empty()) return std::nullopt;
      for (size_t part = 0; part < total.size(); ++part) {
        if (share[part] > 0 && part < std::exchange(reached, part)) return std::nullopt;
        total[part] += share[part];
      }
      place.start += place.count;
    }
    solution.outputs = {split_along(type, place.dim, axes_.of_counts(total))};
    if (!solution.outputs[0].split) return std::nullopt;
    solution.localize = [shares](Node& node, size_t part) {
      graph::Argument& operands = node.arguments[0];
      graph::Refs own;
      for (size_t i = 0; i < shares.size(); ++i) {
        if (shares[i][part] > 0) own.push_back(operands.refs[i]);
      }
      operands = {.constant = graph::Tensors(own.size(), graph::placeholder()), .refs = own};
    };
    return solution;
  }

  const graph::Graph& graph_;
  Axes& axes_;
  NodeId id_;
  const Node& node_;
  c10::SmallVector<const Ref*, 4> refs_;
  RowLayouts& state_;
};

}  // namespace

std::optional<Solution> solve_for_ranges(Solver& solver, NodeId id, RowLayouts& state) {
  return RangeSolver(solver, id, state).run();
}

}  // namespace headrace::shard
