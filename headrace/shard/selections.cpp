#include "headrace/shard/selections.h"

#include <c10/core/WrapDimMinimal.h>

#include <algorithm>
#include <utility>

#include "headrace/graph/traits.h"

namespace headrace::shard {
namespace {

using graph::is_one_of;
using graph::Ref;
using Kind = RowLayout::Kind;
using Counts = std::vector<int64_t>;

// The dimension that is selected from, and the one of what is selected.
constexpr char kRows = 'R';
constexpr char kSelected = 'S';

// Of the mask's true elements, by micro-batch.
Counts count_selected(const at::Tensor& mask, Split rows) {
  Counts counts;
  for (size_t part = 0; part < rows.axis->parts(); ++part)
    counts.push_back(
        part_of(mask, {.dim = 0, .split = rows}, part).count_nonzero().item<int64_t>());
  return counts;
}

// Of the slices of `index` along `dim`, by the micro-batch that they point into. Empty unless each
// points into one, and they are in order.
Counts count_indexed(const at::Tensor& index, int64_t dim, Split rows) {
  const at::Tensor slices = index.movedim(dim, 0).reshape({index.size(dim), -1}).to(c10::kLong);
  const at::Tensor least = slices.amin(1).cpu();
  const at::Tensor most = slices.amax(1).cpu();
  Counts counts(rows.axis->parts());
  size_t part = 0;
  for (int64_t i = 0; i < index.size(dim); ++i) {
    const int64_t first = least.const_data_ptr<int64_t>()[i];
    while (part + 1 < counts.size() && first >= rows.start(part + 1)) ++part;
    if (first < rows.start(part) || most.const_data_ptr<int64_t>()[i] >= rows.start(part + 1))
      return {};
    ++counts[part];
  }
  return counts;
}

class Selector {
 public:
  Selector(Solver& solver, const Question& question, RowLayouts& state)
      : solver_(solver),
        question_(question),
        state_(state),
        node_(solver.graph.nodes[question.id]),
        refs_(refs_of(node_)) {}

  std::optional<Labelling> run() {
    const dispatch::Operator& op = node_.op;
    if (refs_.empty()) return std::nullopt;
    if (is_one_of(op, {"index", "_unsafe_index", "index_put", "index_put_", "_index_put_impl_"}))
      return by_indices();
    if (is_one_of(op, {"index_select", "index_add", "index_add_", "index_copy", "index_copy_"}))
      return by_slices();
    if (is_one_of(op, {"gather", "scatter_add", "scatter_add_"})) return by_elements();
    if (is_one_of(op, {"masked_select", "masked_scatter", "masked_scatter_",
                       "masked_scatter_backward"})) {
      return by_whole_mask();
    }
    if (is_one_of(op, {"sort"})) return sort();
    if (is_one_of(op, {"floor_divide", "div"})) return divide_indices();
    if (is_one_of(op, {"histc"})) return count_groups();
    if (is_one_of(op, {"cumsum", "_to_copy"})) return follow_groups();
    const bool is_grouped =
        is_one_of(op, {"_grouped_mm"}) || node_.name() == "headrace::grouped_mm";
    return is_grouped ? multiply_groups() : std::nullopt;
  }

 private:
  [[nodiscard]] RowLayout layout_of(size_t operand) const {
    const ValueId value = refs_[operand]->value;
    return value == graph::kBlank ? RowLayout() : state_.layouts[value];
  }
  [[nodiscard]] SplitDim given(size_t operand) const {
    return operand < question_.operands.size() ? question_.operands[operand] : SplitDim();
  }
  [[nodiscard]] SplitDim wanted() const {
    return question_.outputs.empty() ? SplitDim() : question_.outputs[0];
  }
  [[nodiscard]] bool is_known(size_t operand) const {
    return refs_[operand]->value != graph::kBlank && !state_.is_late[refs_[operand]->value];
  }
  [[nodiscard]] Sizes sizes(size_t operand) const {
    return {refs_[operand]->type.sizes.begin(), refs_[operand]->type.sizes.end()};
  }
  static Split along(const SplitDim& split, int64_t dim) {
    return split.dim == dim ? split.split : Split();
  }

