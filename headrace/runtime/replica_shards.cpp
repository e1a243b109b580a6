#include "headrace/runtime/replica_shards.h"

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <deque>
#include <numeric>
#include <span>
#include <utility>

#include "headrace/dispatch/autograd.h"
#include "headrace/dispatch/copies.h"
#include "headrace/dispatch/phantom.h"
#include "headrace/graph/relocation.h"
#include "headrace/shard/agreement.h"
#include "headrace/shard/local_shard.h"
#include "headrace/shard/shard.h"

namespace headrace::runtime {
namespace {

using dispatch::TensorType;
using shard::LocalShard;

std::optional<int> axis_through(const Mesh& mesh, const comm::Communicator& ranks) {
  const comm::Communicator& all = *mesh.group().communicator();
  const std::vector<int> own = mesh.coordinate();
  int stride = 1;
  for (int axis = static_cast<int>(own.size()) - 1; axis >= 0; stride *= mesh.shape()[axis--]) {
    bool is_it = mesh.shape()[axis] == ranks.ranks() && ranks.ranks() > 1;
    for (int i = 0; is_it && i < ranks.ranks(); ++i)
      is_it = all.world_rank(all.rank() + ((i - own[axis]) * stride)) == ranks.world_rank(i);
    if (is_it) return axis;
  }
  return std::nullopt;
}

// The replicas' axis comes last, so that it cuts what the others have left.
Mesh with_replicas(const std::string& name, const Mesh& mesh, const std::optional<Mesh>& inner) {
  std::vector<int> axes;
  for (const std::string& each : inner ? inner->names() : std::vector<std::string>()) {
    if (const std::optional<int> axis = mesh.axis(each)) axes.push_back(*axis);
  }
  if (inner && (axes.empty() || !(mesh.along(axes) == *inner))) {
    fail<ArgumentError>("Pipeline: fully_shard needs the mesh of \"", name, "\" to be a part of ",
                        R"(the pipeline's own, as mesh["tp"] is.)");
  }
  axes.push_back(mesh.axis("dp").value());
  return mesh.along(axes);
}

// The first of which each replica gets something, or else the first that can be cut at all.
std::optional<int64_t> dim_to_divide(const layout::Layout& layout, int axis, int replicas) {
  std::optional<int64_t> first;
  for (int64_t dim = 0; dim < std::ssize(layout.dims); ++dim) {
    const layout::Factor& factor = layout.dims[dim][0];
    if (layout.dims[dim].size() > 1 ||
        std::ranges::any_of(factor.parts, [&](const auto& part) { return part.axis > axis; }))
      continue;
    if (factor.size / factor.ways() >= replicas) return dim;
    if (!first) first = dim;
  }
  return first;
}

// Whole copies of shards, which go back to them. A write through `.data` would show in no version.
class Unsharded {
 public:
  explicit Unsharded(const comm::Communicator& replicas) : replicas_(replicas) {}
  Unsharded(const Unsharded&) = delete;
  Unsharded& operator=(const Unsharded&) = delete;

  ~Unsharded() {
    const dispatch::Bypass bypass;
    for (const auto& [shard, tensor] : copies_) {
      const dispatch::Payload* payload = dispatch::payload_of(tensor);
      const at::Tensor& whole = payload != nullptr ? payload->memory() : tensor;
      const std::optional<Chunked>& chunked = shard.chunked;
      if (chunked && whole.sizes() == c10::IntArrayRef(chunked->whole.sizes) && !whole.is_meta())
        shard.local.copy_(chunked->shard_in(whole, replicas_.rank(), replicas_.ranks()));
    }
  }

  void add(const ReplicaShards::Shard& shard, const at::Tensor& tensor, const at::Tensor& whole) {
    swaps_.emplace_back(tensor, dispatch::assemble_like(tensor, whole));
    copies_.emplace_back(shard, tensor);
  }

  compile::Arena arena;

