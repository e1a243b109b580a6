#include "headrace/shard/grid.h"

#include <algorithm>
#include <utility>

#include "headrace/comm/communicator.h"
#include "headrace/shard/move.h"

namespace headrace::shard {
namespace {

// Of each kind. Shapes and indices that keep changing must not fill the memory.
constexpr size_t kMostRemembered = 20'000;

uint64_t next_id() {
  static std::atomic<uint64_t> last;
  return ++last;
}

template <class Map>
Map& with_room(Map& map) {
  if (map.size() >= kMostRemembered) map.clear();
  return map;
}

}  // namespace

c10::IValue& Invocation::operator[](std::string_view argument) const {
  return stack.at(op.schema().argumentIndexWithName(argument).value());
}

at::Tensor Invocation::optional_tensor(std::string_view argument) const {
  return has(argument) ? tensor(argument) : at::Tensor();
}

bool Invocation::has(std::string_view argument) const {
  return op.schema().argumentIndexWithName(argument) && !(*this)[argument].isNone();
}

std::shared_ptr<Grid> Grid::of(const Mesh& mesh) {
  RankState& state = *RankState::current();
  const std::scoped_lock lock(state.mutex);
  std::erase_if(state.grids, [](const auto& grid) { return grid.expired(); });
  for (const std::weak_ptr<Grid>& weak : state.grids) {
    std::shared_ptr<Grid> grid = weak.lock();
    if (grid && grid->mesh_ == mesh && grid->coordinate_ == mesh.coordinate()) return grid;
  }
  auto grid = std::make_shared<Grid>(mesh);
  state.grids.emplace_back(grid);
  return grid;
}

Grid::Grid(const Mesh& mesh)
    : mesh_(mesh), coordinate_(mesh.coordinate()), rank_(RankState::current()), id_(next_id()) {
  if (shape().size() > sizeof(layout::Axes) * 8) {
    fail<ArgumentError>("A mesh for sharded tensors has at most 64 axes, not ", shape().size(),
                        '.');
  }
  dispatch::intercept_sharded_tensors();
}

Grid::~Grid() = default;

std::string Grid::describe() const {
  std::vector<int> ranks(mesh_.group().size());
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    ranks[rank] = mesh_.group().communicator()->world_rank(rank);
  }
  return concat("Mesh([", join(shape()), "], [", join(mesh_.names()), "]) of ranks [", join(ranks),
                ']');
}

SpecPointer Grid::spec(const Layout& layout, const Sizes& strides, int64_t offset) {
  const std::scoped_lock lock(mutex_);
  const auto key = std::tie(layout, strides, offset);
  if (const auto found = specs_.find(key); found != specs_.end()) return found->second;
  auto spec = std::make_shared<Spec>(Spec{.id = next_id(),
                                          .layout = layout,
                                          .sizes = layout.sizes(),
                                          .strides = strides,
                                          .offset = offset,
                                          .local_sizes = layout.local_sizes(coordinate_)});
  spec->order = layout::order_of(spec->sizes, strides);
  spec->local_strides = layout::dense_strides(spec->local_sizes, spec->order);
  return with_room(specs_)[key] = std::move(spec);
}

SpecPointer Grid::dense_spec(const Layout& layout, const Order& order) {
  return spec(layout, layout::dense_strides(layout.sizes(), order), 0);
}

Grid::Moves Grid::moves(const Layout& from, const Layout& to) {
  const std::scoped_lock lock(mutex_);
  const auto key = std::tie(from, to);
  if (const auto found = moves_.find(key); found != moves_.end()) return found->second;
  Moves moves;
  for (const layout::Hop& hop : layout::route(from, to, shape())) {
    moves.push_back(c10::make_intrusive<Move>(mesh_, rank_, hop));
  }
  return with_room(moves_)[key] = std::move(moves);
}

at::Tensor Grid::move(const at::Tensor& local_shard, const Layout& from, const Layout& to,
                      const Order& order) {
  at::Tensor moved = local_shard;
  if (from == to) return moved;
  for (const c10::intrusive_ptr<Move>& each : moves(from, to))
    moved = call_move(each, moved, order);
  return moved;
}

std::shared_ptr<const Plan> Grid::find_plan(std::string_view key) {
  const std::scoped_lock lock(mutex_);
  const auto found = plans_.find(key);
  return found != plans_.end() ? found->second : nullptr;
}

std::shared_ptr<const Plan> Grid::add_plan(std::string_view key, Plan plan) {
  const std::scoped_lock lock(mutex_);
  return with_room(plans_)[std::string(key)] = std::make_shared<const Plan>(std::move(plan));
}

}  // namespace headrace::shard