  // The split that `count` finds in a known operand, and then in those of later calls.
  Split observe(const Ref& ref, const std::function<Counts(const at::Tensor&)>& count) {
    const dispatch::Bypass bypass;
    Counts counts = count(solver_.known.evaluate(ref));
    const Split split = solver_.axes.of_counts(counts);
    if (split && has_source(ref.value)) {
      state_.conditions.emplace_back([ref, count, counts](graph::Evaluator& known) {
        return count(known.evaluate(ref)) == counts;
      });
    }
    return split;
  }

  [[nodiscard]] bool has_source(ValueId value) const {
    const graph::Node* node = solver_.graph.producer(value);
    return node == nullptr || solver_.graph.values[value].varies() ||
           std::ranges::any_of(node->inputs(), [&](ValueId input) { return has_source(input); });
  }

  // How the dimension that `selector` selects from is split, where no operand shows it.
  [[nodiscard]] Split earlier_rows(size_t selector, int64_t size, bool may_guess) const {
    const auto found = state_.selected_from.find(refs_[selector]->value);
    if (found != state_.selected_from.end()) return found->second;
    const Axis* axis = state_.rows.axis;
    if (!may_guess || size % axis->total() != 0) return {};
    return {.axis = axis, .inner = size / axis->total()};
  }

  // `mask` has the rows first.
  std::optional<Labelling> by_mask(Labelling labelling, const Ref& mask, Split rows) {
    if (!rows || rows.is_sorted() || mask.type.sizes[0] != rows.period()) return std::nullopt;
    const Split selected = observe(
        mask, [rows](const at::Tensor& contents) { return count_selected(contents, rows); });
    if (!selected) return std::nullopt;
    state_.selected_from[mask.value] = rows;
    labelling.splits = {{kRows, rows}, {kSelected, selected}};
    return labelling;
  }

  // Its operands: the tensor, a mask that broadcasts to it, and perhaps a source.
  std::optional<Labelling> by_whole_mask() {
    const Sizes shape = sizes(0);
    if (shape.empty() || !is_known(1) || refs_[1]->type.dim() != std::ssize(shape) ||
        (given(0) && given(0).dim != 0)) {
      return std::nullopt;
    }
    Ref mask = *refs_[1];
    for (size_t dim = 0; dim < shape.size(); ++dim) {
      if (std::exchange(mask.type.sizes[dim], shape[dim]) != shape[dim]) mask.type.strides[dim] = 0;
    }
    const Labels rows = kRows + Labels(shape.size() - 1, kWhole);
    Labelling labelling;
    Recipe& recipe = labelling.recipe;
    recipe.operands = {rows, broadcast_labels(rows, shape, sizes(1))};
    const bool scatters = refs_.size() == 3;
    const TensorType& source = scatters ? refs_[2]->type : solver_.graph.type(node_.results[0]);
    if (source.dim() == 0 || source.numel() == 0) return std::nullopt;
    const Labels selected = kSelected + Labels(source.dim() - 1, kWhole);
    if (scatters) recipe.operands.push_back(selected);
    recipe.results = {scatters ? rows : selected};
    recipe.size_arguments = {{"sizes", selected}};
    auto result = by_mask(std::move(labelling), mask,
                          given(0) ? given(0).split : earlier_rows(1, shape[0], true));
    if (!result) return std::nullopt;
    // It takes the source's elements in order, and so must take all, and whole rows of it.
    Split& split = result->splits[kSelected];
    const int64_t row = source.numel() / source.sizes[0];
    if (split.period() != source.numel() || split.inner % row != 0) return std::nullopt;
    split.inner /= row;
    return result;
  }

