// Views. PyTorch works out the whole's geometry, and a view rule its layout.
#include <algorithm>
#include <memory>
#include <utility>

#include "headrace/dispatch/tensor_type.h"
#include "headrace/layout/views.h"
#include "headrace/shard/rules/table.h"

namespace headrace::shard {
namespace {

using Take = std::function<at::Tensor(const at::Tensor&)>;
using views::DimMap;

// The operator with the same other arguments, on another tensor.
Take same_view(const Invocation& call) {
  return [op = call.op,
          rest = Stack(call.stack.begin() + 1, call.stack.end())](const at::Tensor& tensor) {
    Stack stack;
    stack.reserve(rest.size() + 1);
    stack.emplace_back(tensor);
    stack.insert(stack.end(), rest.begin(), rest.end());
    op.callBoxed(stack);
    return std::move(stack[0]).toTensor();
  };
}

// What the view would be of the whole. It raises PyTorch's own errors, on every rank.
at::Tensor probed(const ShardedCall& call) {
  const dispatch::Bypass bypass;
  return same_view(call)(probe_of(call.spec(), call.slots()[0].tensor.scalar_type()));
}

Plan plan_view(const ShardedCall& call, const at::Tensor& probe, const layout::ViewLayouts& layouts,
               Take take) {
  const SpecPointer spec =
      call.grid->spec(layouts.output, probe.strides().vec(), probe.storage_offset());
  const auto view = std::make_shared<const LocalView>(layouts.input, std::move(take));
  return [spec, view, dtype = probe.dtype(),
          is_free = layouts.input == call.spec().layout](const Invocation& call) {
    const at::Tensor base = std::move(call.stack[0]).toTensor();
    call.stack.resize(1);
    call.stack[0] = LocalShard::view(base, *LocalShard::of(base), spec, dtype, view, is_free);
  };
}

DimMap same_dims(size_t count) {
  DimMap map;
  for (size_t dim = 0; dim < count; ++dim) map.push_back(views::InputDim(dim));
  return map;
}

using MapOf = std::function<DimMap(const ShardedCall&, const Sizes& result)>;

// For operators whose arguments mean the same for a shard. They may append whole dimensions.
Planner mapped(MapOf map_of) {
  return [map_of = std::move(map_of)](const ShardedCall& call) {
    const at::Tensor probe = probed(call);
    const Sizes sizes = probe.sizes().vec();
    DimMap map = map_of(call, sizes);
    map.resize(sizes.size(), views::Singleton());
    return plan_view(call, probe, layout::follow_view(call.spec().layout, map, sizes),
                     same_view(call));
  };
}

// The view rule of that name, with the operator's own arguments.
MapOf by_rule(std::string_view name) {
  return [name](const ShardedCall& call, const Sizes& /*result*/) {
    std::vector<Sizes> arguments;
    for (const c10::IValue& value : c10::ArrayRef<c10::IValue>(call.stack).slice(1)) {
      if (value.isInt()) arguments.push_back({value.toInt()});
      if (value.isIntList()) arguments.push_back(value.toIntVector());
    }
    return views::dim_map(name, call.sizes(), arguments);
  };
}

// For operators that each rank tells the shape of its own shard.
Planner resized(MapOf map_of, bool expands) {
  return [map_of = std::move(map_of), expands](const ShardedCall& call) {
    const at::Tensor probe = probed(call);
    const Sizes sizes = probe.sizes().vec();
    const auto layouts = layout::follow_view(call.spec().layout, map_of(call, sizes), sizes);
    return plan_view(call, probe, layouts,
                     [expands, local = layouts.output.local_sizes(call.grid->coordinate())](
                         const at::Tensor& local_shard) {
                       return expands ? local_shard.expand(local) : local_shard.view(local);
                     });
  };
}

// A dimension of size 1 may be cut too, and stays so if the result has one to take its place.
DimMap regrouped(const ShardedCall& call, const Sizes& result) {
  if (call.sizes() == result) return same_dims(result.size());
  DimMap map = views::view_groups(call.sizes(), result);
  for (int64_t dim = 0; dim < std::ssize(call.sizes()); ++dim) {
    if (call.sizes()[dim] != 1 || !layout::is_divided(call.spec().layout.dims[dim])) continue;
    const auto free = std::ranges::find(map, views::Dim::Kind::singleton, &views::Dim::kind);
    if (free != map.end()) *free = views::InputDim(dim);
  }
  return map;
}

DimMap unchanged(const ShardedCall& call, const Sizes& /*result*/) {
  return same_dims(call.dims());
}

DimMap reversed(const ShardedCall& call, const Sizes& /*result*/) {
  const DimMap map = same_dims(call.dims());
  return {map.rbegin(), map.rend()};
}

MapOf without(std::vector<std::string_view> arguments) {
  return [arguments = std::move(arguments)](const ShardedCall& call, const Sizes& /*result*/) {
    DimMap map = same_dims(call.dims());
    for (const std::string_view name : arguments) {
      std::erase(map, views::InputDim(call.dim(name, call.dims())));
    }
    return map;
  };
}

DimMap unfolded(const ShardedCall& call, const Sizes& /*result*/) {
  DimMap map = same_dims(call.dims());
  if (!map.empty()) map[call.dim("dimension", call.dims())] = views::Singleton();
  return map;
}

Plan plan_slice(const ShardedCall& call) {
  const at::Tensor probe = probed(call);
  const auto dim = static_cast<int64_t>(call.dim("dim", call.dims()));
  const int64_t size = call.sizes()[dim];
  const int64_t given = call.has("start") ? call["start"].toInt() : 0;
  const int64_t start = std::clamp<int64_t>(given < 0 ? given + size : given, 0, size);
  const int64_t step = call["step"].toInt();
  const auto layouts = layout::follow_slice(call.spec().layout, dim, start, probe.size(dim), step);
  if (!layout::is_divided(layouts.input.dims[dim])) {
    return plan_view(call, probe, layouts, same_view(call));
  }
  // Whole blocks, of which this rank has the same share each.
  const layout::Coordinate& coordinate = call.grid->coordinate();
  const int64_t held = layout::local_size(layouts.input.dims[dim], coordinate);
  const int64_t first = start == 0 ? 0 : start * held / size;
  const int64_t end = first + layout::local_size(layouts.output.dims[dim], coordinate);
  return plan_view(call, probe, layouts, [=](const at::Tensor& local_shard) {
    return local_shard.slice(dim, first, end);
  });
}

// The bits of a pending sum's terms mean nothing in another dtype.
Plan plan_reinterpretation(const ShardedCall& call) {
  const at::Tensor probe = probed(call);
  const Sizes sizes = probe.sizes().vec();
  DimMap map = same_dims(call.dims());
  if (sizes != call.sizes()) map.back() = views::Singleton();
  const Layout settled = call.spec().layout.with_pending(0);
  return plan_view(call, probe, layout::follow_view(settled, map, sizes), same_view(call));
}

// Only sums are the same before and after these.
Planner complex_view(bool is_last_whole) {
  return [is_last_whole](const ShardedCall& call) {
    const at::Tensor probe = probed(call);
    const Sizes sizes = probe.sizes().vec();
    DimMap map = same_dims(call.dims() - (is_last_whole ? 1 : 0));
    map.resize(sizes.size(), views::Singleton());
    const Layout& own = call.spec().layout;
    const Layout input = own.reduction == layout::Reduction::sum ? own : own.with_pending(0);
    return plan_view(call, probe, layout::follow_view(input, map, sizes), same_view(call));
  };
}

// The shard has the values. The whole has the bit too, for composite operators that ask for it.
Plan plan_conjugation(const ShardedCall& call) {
  return [plan = complex_view(false)(call)](const Invocation& call) {
    const bool was_conjugate = call.stack[0].toTensor().is_conj();
    plan(call);
    call.stack[0].toTensor()._set_conj(!was_conjugate);
  };
}

// Strides count in the root's memory, so the root is made whole.
Stack strided_view(const Invocation& call) {
  const at::Tensor& self = call.tensor("self");
  LocalShard& root = LocalShard::of(self)->root();
  const Spec& whole = *root.spec();
  const Sizes sizes = call["size"].toIntVector();
  const Sizes strides = call["stride"].toIntVector();
  const int64_t offset =
      call.has("storage_offset") ? call["storage_offset"].toInt() : self.storage_offset();
  if (self.sizes() == sizes && self.strides() == strides && self.storage_offset() == offset) {
    return {self.alias()};
  }
  const bool is_free = whole.layout.dividing_axes() == 0;
  const auto dense = layout::dense_strides(whole.sizes, whole.order);
  TORCH_CHECK(self.dtype() == root.stored().dtype() &&
                  (is_free || layout::same_strides(whole.sizes, whole.strides, dense)),
              "as_strided: the sharded tensor's base has gaps or another dtype. Clone it first.");
  {
    const dispatch::Bypass bypass;
    probe_of(whole, self.scalar_type()).as_strided(sizes, strides, offset);
  }
  const auto undivided = [&](const Sizes& shape) {
    return Layout::replicated(shape).with_pending(whole.layout.pending, whole.layout.reduction);
  };
  const auto take = [=](const at::Tensor& local_shard) {
    return local_shard.as_strided(sizes, strides, local_shard.storage_offset() + offset);
  };
  return {
      LocalShard::view(self, root, call.grid->spec(undivided(sizes), strides, offset), self.dtype(),
                       std::make_shared<const LocalView>(undivided(whole.sizes), take), is_free)};
}

// Each result is a slice or a selection of its own.
Plan plan_splitting(const ShardedCall& call) {
  Stack probes = call.stack;
  {
    const dispatch::Bypass bypass;
    probes[0] = probe_of(call.spec(), call.slots()[0].tensor.scalar_type());
    call.op.callBoxed(probes);
  }
  const auto dim = static_cast<int64_t>(call.dim("dim", call.dims()));
  const bool selects = call.name() == "unbind";
  Sizes lengths;
  for (const at::Tensor& each : probes[0].toTensorVector())
    lengths.push_back(selects ? 1 : each.size(dim));
  return composed([=](const Invocation& call) {
    const at::Tensor& self = call.tensor("self");
    std::vector<at::Tensor> results;
    int64_t start = 0;
    for (const int64_t length : lengths) {
      results.push_back(selects ? self.select(dim, start) : self.slice(dim, start, start + length));
      start += length;
    }
    return Stack{results};
  });
}

Plan plan_in_place_view(const ShardedCall& call) {
  const c10::OperatorName& name = call.op.operator_name();
  const Operator view = c10::Dispatcher::singleton().findSchemaOrThrow(
      name.name.substr(0, name.name.size() - 1).c_str(), name.overload_name.c_str());
  return [view](const Invocation& call) {
    const c10::IValue self = call.stack[0];
    view.callBoxed(call.stack);
    dispatch::take_over(self.toTensor(), call.stack[0].toTensor());
    call.stack[0] = self;
  };
}

Stack resized_in_place(const Invocation& call) {
  const at::Tensor& self = call.tensor("self");
  const Sizes sizes =
      call.has("size") ? call["size"].toIntVector() : call.tensor("the_template").sizes().vec();
  if (self.sizes() == sizes) return {self};
  if (!dispatch::is_sharded(self)) return {self.resize_(sizes)};
  TORCH_CHECK(self.numel() == 0, "resize_: a sharded tensor of shape ", self.sizes(),
              " cannot become ", c10::IntArrayRef(sizes), ". Make a new one.");
  dispatch::take_over(self, self.new_empty(sizes));
  return {self};
}

Stack set_to(const Invocation& call) {
  const bool is_plain_set = call.op.schema().overload_name() == "source_Tensor";
  TORCH_CHECK(is_plain_set && dispatch::is_sharded(call.tensor("self")) &&
                  dispatch::is_sharded(call.tensor("source")) &&
                  call.tensor("self").dtype() == call.tensor("source").dtype(),
              "set_: a sharded tensor shares memory only with one of its kind. Use copy_.");
  dispatch::take_over(call.tensor("self"), call.tensor("source"));
  return {call["self"]};
}

}  // namespace

Plan plan_unknown_view(const ShardedCall& call) {
  TORCH_CHECK(call.op.schema().returns().size() == 1 && call.slots().size() == 1 &&
                  dispatch::is_sharded(call.stack[0].toTensor()),
              call.op.operator_name(), " cannot make views of sharded tensors. Use full_tensor.");
  const at::Tensor probe = probed(call);
  return plan_view(call, probe,
                   {Layout::replicated(call.sizes()), Layout::replicated(probe.sizes().vec())},
                   same_view(call));
}

void add_views(Table& table) {
  table.add({"alias", "detach", "lift_fresh"}, [](const ShardedCall& call) {
    const Layout& own = call.spec().layout;
    return plan_view(call, probe_of(call.spec(), call.slots()[0].tensor.scalar_type()), {own, own},
                     [](const at::Tensor& local_shard) { return local_shard; });
  });
  table.add({"_fw_primal"}, mapped(unchanged));
  table.add({"t"}, mapped(reversed));
  table.add({"transpose"}, mapped(by_rule("transpose")));
  table.add({"permute"}, mapped(by_rule("permute")));
  table.add({"unsqueeze"}, mapped(by_rule("unsqueeze")));
  table.add({"select"}, mapped(without({"dim"})));
  table.add({"diagonal"}, mapped(without({"dim1", "dim2"})));
  table.add({"unfold"}, mapped(unfolded));
  table.add({"view", "_unsafe_view", "_reshape_alias"}, resized(regrouped, false));
  table.add({"squeeze"}, resized(by_rule("squeeze"), false));
  table.add({"expand"}, resized(by_rule("expand"), true));
  table.add({"slice"}, plan_slice);
  table.add({"view.dtype"}, plan_reinterpretation);
  table.add({"_conj"}, plan_conjugation);
  table.add({"_neg_view", "view_as_real"}, complex_view(false));
  table.add({"view_as_complex"}, complex_view(true));
  table.add({"split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes", "unbind"},
            plan_splitting);
  table.add({"t_", "transpose_", "squeeze_", "unsqueeze_", "as_strided_", "detach_"},
            plan_in_place_view);
  table.add({"as_strided"}, [](const ShardedCall& /*call*/) { return composed(strided_view); });
  table.add({"resize_", "resize_as_"},
            [](const ShardedCall& /*call*/) { return composed(resized_in_place); });
  table.add({"set_"}, [](const ShardedCall& /*call*/) { return composed(set_to); });
}

}  // namespace headrace::shard
