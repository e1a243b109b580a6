// The ranks of a group, laid out along named axes.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "headrace/comm/group.h"

namespace headrace {

class Mesh {
 public:
  /// Ranks fill it with the last axis fastest. The group is by default the world, or this rank
  /// alone. Throws `ArgumentError` unless the shape holds exactly the group's ranks.
  explicit Mesh(std::vector<int> shape, std::vector<std::string> names = {},
                std::optional<Group> group = std::nullopt);

  [[nodiscard]] const std::vector<int>& shape() const { return shape_; }
  [[nodiscard]] const std::vector<std::string>& names() const { return names_; }
  [[nodiscard]] const Group& group() const { return group_; }
  /// This rank's index along each axis.
  [[nodiscard]] std::vector<int> coordinate() const;
  [[nodiscard]] std::optional<int> axis(const std::string& name) const;

  /// The part of the mesh that runs through this rank along those axes.
  [[nodiscard]] Mesh along(const std::vector<int>& axes) const;
  /// Throws `ArgumentError` for a name that no axis has.
  [[nodiscard]] Mesh operator[](const std::string& name) const;

  /// The same ranks in the same shape, under the same names.
  bool operator==(const Mesh& other) const;

 private:
  std::vector<int> shape_;
  std::vector<std::string> names_;
  Group group_;
};

}  // namespace headrace