  // `self[..., mask]`, to read or to write.
  std::optional<Labelling> by_index_mask(int64_t first) {
    const Sizes shape = sizes(0);
    const bool writes = node_.argument("values") != nullptr;
    if (refs_.size() != (writes ? 3 : 2) || refs_[1]->type.dim() == 0) return std::nullopt;
    const int64_t masked = refs_[1]->type.dim();
    const Labels all = layout::numbered_labels(shape.size());
    Labels self = all;
    const Labels mask = kRows + Labels(masked - 1, kWhole);
    self.replace(first, masked, mask);
    Labels selected = all;
    selected.replace(first, masked, 1, kSelected);
    Labelling labelling;
    labelling.recipe.operands = {self, mask};
    labelling.recipe.results = {writes ? self : selected};
    bool fills = writes;
    if (writes) {
      Sizes target(selected.size(), 2);  // so that a size of 1 is broadcast
      const Labels& values =
          labelling.recipe.operands.emplace_back(broadcast_labels(selected, target, sizes(2)));
      fills = values.find(kSelected) == Labels::npos;
    }
    SplitDim split = given(0) || !writes ? given(0) : wanted();
    if (split && (self[split.dim] != kRows || fills)) {
      if (split.dim >= first && split.dim < first + masked && !fills) return std::nullopt;
      labelling.recipe.operands[0] = all;
      labelling.recipe.operands[1] = all.substr(first, masked);
      if (writes) labelling.recipe.results = {all};
      labelling.splits = {{all[split.dim], split.split}};
      return labelling;
    }
    if (!is_known(1)) return std::nullopt;
    return by_mask(std::move(labelling), *refs_[1],
                   split ? split.split : earlier_rows(1, shape[first], true));
  }

  std::optional<Labelling> by_indices() {
    std::vector<int64_t> dims;  // of each index
    const c10::IValue& list = node_.argument("indices")->constant;
    for (size_t dim = 0; dim < list.toListRef().size(); ++dim) {
      const c10::IValue& item = list.toListRef()[dim];
      if (item.isTensor() && item.toTensor().defined()) dims.push_back(static_cast<int64_t>(dim));
    }
    if (dims.empty() || dims.size() >= refs_.size()) return std::nullopt;
    if (refs_[1]->type.item_bytes() == 1) return by_index_mask(dims[0]);
    const Recipe* recipe = solver_.recipe_of(question_.id);
    if (recipe == nullptr) return std::nullopt;
    const graph::Argument* accumulate = node_.argument("accumulate");
    return select(*recipe, dims, accumulate != nullptr && accumulate->constant.toBool());
  }

  std::optional<Labelling> by_slices() {
    const Recipe* plain = solver_.recipe_of(question_.id);
    if (plain == nullptr || refs_[1]->type.dim() != 1) return std::nullopt;
    Recipe recipe = *plain;
    const int64_t dim =
        c10::maybe_wrap_dim(node_.argument("dim")->constant.toInt(), refs_[0]->type.dim());
    recipe.operands[1] = "i";
    if (refs_.size() > 2) recipe.operands[2][dim] = 'i';
    return select(std::move(recipe), {dim}, node_.name().starts_with("aten::index_add"));
  }

  std::optional<Labelling> by_elements() {
    const Recipe* plain = solver_.recipe_of(question_.id);
    if (plain == nullptr || sizes(0).empty() || (refs_.size() > 2 && sizes(1) != sizes(2)))
      return std::nullopt;
    Recipe recipe = *plain;
    const int64_t dim =
        c10::maybe_wrap_dim(node_.argument("dim")->constant.toInt(), refs_[0]->type.dim());
    for (size_t i = 1; i < refs_.size(); ++i) recipe.operands[i][dim] = 'i';
    return select(std::move(recipe), {dim}, /*adds=*/false);
  }

