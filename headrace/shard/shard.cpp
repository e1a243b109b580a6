#include "headrace/shard/shard.h"

#include <ATen/ops/from_blob.h>
#include <c10/core/GradMode.h>
#include <fnmatch.h>

#include <algorithm>
#include <atomic>
#include <unordered_map>
#include <unordered_set>

#include "headrace/dispatch/copies.h"
#include "headrace/dispatch/sharded.h"
#include "headrace/dispatch/tensor_type.h"
#include "headrace/shard/agreement.h"
#include "headrace/shard/conversion.h"
#include "headrace/shard/move.h"

namespace headrace {
namespace shard {
namespace {

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

// Puts the caller's name before what the layout layer has to say.
template <class Function>
auto on_behalf_of(std::string_view caller, const Function& function) {
  try {
    return function();
  } catch (const ArgumentError& error) {
    fail<ArgumentError>(caller, ": ", error.what());
  }
}

const LocalShard& shard_for(std::string_view caller, const at::Tensor& tensor) {
  if (const LocalShard* local_shard = LocalShard::of(tensor)) return *local_shard;
  fail<ArgumentError>(caller, ": the tensor is not sharded. Make one with distribute_tensor.");
}

// All that the ranks must agree on, but for the shape.
std::string kind_of(const at::Tensor& tensor) {
  if (!tensor.defined()) return "an undefined tensor";
  if (is_sharded(tensor)) return "a sharded tensor";
  if (!dispatch::is_plain(tensor)) return "a sparse, nested, quantized or subclassed tensor";
  return concat(tensor.is_meta() ? "meta " : "", tensor.scalar_type());
}

bool is_usable(const at::Tensor& tensor) { return tensor.defined() && dispatch::is_plain(tensor); }

std::string kind_and_shape(const at::Tensor& tensor) {
  return is_usable(tensor) ? concat(kind_of(tensor), " of shape ", tensor.sizes())
                           : kind_of(tensor);
}

void check_usable(const at::Tensor& tensor) {
  if (is_usable(tensor)) return;
  fail<ArgumentError>("got ", kind_of(tensor), ". Pass a plain dense one",
                      is_sharded(tensor) ? ", or use redistribute." : ".");
}

at::Tensor packed(Sizes numbers) {
  const dispatch::Bypass bypass;
  return at::from_blob(numbers.data(), {std::ssize(numbers)}, c10::kLong).clone();
}

Sizes unpacked(const at::Tensor& numbers) {
  const at::Tensor here = dispatch::bring_to(numbers, c10::kCPU);
  const auto* first = here.const_data_ptr<int64_t>();
  return {first, first + here.numel()};
}

Order order_of(const at::Tensor& tensor) {
  return is_usable(tensor) ? layout::order_of(tensor.sizes(), tensor.strides()) : Order();
}

// What the first rank decides about a new tensor.
struct Origin {
  Order order;
  Identity identity = kAnonymous;
};

Origin agreed_origin(const at::Tensor& tensor, const Grid& grid, const std::string& purpose) {
  static std::atomic<int64_t> count;
  const TensorList first =
      checked_all_gather(grid, purpose, {packed(order_of(tensor)), packed({++count})})[0];
  return {.order = unpacked(first[0]), .identity = mixed(kAnonymous, unpacked(first[1])[0])};
}

// A rank's shard of the first rank's tensor.
at::Tensor scattered(const at::Tensor& tensor, const Grid& grid, const Spec& spec) {
  const dispatch::Bypass bypass;
  if (tensor.is_meta()) return tensor.new_empty_strided(spec.local_sizes, spec.local_strides);
  comm::Communicator& peers = *grid.mesh().group().communicator();
  const layout::Hop hop{.from = Layout::replicated(spec.sizes), .to = spec.layout};
  std::vector<TensorList> lists;
  for (const layout::Coordinate& coordinate : layout::coordinates_of(grid.shape())) {
    TensorList& list = lists.emplace_back();
    if (peers.rank() != 0) continue;
    const Move move(grid.mesh(), grid.rank(), hop, coordinate);
    const std::optional<at::Tensor> view = move.view(tensor);
    list = {view ? view->resolve_conj().resolve_neg() : move.run(tensor, spec.order)};
  }
  if (peers.ranks() > 1) grid.rank()->count(Traffic::scatter);
  const at::Tensor local_shard = checked_exchange(peers, "scatter", std::move(lists))[0].at(0);
  return tensor.new_empty_strided(spec.local_sizes, spec.local_strides).copy_(local_shard);
}

at::Tensor distributed(const at::Tensor& tensor, const std::shared_ptr<Grid>& grid,
                       const Layout& layout, const Origin& origin) {
  const IdentityScope scope(origin.identity);
  const SpecPointer spec = grid->dense_spec(layout, origin.order);
  return LocalShard::wrap(grid, spec, scattered(tensor, *grid, *spec), /*is_exposed=*/true);
}

// By how much the whole's gradient exceeds that of one term.
double term_weight(std::string_view caller, const Layout& layout, const layout::MeshShape& mesh) {
  if (layout.reduction == layout::Reduction::sum) return 1;
  if (layout.reduction != layout::Reduction::average) {
    fail(caller, ": a shard of ", describe(layout, mesh), " has no gradient. Redistribute first.");
  }
  double terms = 1;
  for (int axis = 0; axis < std::ssize(mesh); ++axis) {
    terms *= layout::has_axis(layout.pending, axis) ? mesh[axis] : 1;
  }
  return terms;
}

SpecPointer agreed_spec(const at::Tensor& local, Grid& grid, const Placements& placements) {
  const Sizes sizes = is_usable(local) ? local.sizes().vec() : Sizes();
  const std::vector<TensorList> answers =
      checked_all_gather(grid, concat("from_local of ", kind_of(local), " as ", placements),
                         {packed(sizes), packed(order_of(local))});
  check_usable(local);
  std::vector<Sizes> local_shards;
  local_shards.reserve(answers.size());
  for (const TensorList& answer : answers) local_shards.push_back(unpacked(answer[0]));
  const Layout layout = layout::layout_of_shards(placements, local_shards, grid.shape());
  return grid.dense_spec(layout, unpacked(answers[0][1]));
}

SpecPointer declared_spec(const at::Tensor& local, Grid& grid, const Placements& placements,
                          const Sizes& shape) {
  check_usable(local);
  SpecPointer spec = grid.dense_spec(layout::layout_of(placements, shape, grid.shape()),
                                     layout::row_major(shape.size()));
  if (local.sizes() == c10::IntArrayRef(spec->local_sizes)) return spec;
  fail<ArgumentError>("this rank's shard of ", describe(spec->layout, grid.shape()), " is [",
                      join(spec->local_sizes), "], not ", local.sizes(), '.');
}

// The placements of each tensor that a pattern matches, with that pattern.
auto match_patterns(const NamedTensors& named, const ShardingPlan& plan) {
  std::unordered_map<const void*, const ShardingPlan::value_type*> matches;
  for (const auto& entry : plan) {
    bool is_used = false;
    for (const auto& [name, tensor] : named) {
      if (!tensor.defined() || fnmatch(entry.first.c_str(), name.c_str(), 0) != 0) continue;
      is_used = true;
      const auto& first = *matches.try_emplace(tensor.unsafeGetTensorImpl(), &entry).first->second;
      if (first.second == entry.second) continue;
      fail<ArgumentError>('"', name, "\" is ", first.second, " by \"", first.first, "\" and ",
                          entry.second, " by \"", entry.first, "\". Give it one layout.");
    }
    if (is_used) continue;
    constexpr size_t kExamples = 6;
    std::vector<std::string> names;
    for (size_t i = 0; i < std::min(named.size(), kExamples); ++i) names.push_back(named[i].first);
    fail<ArgumentError>("the pattern \"", entry.first, "\" matches no parameter or buffer. Their ",
                        "names are ", join(names), named.size() > kExamples ? " and so on." : ".");
  }
  return matches;
}

void agree_on_module(const NamedTensors& named, const Grid& grid, const ShardingPlan& plan) {
  std::string patterns;
  for (const auto& [pattern, placements] : plan) patterns += concat(' ', pattern, ": ", placements);
  checked_all_gather(
      grid, concat("shard_module of ", counted(named.size(), "tensor"), " with", patterns));
}

struct Assignment {
  at::Tensor tensor;
  Layout layout;
  Origin origin;
};

std::vector<Assignment> assign_layouts(const NamedTensors& named, const Grid& grid,
                                       const ShardingPlan& plan) {
  agree_on_module(named, grid, plan);
  std::vector<Origin> origins;
  for (const auto& [name, tensor] : named) {
    const std::string purpose = concat("shard_module's \"", name, "\", ", kind_and_shape(tensor));
    origins.push_back(agreed_origin(tensor, grid, purpose));
  }
  const auto matches = match_patterns(named, plan);
  std::vector<Assignment> assignments;
  std::unordered_set<const void*> seen;
  for (size_t i = 0; i < named.size(); ++i) {
    const at::Tensor& tensor = named[i].second;
    const auto match = matches.find(tensor.unsafeGetTensorImpl());
    if (!tensor.defined() || !seen.insert(tensor.unsafeGetTensorImpl()).second) continue;
    if (match == matches.end() && is_sharded(tensor)) continue;
    const Placements chosen =
        match != matches.end() ? match->second->second : Placements(grid.shape().size());
    on_behalf_of(concat('"', named[i].first, '"'), [&] {
      check_usable(tensor);
      assignments.push_back(
          {tensor, layout::layout_of(chosen, tensor.sizes().vec(), grid.shape()), origins[i]});
    });
  }
  return assignments;
}

}  // namespace
}  // namespace shard

using shard::Grid;
using shard::on_behalf_of;

at::Tensor distribute_tensor(const at::Tensor& tensor, const Mesh& mesh,
                             const Placements& placements) {
  const std::shared_ptr<Grid> grid = Grid::of(mesh);
  const shard::Origin origin = shard::agreed_origin(
      tensor, *grid,
      concat("distribute_tensor of ", shard::kind_and_shape(tensor), " as ", placements));
  const layout::Layout layout = on_behalf_of("distribute_tensor", [&] {
    shard::check_usable(tensor);
    return layout::layout_of(placements, tensor.sizes().vec(), mesh.shape());
  });
  at::Tensor result = shard::distributed(tensor, grid, layout, origin);
  if (tensor.is_leaf()) return result.set_requires_grad(tensor.requires_grad());
  dispatch::attach_pullback("DistributeBackward", tensor, result,
                            [](const at::Tensor& gradient) { return gradient; });
  return result;
}

at::Tensor from_local(const at::Tensor& local, const Mesh& mesh, const Placements& placements,
                      const std::optional<std::vector<int64_t>>& shape) {
  const std::shared_ptr<Grid> grid = Grid::of(mesh);
  const shard::SpecPointer spec = on_behalf_of("from_local", [&] {
    return shape ? shard::declared_spec(local, *grid, placements, *shape)
                 : shard::agreed_spec(local, *grid, placements);
  });
  at::Tensor tensor = shard::over_shard(local, grid, spec);
  const auto pullback = [grid, spec](const at::Tensor& gradient) {
    const double weight = shard::term_weight("from_local", spec->layout, grid->shape());
    const at::Tensor local_shard =
        shard::shard_as(gradient, grid, shard::gradient_spec(*grid, *spec));
    return weight == 1 ? local_shard : local_shard.div(weight);
  };
  dispatch::attach_pullback("FromLocalBackward", local, tensor, pullback, /*is_alias=*/true);
  return tensor;
}

at::Tensor to_local(const at::Tensor& tensor, const std::optional<Placements>& grad_placements) {
  const shard::LocalShard& local_shard = shard::shard_for("to_local", tensor);
  const std::shared_ptr<Grid>& grid = local_shard.grid();
  shard::SpecPointer gradients = shard::gradient_spec(*grid, *local_shard.spec());
  on_behalf_of("to_local", [&] {
    if (!grad_placements) return;
    const auto layout = layout::layout_of(*grad_placements, gradients->sizes, grid->shape());
    if (layout.dims != local_shard.layout().dims) {
      fail<ArgumentError>("grad_placements ", *grad_placements, " do not cut the tensor as ",
                          placements(tensor), " do. Change only Replicate and Partial.");
    }
    gradients = grid->dense_spec(layout, gradients->order);
  });
  at::Tensor local = [&] {
    const dispatch::BelowAutograd below;
    return local_shard.expose(tensor);
  }();
  const auto pullback = [grid, gradients, spec = local_shard.spec()](const at::Tensor& gradient) {
    const double weight = shard::term_weight("to_local", spec->layout, grid->shape());
    return shard::from_shard(weight == 1 ? gradient : gradient.mul(weight), grid, gradients);
  };
  dispatch::attach_pullback("ToLocalBackward", tensor, local, pullback,
                            local_shard.stored().defined());
  return local;
}

at::Tensor full_tensor(const at::Tensor& tensor) {
  return shard::shard_for("full_tensor", tensor).gather(tensor);
}

at::Tensor redistribute(const at::Tensor& tensor, const Placements& placements) {
  const shard::LocalShard& local_shard = shard::shard_for("redistribute", tensor);
  const layout::Layout layout = on_behalf_of("redistribute", [&] {
    return layout::layout_of(placements, local_shard.spec()->sizes, local_shard.grid()->shape());
  });
  if (layout == local_shard.layout()) return tensor;
  return shard::copy_as(tensor, local_shard.grid(),
                        local_shard.grid()->dense_spec(layout, local_shard.spec()->order));
}

bool is_sharded(const at::Tensor& tensor) { return dispatch::is_sharded(tensor); }

Placements placements(const at::Tensor& tensor) {
  const shard::LocalShard& local_shard = shard::shard_for("placements", tensor);
  return layout::placements_of(local_shard.layout(), local_shard.grid()->shape());
}

Mesh mesh_of(const at::Tensor& tensor) {
  return shard::shard_for("mesh_of", tensor).grid()->mesh();
}

std::vector<std::vector<std::pair<int64_t, int64_t>>> local_ranges(const at::Tensor& tensor) {
  const shard::LocalShard& local_shard = shard::shard_for("local_ranges", tensor);
  std::vector<std::vector<std::pair<int64_t, int64_t>>> dims;
  for (const layout::Division& division : local_shard.layout().dims) {
    auto& ranges = dims.emplace_back();
    for (const auto [start, length] :
         layout::ranges_of(division, local_shard.grid()->coordinate())) {
      ranges.emplace_back(start, length);
    }
  }
  return dims;
}

void shard_tensors(const shard::NamedTensors& named, const Mesh& mesh, const ShardingPlan& plan) {
  const std::shared_ptr<Grid> grid = Grid::of(mesh);
  dispatch::intercept_sharded_tensors();
  const auto assignments =
      on_behalf_of("shard_module", [&] { return shard::assign_layouts(named, *grid, plan); });
  for (const auto& [tensor, layout, origin] : assignments) {
    dispatch::replace_data(tensor, shard::distributed(tensor, grid, layout, origin));
    const c10::NoGradGuard no_grad;
    if (tensor.is_leaf()) tensor.mutable_grad() = dispatch::gradient_for(tensor, tensor.grad());
  }
}

}  // namespace headrace
