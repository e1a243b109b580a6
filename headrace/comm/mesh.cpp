#include "headrace/comm/mesh.h"

#include <algorithm>
#include <set>
#include <utility>

#include "headrace/comm/communicator.h"

namespace headrace {
namespace {

Group group_or_default(std::optional<Group> group) {
  if (!group) group = Group::world();
  return group ? *std::move(group) : comm::lone_group();
}

void check_mesh_shape(const std::vector<int>& shape, int ranks) {
  double size = 1;
  for (const int extent : shape) size *= extent;
  if (std::ranges::any_of(shape, [](int extent) { return extent < 1; })) {
    fail<ArgumentError>("Mesh: the shape (", join(shape), ") has an axis without ranks.");
  }
  if (size == ranks) return;
  fail<ArgumentError>("Mesh: the shape (", join(shape), ") holds ", counted(size, "rank"),
                      ", but the group has ", ranks, ". Start that many with spawn, torchrun or ",
                      "mpirun, or change the shape.");
}

void check_axis_names(const std::vector<std::string>& names, size_t axes) {
  if (names.empty() ||
      (names.size() == axes && std::set(names.begin(), names.end()).size() == axes)) {
    return;
  }
  fail<ArgumentError>("Mesh: got the names (", join(names), ") for a shape of ",
                      counted(axes, "dimension"), ". Give each axis a name of its own.");
}

}  // namespace

Mesh::Mesh(std::vector<int> shape, std::vector<std::string> names, std::optional<Group> group)
    : shape_(std::move(shape)),
      names_(std::move(names)),
      group_(group_or_default(std::move(group))) {
  check_mesh_shape(shape_, group_.size());
  check_axis_names(names_, shape_.size());
}

std::vector<int> Mesh::coordinate() const {
  std::vector<int> indices(shape_.size());
  int rest = group_.rank();
  for (size_t axis = shape_.size(); axis-- > 0; rest /= shape_[axis]) {
    indices[axis] = rest % shape_[axis];
  }
  return indices;
}

std::optional<int> Mesh::axis(const std::string& name) const {
  const auto found = std::ranges::find(names_, name);
  if (found == names_.end()) return std::nullopt;
  return static_cast<int>(found - names_.begin());
}

Mesh Mesh::along(const std::vector<int>& axes) const {
  const std::vector<int> own = coordinate();
  std::vector<int> shape;
  std::vector<std::string> names;
  std::vector<int> ranks{group_.rank()};
  for (const int axis : axes) {
    if (axis < 0 || axis >= std::ssize(shape_) || std::ranges::count(axes, axis) > 1) {
      fail<ArgumentError>("Mesh: (", join(axes), ") are not distinct axes of the shape (",
                          join(shape_), ").");
    }
    int stride = 1;
    for (size_t inner = axis + 1; inner < shape_.size(); ++inner) stride *= shape_[inner];
    for (const int rank : std::exchange(ranks, {})) {
      for (int i = 0; i < shape_[axis]; ++i) ranks.push_back(rank + ((i - own[axis]) * stride));
    }
    shape.push_back(shape_[axis]);
    if (!names_.empty()) names.push_back(names_[axis]);
  }
  return Mesh(std::move(shape), std::move(names), group_.subgroup(ranks));
}

Mesh Mesh::operator[](const std::string& name) const {
  if (const std::optional<int> found = axis(name)) return along({*found});
  fail<ArgumentError>("Mesh: no axis is named \"", name, "\". ",
                      names_.empty() ? "Pass `names` when you make the mesh."
                                     : concat("The names are ", join(names_), "."));
}

bool Mesh::operator==(const Mesh& other) const {
  if (shape_ != other.shape_ || names_ != other.names_) return false;
  return std::ranges::all_of(comm::first_ranks(group_.size()), [&](int rank) {
    return group_.communicator()->world_rank(rank) == other.group_.communicator()->world_rank(rank);
  });
}

}  // namespace headrace