  // Operands 1, 2... index those dimensions of operand 0. One more may hold values to write.
  std::optional<Labelling> select(Recipe recipe, const std::vector<int64_t>& dims, bool adds) {
    const bool writes = refs_.size() > dims.size() + 1 || node_.argument("values") != nullptr;
    recipe.whole.clear();
    Labelling labelling{.recipe = std::move(recipe)};
    for (size_t i = 0; i < dims.size(); ++i) {
      const size_t index = i + 1;
      Split rows = given(0) ? along(given(0), dims[i]) : layout_of(index).indexes;
      if (!rows && !given(0) && writes) {
        rows = wanted() ? along(wanted(), dims[i]) : earlier_rows(index, sizes(0)[dims[i]], false);
      }
      if (!rows || rows.period() != sizes(0)[dims[i]]) continue;
      if (!follow_index(labelling, index, rows)) return std::nullopt;
      labelling.recipe.operands[0][dims[i]] = kRows;
      labelling.splits[kRows] = rows;
      if (!writes) return labelling;
      labelling.recipe.results = {labelling.recipe.operands[0]};
      if (refs_.size() == 3 && layout_of(index).indexes) invert(labelling);
      return labelling;
    }
    if (!adds || given(0)) return std::nullopt;
    return add_to_table(std::move(labelling));
  }

  // The gradient of a table that the rows have looked up.
  std::optional<Labelling> add_to_table(Labelling labelling) {
    for (size_t operand = 1; operand < refs_.size(); ++operand) {
      if (!given(operand) || layout_of(operand).indexes) continue;
      const char label = labelling.recipe.operands[operand][given(operand).dim];
      if (label == kWhole) return std::nullopt;
      labelling.splits = {{label, given(operand).split}};
      labelling.recipe.addends = {0};
      return labelling;
    }
    return std::nullopt;
  }

  // Finds the dimension of the index along which it goes from one micro-batch's rows to the next.
  bool follow_index(Labelling& labelling, size_t index, Split rows) {
    const Labels labels = labelling.recipe.operands[index];
    if (layout_of(index).indexes == rows && given(index)) {
      labelling.splits[labels[given(index).dim]] = given(index).split;
      labelling.local.push_back(index);
      return true;
    }
    if (!is_known(index) || rows.is_sorted() || refs_[index]->type.numel() == 0) return false;
    for (int64_t dim = 0; dim < std::ssize(labels); ++dim) {
      if (labels[dim] == kWhole || refs_[index]->type.strides[dim] == 0) continue;
      const Split selected = observe(*refs_[index], [dim, rows](const at::Tensor& contents) {
        return count_indexed(contents, dim, rows);
      });
      if (!selected) continue;
      labelling.splits[labels[dim]] = selected;
      labelling.rebased[index] = rows;
      state_.selected_from[refs_[index]->value] = rows;
      return true;
    }
    return false;
  }

  // `inverse[permutation] = arange(n)`.
  void invert(Labelling& labelling) {
    const graph::Node* range =
        refs_[2]->value == graph::kBlank ? nullptr : solver_.graph.producer(refs_[2]->value);
    if (range == nullptr || range->name() != "aten::arange" ||
        range->argument("start") != nullptr ||
        refs_[2]->type != solver_.graph.type(refs_[2]->value) || refs_[1]->type.dim() != 1) {
      return;
    }
    const Split sorted = given(1).split;
    const Split positions = solver_.axes.unsorted(sorted);
    labelling.recipe.operands[2] = kSelected;
    labelling.splits[kSelected] = positions;
    labelling.rebased[2] = positions;
    labelling.overrides[0].indexes = sorted;
  }

