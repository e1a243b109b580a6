#include "headrace/checkpoint/checkpoint.h"

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <malloc.h>

#include <algorithm>
#include <span>

#include "headrace/base/text.h"
#include "headrace/dispatch/sharded.h"
#include "headrace/dispatch/withholding.h"

namespace headrace::checkpoint {

std::vector<Entry> entries_of(const NamedTensors& tensors, const NamedTensors& more) {
  std::vector<Entry> entries;
  std::unordered_map<const void*, size_t> positions;
  for (const NamedTensors* list : {&tensors, &more}) {
    for (const auto& [name, tensor] : *list) {
      if (!tensor.defined()) continue;
      const auto [found, is_new] = positions.emplace(tensor.unsafeGetTensorImpl(), entries.size());
      if (is_new) entries.push_back({.tensor = tensor});
      entries[found->second].names.push_back(name);
    }
  }
  return entries;
}

EntryFinder::EntryFinder(const std::vector<Entry>& entries) {
  for (const Entry& entry : entries) entries_[entry.tensor.unsafeGetTensorImpl()] = &entry;
}

const Entry* EntryFinder::operator()(const at::Tensor& tensor) const {
  const auto found = entries_.find(tensor.unsafeGetTensorImpl());
  return found == entries_.end() ? nullptr : found->second;
}

void overwrite(at::Tensor to, at::Tensor from) {
  dispatch::give_back(to);
  const c10::InferenceMode inference(to.is_inference());
  const c10::NoGradGuard no_grad;
  for (int64_t dim = 0; dim < to.dim(); ++dim) {
    if (to.stride(dim) != 0 || to.size(dim) <= 1) continue;
    to = to.narrow(dim, 0, 1);
    from = from.narrow(dim, 0, 1);
  }
  to.copy_(from);
}

void release_memory_of_whole(const at::Tensor& tensor) {
  constexpr size_t kLeastBytes = 256 * 1024;
  if (dispatch::is_sharded(tensor) && tensor.nbytes() >= kLeastBytes) malloc_trim(0);
}

std::string some_of(const std::vector<std::string>& names) {
  const size_t shown = std::min<size_t>(names.size(), 3);
  return concat('"', join(std::span(names).first(shown), "\", \""), '"',
                shown < names.size() ? concat(" and ", names.size() - shown, " more") : "");
}

}  // namespace headrace::checkpoint
