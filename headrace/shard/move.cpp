#include "headrace/shard/move.h"

#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "headrace/dispatch/tensor_type.h"
#include "headrace/layout/propagation.h"
#include "headrace/shard/agreement.h"
#include "headrace/shard/identity.h"

namespace headrace::shard {
namespace {

using layout::Collective;
using layout::Coordinate;
using layout::Reduction;

size_t*& agreed_collectives() {
  thread_local size_t* issued = nullptr;
  return issued;
}

int64_t elements_in(const std::optional<layout::Block>& block) {
  int64_t count = block ? 1 : 0;
  for (size_t dim = 0; block && dim < block->size(); ++dim) {
    int64_t size = 0;
    for (const layout::Run& run : (*block)[dim]) size += run.length;
    count *= size;
  }
  return count;
}

constexpr std::array kCollectives{Collective::none, Collective::all_gather, Collective::all_to_all,
                                  Collective::reduce_scatter, Collective::all_reduce};

at::Tensor index_of(const std::vector<layout::Run>& runs, int64_t layout::Run::* start) {
  Sizes indices;
  for (const layout::Run& run : runs) {
    for (int64_t i = 0; i < run.length; ++i) indices.push_back(run.*start + i);
  }
  const dispatch::Bypass bypass;
  return at::from_blob(indices.data(), {std::ssize(indices)}, c10::kLong).clone();
}

// At both ends, which must take the block's elements in one order.
bool is_evenly_spaced(const std::vector<layout::Run>& runs) {
  for (size_t i = 1; i < runs.size(); ++i) {
    for (const auto start : {&layout::Run::source, &layout::Run::target}) {
      const int64_t spacing = runs[i].*start - runs[i - 1].*start;
      if (runs[i].length != runs[0].length || spacing < runs[0].length ||
          spacing != runs[1].*start - runs[0].*start)
        return false;
    }
  }
  return true;
}

std::vector<int> axes_among(layout::Axes axes, size_t count) {
  std::vector<int> list;
  for (int axis = 0; axis < static_cast<int>(count); ++axis) {
    if (layout::has_axis(axes, axis)) list.push_back(axis);
  }
  return list;
}

// The ranks that differ from `own` only along those axes, in order.
std::vector<Coordinate> group_along(const std::vector<int>& axes, const Coordinate& own,
                                    const layout::MeshShape& mesh) {
  layout::MeshShape shape;
  for (const int axis : axes) shape.push_back(mesh[axis]);
  std::vector<Coordinate> group;
  for (const Coordinate& digits : layout::coordinates_of(shape)) {
    Coordinate& coordinate = group.emplace_back(own);
    for (size_t i = 0; i < axes.size(); ++i) coordinate[axes[i]] = digits[i];
  }
  return group;
}

at::Tensor combined(const at::Tensor& total, const at::Tensor& term, Reduction reduction) {
  if (reduction == Reduction::minimum) return total.minimum(term);
  if (reduction == Reduction::maximum) return total.maximum(term);
  return reduction == Reduction::product ? total.mul_(term) : total.add_(term);
}

// Where to add up the terms of `result`, so that a short float is rounded once.
at::Tensor sum_buffer_for(const at::Tensor& result) {
  if (!c10::isReducedFloatingType(result.scalar_type())) return result;
  return at::empty_strided(result.sizes(), result.strides(), result.options().dtype(c10::kFloat));
}

std::string operator_name(Collective collective) {
  return concat(collective == Collective::none ? "headrace" : "headrace_collectives",
                "::", layout::name_of(collective));
}

template <bool OnlyShape>
void move_kernel(const Operator& /*op*/, Stack* stack) {
  const c10::IValue capsule = torch::jit::pop(*stack);
  const Order order = torch::jit::pop(*stack).toIntVector();
  const at::Tensor local_shard = torch::jit::pop(*stack).toTensor();
  const Move& move = move_of(capsule);
  const dispatch::Bypass bypass;
  stack->emplace_back(OnlyShape ? move.allocate(local_shard.options(), order)
                                : move.run(local_shard, order));
}

void define_move(torch::Library& library, Collective collective) {
  const std::string name(layout::name_of(collective));
  library.def(concat(name, "(Tensor shard, int[] order, Capsule move) -> Tensor").c_str());
  library.impl(name.c_str(), c10::DispatchKey::CompositeExplicitAutograd,
               torch::CppFunction::makeFromBoxedFunction<&move_kernel<false>>());
  library.impl(name.c_str(), c10::DispatchKey::Meta,
               torch::CppFunction::makeFromBoxedFunction<&move_kernel<true>>());
}

TORCH_LIBRARY_FRAGMENT(headrace, library) { define_move(library, Collective::none); }

TORCH_LIBRARY_FRAGMENT(headrace_collectives, library) {
  for (const Collective collective : kCollectives) {
    if (collective != Collective::none) define_move(library, collective);
  }
}

}  // namespace

Selection::Selection(const layout::Block& block, int64_t layout::Run::* start) {
  const auto is_broken = [](const auto& runs) { return runs.size() > 1; };
  is_box_ = std::ranges::none_of(block, is_broken);
  is_view_ = std::ranges::all_of(block, is_evenly_spaced);
  for (size_t dim = 0; is_view_ && dim < block.size(); ++dim) {
    const layout::Run& first = block[dim].front();
    const layout::Run& last = block[dim].back();
    ranges_.emplace_back(layout::Range{first.*start, last.*start + last.length - first.*start});
    if (is_broken(block[dim])) {
      windows_.push_back({std::ssize(sizes_), first.length, block[dim][1].*start - first.*start});
      sizes_.push_back(std::ssize(block[dim]));
    }
    sizes_.push_back(first.length);
  }
  if (is_view_) return;
  auto later = std::ranges::count_if(block, is_broken);
  // Indices that are not neighbours put their dimensions first.
  const auto first = std::ranges::find_if(block, is_broken);
  const bool are_apart = !std::all_of(first, first + later, is_broken);
  ptrdiff_t in_front = 0;
  for (const std::vector<layout::Run>& runs : block) {
    sizes_.insert(are_apart && is_broken(runs) ? sizes_.begin() + in_front++ : sizes_.end(),
                  elements_in(layout::Block{runs}));
    if (!is_broken(runs)) {
      ranges_.emplace_back(layout::Range{runs[0].*start, runs[0].length});
      indices_.push_back(std::nullopt);
      continue;
    }
    Sizes shape(later--, 1);  // so that the indices broadcast to every combination
    shape[0] = -1;
    const dispatch::Bypass bypass;
    indices_.push_back(index_of(runs, start).view(shape));
    ranges_.emplace_back();
  }
}

at::Tensor Selection::narrowed(at::Tensor local_shard) const {
  for (int64_t dim = 0; dim < std::ssize(ranges_); ++dim) {
    const std::optional<layout::Range>& range = ranges_[dim];
    if (range && range->length != local_shard.size(dim))
      local_shard = local_shard.slice(dim, range->start, range->end());
  }
  for (const auto& [dim, length, spacing] : windows_)
    local_shard = local_shard.unfold(dim, length, spacing).movedim(-1, dim + 1);
  return local_shard;
}

at::Tensor Selection::read(const at::Tensor& local_shard) const {
  return is_view_ ? narrowed(local_shard) : narrowed(local_shard).index(indices_);
}

void Selection::write(const at::Tensor& local_shard, const at::Tensor& block) const {
  at::Tensor target = narrowed(local_shard);
  if (!is_view_) {
    target.index_put_(indices_, block.to(local_shard.scalar_type()));
  } else if (!target.is_set_to(block)) {
    target.copy_(block);
  }
}

Move::Move(Mesh mesh, std::shared_ptr<RankState> rank, const layout::Hop& hop,
           const std::optional<Coordinate>& coordinate)
    : mesh_(std::move(mesh)),
      hop_(hop),
      collective_(hop.collective),
      reduction_(hop.from.reduction),
      sizes_(hop.to.local_sizes(coordinate.value_or(mesh_.coordinate()))),
      purpose_(concat(layout::name_of(collective_), " from ", describe(hop.from, mesh_.shape()),
                      " to ", placements_of(hop.to, mesh_.shape()))),
      rank_(std::move(rank)) {
  const Coordinate own = coordinate.value_or(mesh_.coordinate());
  const std::vector<int> axes = axes_among(hop.axes, own.size());
  const std::vector<int> reduced = axes_among(hop.reduced(), own.size());
  for (const int axis : reduced) terms_ *= mesh_.shape()[axis];
  if (hop.padded() != 0) padding_ = hop.to.reduction == Reduction::product ? 1 : 0;
  if (collective_ != Collective::none) peers_ = mesh_.along(axes).group().communicator();
  if (collective_ == Collective::all_reduce) return;
  const std::vector<Coordinate> group = group_along(axes, own, mesh_.shape());
  // Every rank must come to the same answer, whatever its own blocks.
  gathers_evenly_ = collective_ == Collective::all_gather;
  const int64_t even = elements_in(layout::block_between(hop, group[0], group[0]));
  for (size_t i = 0; gathers_evenly_ && i < group.size() * group.size(); ++i) {
    const auto block = layout::block_between(hop, group[i / group.size()], group[i % group.size()]);
    gathers_evenly_ = elements_in(block) == even;
  }
  for (const Coordinate& other : group) {
    Partner& partner = partners_.emplace_back();
    if (const auto block = layout::block_between(hop, own, other)) {
      partner.sent.emplace(*block, &layout::Run::source);
    }
    if (const auto block = layout::block_between(hop, other, own)) {
      partner.received.emplace(*block, &layout::Run::target);
    }
    partner.is_first_term =
        std::ranges::all_of(reduced, [&](int axis) { return other[axis] == 0; });
  }
}

AgreedCollectives::AgreedCollectives(size_t& issued) { agreed_collectives() = &issued; }

AgreedCollectives::~AgreedCollectives() { agreed_collectives() = nullptr; }

void AgreedCollectives::count() {
  if (size_t* issued = agreed_collectives()) ++*issued;
}

bool Move::is_linear() const {
  return (reduction_ == Reduction::sum || reduction_ == Reduction::average) &&
         padding_.value_or(0) == 0;
}

std::string Move::rule() const {
  layout::Labels labels = layout::numbered_labels(sizes_.size());
  for (size_t dim = 0; dim < labels.size(); ++dim) {
    if (layout::is_divided(hop_.from.dims[dim]) || layout::is_divided(hop_.to.dims[dim]))
      labels[dim] = layout::kWhole;
  }
  return labels + "->" + labels;
}

c10::intrusive_ptr<Move> Move::resized(int64_t dim, int64_t size) const {
  layout::Hop hop = hop_;
  hop.from.dims[dim] = hop.to.dims[dim] = layout::undivided(size);
  return c10::make_intrusive<Move>(mesh_, rank_, hop);
}

const Move& move_of(const c10::IValue& capsule) {
  return dynamic_cast<const Move&>(dispatch::collective_of(capsule));
}

at::Tensor Move::allocate(const at::TensorOptions& options, const Order& order) const {
  return at::empty_strided(sizes_, layout::dense_strides(sizes_, order), options);
}

std::optional<at::Tensor> Move::view(const at::Tensor& local_shard) const {
  if (collective_ != Collective::none || padding_) return std::nullopt;
  const std::optional<Selection>& sent = partners_[0].sent;
  return sent && sent->is_box() ? std::optional(sent->read(local_shard)) : std::nullopt;
}

at::Tensor Move::run(const at::Tensor& local_shard, const Order& order) const {
  at::Tensor result = allocate(local_shard.options(), order);
  start(local_shard, result)();
  return result;
}

Move::Wait Move::start(const at::Tensor& local_shard, const at::Tensor& result) const {
  if (!peers_) {
    assemble({partners_[0].sent ? partners_[0].sent->read(local_shard) : at::Tensor()}, result);
    return [] {};
  }
  rank_->count(static_cast<Traffic>(collective_));
  if (agreed_collectives() == nullptr) {
    const Identity identity = IdentityScope::current();
    checked_exchange(*peers_,
                     concat(purpose_, " of ", local_shard.scalar_type(),
                            identity == kAnonymous ? "" : concat(" for tensor ", identity)),
                     {TensorList()}, &rank_->plain_operands);
  }
  return collective_ == Collective::all_reduce ? all_reduce(local_shard, result)
                                               : exchange_blocks(local_shard, result);
}

Move::Wait Move::issue(c10::function_ref<comm::Request()> collective) const {
  AgreedCollectives::count();
  comm::Request request;
  communicate([&] { peers_->or_abandon([&] { request = collective(); }); });
  return [this, request = std::move(request)] {
    communicate([&] { peers_->or_abandon([&] { peers_->wait(request); }); });
  };
}

Move::Wait Move::all_reduce(const at::Tensor& local_shard, const at::Tensor& result) const {
  const bool averages = reduction_ == Reduction::average;
  const at::Tensor total = averages ? sum_buffer_for(result) : result;
  if (!total.is_same(local_shard)) total.copy_(local_shard);
  comm::Reduction reduction = comm::Reduction::sum;
  if (reduction_ == Reduction::product) reduction = comm::Reduction::product;
  if (reduction_ == Reduction::minimum) reduction = comm::Reduction::minimum;
  if (reduction_ == Reduction::maximum) reduction = comm::Reduction::maximum;
  Wait wait =
      issue([&] { return peers_->all_reduce(total.as_strided({total.numel()}, {1}), reduction); });
  if (!averages) return wait;
  return [this, wait = std::move(wait), total, result] {
    wait();
    result.copy_(total.div_(terms_));
  };
}

Move::Wait Move::exchange_blocks(const at::Tensor& local_shard, const at::Tensor& result) const {
  const auto lay_out = [&](std::optional<Selection> Partner::* side, size_t count, Sizes& bytes) {
    Sizes counts;
    for (size_t i = 0; i < count; ++i) {
      const std::optional<Selection>& block = partners_[i].*side;
      counts.push_back(block ? layout::product_of(block->sizes()) : 0);
      bytes.push_back(counts.back() * local_shard.element_size());
    }
    const at::Tensor flat = local_shard.new_empty({std::reduce(counts.begin(), counts.end())});
    std::vector<at::Tensor> blocks = flat.split_with_sizes(counts);
    for (size_t i = 0; i < count; ++i) {
      if (const std::optional<Selection>& block = partners_[i].*side)
        blocks[i] = blocks[i].view(block->sizes());
    }
    return std::pair(dispatch::bytes_of(flat), std::move(blocks));
  };
  Sizes sent_bytes;
  Sizes received_bytes;
  const auto sent = lay_out(&Partner::sent, gathers_evenly_ ? 1 : partners_.size(), sent_bytes);
  const auto received = lay_out(&Partner::received, partners_.size(), received_bytes);
  for (size_t i = 0; i < sent.second.size(); ++i) {
    if (partners_[i].sent) sent.second[i].copy_(partners_[i].sent->read(local_shard));
  }
  Wait wait = issue([&] {
    return gathers_evenly_
               ? peers_->all_gather(received.first, sent.first)
               : peers_->all_to_all(received.first, sent.first, received_bytes, sent_bytes);
  });
  return [this, wait = std::move(wait), blocks = received.second, result] {
    wait();
    assemble(blocks, result);
  };
}

// Blocks are by partner. Terms are taken in the order of the ranks, so replicas get the same bits.
void Move::assemble(const std::vector<at::Tensor>& blocks, const at::Tensor& result) const {
  const at::Tensor local_shard = terms_ > 1 ? sum_buffer_for(result) : result;
  if (padding_) local_shard.fill_(*padding_);
  for (size_t i = 0; i < blocks.size(); ++i) {
    const Partner& partner = partners_[i];
    if (!partner.received) continue;
    const Selection& place = *partner.received;
    place.write(local_shard, partner.is_first_term
                                 ? blocks[i]
                                 : combined(place.read(local_shard), blocks[i], reduction_));
  }
  if (reduction_ == Reduction::average && terms_ > 1) local_shard.div_(terms_);
  if (!local_shard.is_same(result)) result.copy_(local_shard);
}

at::Tensor call_move(const c10::intrusive_ptr<Move>& move, const at::Tensor& local_shard,
                     const Order& order) {
  static const std::vector<Operator> operators = [] {
    std::vector<Operator> found;
    found.reserve(kCollectives.size());
    for (const Collective collective : kCollectives) {
      found.push_back(
          c10::Dispatcher::singleton().findSchemaOrThrow(operator_name(collective).c_str(), ""));
    }
    return found;
  }();
  if (std::optional<at::Tensor> view = move->view(local_shard)) return *std::move(view);
  Stack stack{local_shard, order, c10::IValue::make_capsule(move)};
  operators[static_cast<size_t>(move->collective())].callBoxed(stack);
  return std::move(stack[0]).toTensor();
}

}  // namespace headrace::shard