  // Of integers, such as each token's expert. The order of a sort of scores is itself the result.
  std::optional<Labelling> sort() {
    const Split rows = given(0).split;
    if (!rows || refs_[0]->type.dim() != 1 || sizes(0)[0] != rows.period() || rows.is_sorted() ||
        c10::isFloatingType(refs_[0]->type.dtype) || node_.outputs().size() != 2 ||
        node_.argument("descending")->constant.toBool()) {
      return std::nullopt;
    }
    const Split sorted = solver_.axes.sorted(rows, question_.id);
    state_.sorted_by[node_.results[0]] = sorted;
    if (refs_[0]->type.covers(solver_.graph.type(refs_[0]->value)))
      state_.sorted_by[refs_[0]->value] = sorted;
    Labelling labelling{.splits = {{kRows, rows}, {kSelected, sorted}}};
    labelling.recipe.operands = {{kRows}};
    labelling.recipe.results = {{kSelected}, {kSelected}};
    labelling.overrides[1].indexes = rows;
    return labelling;
  }

  // From a token's choices of experts to the token.
  std::optional<Labelling> divide_indices() {
    const Split indexes = layout_of(0).indexes;
    const c10::IValue& divisor = node_.arguments[1].constant;
    if (!indexes || !given(0) || refs_.size() != 1 || node_.op.schema().is_mutable() ||
        solver_.graph.type(node_.results[0]).dtype != c10::kLong) {
      return std::nullopt;
    }
    const dispatch::Bypass bypass;
    const int64_t count =
        (divisor.isTensor() ? divisor.toTensor().item() : divisor.toScalar()).toLong();
    if (count <= 0 || indexes.inner % count != 0) return std::nullopt;
    const Labels labels = layout::numbered_labels(refs_[0]->type.dim());
    Labelling labelling{.splits = {{labels[given(0).dim], given(0).split}}, .local = {0}};
    labelling.recipe.operands = labelling.recipe.results = {labels};
    labelling.overrides[0].indexes = {.axis = indexes.axis, .inner = indexes.inner / count};
    return labelling;
  }

  std::optional<Labelling> count_groups() {
    const Ref* keys = refs_[0];
    const graph::Node* cast = solver_.graph.producer(keys->value);
    const ValueId value =
        cast != nullptr && cast->name() == "aten::_to_copy" ? cast->operand(0)->value : keys->value;
    const auto sorted = state_.sorted_by.find(value);
    const auto bound = [&](const char* name) {
      return node_.argument(name)->constant.toScalar().toDouble();
    };
    if (sorted == state_.sorted_by.end() || !given(0) || bound("min") == bound("max") ||
        keys->type.numel() != sorted->second.period()) {
      return std::nullopt;
    }
    const Labels labels = layout::numbered_labels(keys->type.dim());
    Labelling labelling{.splits = {{labels[given(0).dim], given(0).split}}};
    labelling.recipe.operands = {labels};
    labelling.overrides[0] = {.kind = Kind::counts, .split = sorted->second};
    return labelling;
  }

  std::optional<Labelling> follow_groups() {
    if (layout_of(0).kind != Kind::counts || node_.op.schema().is_mutable()) return std::nullopt;
    return Labelling{.local = {0}, .overrides = {{0, layout_of(0)}}};
  }

  // Its operands: two matrices or a stack of them, and where each group of the sorted rows ends.
  std::optional<Labelling> multiply_groups() {
    if (refs_.size() != 3 || layout_of(2).kind != Kind::counts) return std::nullopt;
    Labelling labelling{.splits = {{kRows, layout_of(2).split}}, .local = {2}};
    Recipe& recipe = labelling.recipe;
    if (refs_[1]->type.dim() == 3) {
      recipe.operands = {"R_", "___"};
      recipe.results = {"R_"};
    } else if (refs_[0]->type.dim() == 3) {
      recipe.operands = {"___", "_R"};
      recipe.results = {"_R"};
    } else {
      recipe.operands = {"_R", "R_"};
      recipe.results = {"___"};
    }
    return labelling;
  }

  Solver& solver_;
  const Question& question_;
  RowLayouts& state_;
  const graph::Node& node_;
  c10::SmallVector<const Ref*, 4> refs_;
};

}  // namespace

std::optional<Labelling> label_selection(Solver& solver, const Question& question,
                                         RowLayouts& state) {
  return Selector(solver, question, state).run();
}

}  // namespace headrace::shard
