#include "headrace/comm/group.h"

#include "headrace/comm/launcher.h"
#include "headrace/comm/message.h"
#include "headrace/comm/spawn.h"

namespace headrace {

std::optional<Group> Group::world() {
  if (std::optional<Group> spawned = comm::spawned_group()) return spawned;
  return comm::launched_group();
}

int Group::rank() const { return communicator_->rank(); }

int Group::size() const { return communicator_->ranks(); }

at::Tensor Group::broadcast(const at::Tensor& tensor) const {
  return comm::broadcast(*communicator_, {.tensors = {tensor.detach().clone()}}).tensors.at(0);
}

Group Group::subgroup(const std::vector<int>& ranks) const {
  return Group(communicator_->among(ranks));
}

}  // namespace headrace