 private:
  const comm::Communicator& replicas_;
  std::vector<std::pair<ReplicaShards::Shard, at::Tensor>> copies_;
  std::deque<graph::Swap> swaps_;
};

}  // namespace

bool is_spread_over(const at::Tensor& tensor, const comm::Communicator& replicas) {
  return dispatch::has_own_shard(tensor) &&
         axis_through(LocalShard::of(tensor)->grid()->mesh(), replicas);
}

std::vector<bool> find_shardable(const graph::Subject& subject) {
  std::vector<size_t> all(subject.state.size());
  std::iota(all.begin(), all.end(), 0);
  std::vector<bool> is_shardable(all.size());
  for (const std::vector<size_t>& group :
       dispatch::overlapping_groups(graph::tensors_at(subject.state, all))) {
    const at::Tensor& tensor = subject.state[group[0]].tensor;
    is_shardable[group[0]] =
        group.size() == 1 && group[0] < subject.parameters && tensor.is_leaf() &&
        !tensor.is_inference() &&
        (dispatch::has_own_shard(tensor) ||
         (dispatch::is_plain(tensor) && TensorType::of(tensor).is_dense() && !tensor.is_conj()));
  }
  return is_shardable;
}

void shard_over_replicas(const graph::NamedTensor& parameter, const Mesh& mesh,
                         const std::optional<Mesh>& inner, const comm::Communicator& replicas) {
  const at::Tensor& tensor = parameter.tensor;
  const c10::InferenceMode trainable(false);
  const c10::NoGradGuard no_grad;
  const LocalShard* own = LocalShard::of(tensor);
  const auto grid = is_spread_over(tensor, replicas)
                        ? own->grid()
                        : shard::Grid::of(with_replicas(parameter.name, mesh,
                                                        own != nullptr ? mesh_of(tensor) : inner));
  const int axis = axis_through(grid->mesh(), replicas).value();
  layout::Layout layout =
      own != nullptr ? own->layout() : layout::Layout::replicated(tensor.sizes().vec());
  if (layout::has_axis(layout.dividing_axes(), axis)) return;
  const std::optional<int64_t> dim =
      tensor.numel() > 0 ? dim_to_divide(layout, axis, replicas.ranks()) : std::nullopt;
  if (dim) {
    layout.dims[*dim][0].parts.push_back({.axis = axis, .size = replicas.ranks()});
    layout.dims[*dim] = layout::simplified(layout.dims[*dim]);
  }
  const shard::SpecPointer spec =
      grid->dense_spec(layout, layout::order_of(tensor.sizes(), tensor.strides()));
  const shard::IdentityScope identity(std::hash<std::string>()(parameter.name));
  const auto divided = [&](const at::Tensor& whole) {
    at::Tensor local = dispatch::shard_of(whole);
    if (dim)
      local =
          Chunked{TensorType::of(local), *dim}.shard_in(local, replicas.rank(), replicas.ranks());
    return LocalShard::wrap(grid, spec, shard::dense_copy(local, *spec), /*is_exposed=*/true);
  };
  const at::Tensor gradient =
      tensor.grad().defined() ? divided(dispatch::gradient_for(tensor, tensor.grad().to_dense()))
                              : at::Tensor();
  tensor.set_data(divided(tensor));
  tensor.mutable_grad() = gradient;
}

const ReplicaShards::Inner& ReplicaShards::inner_of(std::string_view caller,
                                                    const graph::NamedTensor& entry) {
  const LocalShard& stored = *LocalShard::of(entry.tensor);
  if (const auto known = inners_.find(stored.spec()->id); known != inners_.end())
    return known->second;
  const Mesh& mesh = stored.grid()->mesh();
  const int axis = axis_through(mesh, *replicas_).value();
  Inner inner;
  layout::Layout layout = stored.layout();
  const auto is_other = [&](const layout::Part& part) { return part.axis != axis; };
  bool fits = layout.pending == 0;
  for (int64_t dim = 0; dim < std::ssize(layout.dims); ++dim) {
    layout::Division& division = layout.dims[dim];
    const layout::Division kept = layout::simplified(layout::keeping(division, is_other));
    if (kept != division) {
      layout::Division again = kept;
      again[0].parts.push_back({.axis = axis, .size = replicas_->ranks()});
      fits &= kept.size() == 1 && layout::simplified(again) == division;
      inner.dim = dim;
    }
    division = kept;
    for (layout::Factor& factor : division) {
      for (layout::Part& part : factor.parts) part.axis -= part.axis > axis ? 1 : 0;
    }
  }
  if (!fits) {
    fail<ArgumentError>(caller, ": \"", entry.name, "\" is ", placements(entry.tensor), ". Along ",
                        "\"dp\" it must be Replicate, or a Shard of a dimension that no later ",
                        "axis cuts.");
  }
  std::vector<int> others(mesh.shape().size());
  std::iota(others.begin(), others.end(), 0);
  std::erase(others, axis);
  if (!others.empty()) {
    inner.grid = shard::Grid::of(mesh.along(others));
    inner.spec = inner.grid->dense_spec(layout, stored.spec()->order);
  }
  return inners_[stored.spec()->id] = std::move(inner);
}

void ReplicaShards::begin_call(std::string_view caller,
                               const std::vector<graph::NamedTensor>& state) {
  for (const graph::NamedTensor& entry : state) {
    const at::Tensor& tensor = entry.tensor;
    if (replicas_ == nullptr || !is_spread_over(tensor, *replicas_)) continue;
    const c10::InferenceMode same_kind(tensor.is_inference());
    const c10::NoGradGuard no_grad;
    const Inner& inner = inner_of(caller, entry);
    Shard shard{
        .parameter = tensor, .stored = tensor.variable_data(), .local = shard_as_leaf(tensor)};
    at::Tensor shown = shard.local.variable_data();
    if (inner.dim) {
      TensorType whole = TensorType::of(tensor).at_offset(0);
      if (inner.spec) {
        whole.sizes = c10::DimVector(c10::IntArrayRef(inner.spec->local_sizes));
        whole.strides = c10::DimVector(c10::IntArrayRef(inner.spec->local_strides));
      }
      // Another axis may have left this rank nothing to share.
      if (whole.numel() > 0) shard.chunked = {.whole = whole, .dim = *inner.dim};
      shown = shard.chunked ? dispatch::make_placeholder(whole) : dispatch::allocate(whole);
    }
    if (inner.grid) shown = LocalShard::wrap(inner.grid, inner.spec, shown, /*is_exposed=*/true);
    by_parameter_[tensor.unsafeGetTensorImpl()] = &shards_.emplace_back(std::move(shard));
    dispatch::replace_data(tensor, shown);
  }
}

void ReplicaShards::end_call() {
  by_parameter_.clear();
  for (const Shard& shard : std::exchange(shards_, {}))
    dispatch::replace_data(shard.parameter, shard.stored);
}

const ReplicaShards::Shard* ReplicaShards::find(const at::Tensor& parameter) const {
  const auto found = by_parameter_.find(parameter.unsafeGetTensorImpl());
  return found != by_parameter_.end() ? found->second : nullptr;
}

std::shared_ptr<void> ReplicaShards::gather(const std::vector<const Shard*>& shards,
                                            const std::vector<at::Tensor>& tensors) const {
  constexpr int64_t kBytesAtOnce = 25'000'000;
  const c10::InferenceMode trainable(false);
  const c10::NoGradGuard no_grad;
  auto unsharded = std::make_shared<Unsharded>(*replicas_);
  replicas_->or_abandon([&] {
    for (size_t first = 0; first < shards.size();) {
      std::vector<Chunked> wholes;
      std::vector<at::Tensor> locals;
      int64_t bytes = 0;
      for (const Shard* shard : std::span(shards).subspan(first)) {
        bytes += shard->chunked.value().whole.extent_bytes();
        if (!locals.empty() &&
            (bytes > kBytesAtOnce || shard->local.device() != locals[0].device()))
          break;
        wholes.push_back(shard->chunked.value());
        locals.push_back(shard->local);
      }
      AllGather gathering(*replicas_, std::move(wholes), locals, unsharded->arena);
      for (size_t i = 0; i < locals.size(); ++i, ++first)
        unsharded->add(*shards[first], tensors[first], gathering.read(i));
    }
    replicas_->synchronize();
  });
  return unsharded;
}

// A hook may communicate. If one has raised, its rank meets the others' collectives with another,
// which raises there too, until all have come to the end.
void ReplicaShards::commit_gradients() {
  std::vector<at::Tensor> parameters;
  std::vector<at::Tensor> gradients;
  for (const Shard& shard : shards_) {
    if (!shard.local.grad().defined()) continue;
    const shard::IdentityScope identity(shard::mixed(shard::identity_of(shard.stored), 1));
    parameters.push_back(shard.parameter);
    gradients.push_back(dispatch::assemble_like(shard.stored, shard.local.grad()));
  }
  end_call();
  std::exception_ptr error;
  try {
    add_gradients(parameters, gradients);
  } catch (...) {
    error = std::current_exception();
  }
  for (bool is_over = false; !is_over;) {
    try {
      shard::checked_exchange(*replicas_, "the end of the gradients' hooks", {{}});
      is_over = true;
    } catch (const ArgumentError&) {
      continue;
    }
  }
  if (error) std::rethrow_exception(error);
}

at::Tensor shard_as_leaf(const at::Tensor& tensor) {
  const c10::NoGradGuard no_grad;
  at::Tensor leaf = dispatch::shard_of(tensor).set_requires_grad(tensor.requires_grad());
  if (tensor.requires_grad()) leaf.set_grad_dtype(tensor.grad_dtype());
  return leaf;
}

void add_gradients(const std::vector<at::Tensor>& leaves,
                   const std::vector<at::Tensor>& gradients) {
  std::vector<at::Tensor> hooked;
  std::vector<at::Tensor> theirs;
  for (size_t i = 0; i < leaves.size(); ++i) {
    if (!dispatch::needs_autograd(leaves[i], /*is_laid_out=*/true)) continue;
    hooked.push_back(leaves[i]);
    theirs.push_back(gradients[i]);
  }
  if (!hooked.empty()) dispatch::backpropagate(hooked, theirs);
  const c10::NoGradGuard no_grad;
  for (size_t i = 0; i < leaves.size(); ++i) {
    if (dispatch::needs_autograd(leaves[i], /*is_laid_out=*/true)) continue;
    at::Tensor& gradient = leaves[i].mutable_grad();
    gradient = gradient.defined() ? gradient.add_(gradients[i]) : gradients[i];
  }
}

}  // namespace headrace::runtime
