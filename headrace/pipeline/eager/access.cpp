#include "headrace/pipeline/eager/access.h"

#include "headrace/dispatch/autograd.h"
#include "headrace/graph/graph.h"

namespace headrace::pipeline {
namespace {

const void* storage_behind(const at::Tensor& tensor) {
  return tensor.defined() && tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl()
                                                  : nullptr;
}

}  // namespace

ParameterAccess::ParameterAccess(const graph::Subject& subject, const Coordinator& coordinator,
                                 const Holdings& holdings) {
  for (const graph::NamedTensor& entry : holdings.parameters()) {
    if (coordinator.replica_peers().ranks() > 1 || holdings.holders(entry.name).size() > 1)
      shared_.emplace_back(entry, dispatch::version_of(entry.tensor));
  }
  for (const auto& [name, tensor] : subject.state) absent_.emplace(storage_behind(tensor), name);
  for (const auto& [name, tensor] : subject.state) {
    if (holdings.holds(coordinator.rank(), name)) absent_.erase(storage_behind(tensor));
  }
  absent_.erase(nullptr);
}

void ParameterAccess::check_reads(const dispatch::Stack& arguments) const {
  const auto check = [this](const at::Tensor& tensor) {
    const auto found = absent_.find(storage_behind(tensor));
    if (found == absent_.end()) return;
    fail("Pipeline: a layer reads \"", found->second, "\", which it does not register and only ",
         "another process holds. Register it in that layer too, or use compile=True.");
  };
  for (const c10::IValue& argument : arguments) graph::for_each_tensor(argument, check);
}

void ParameterAccess::check_unwritten() const {
  for (const auto& [entry, version] : shared_) {
    if (dispatch::version_of(entry.tensor) == version) continue;
    fail("Pipeline: a layer writes to the parameter \"", entry.name, "\", of which other ",
         "processes have copies. Write to it outside the model, on every rank.");
  }
}

}  // namespace headrace::pipeline
