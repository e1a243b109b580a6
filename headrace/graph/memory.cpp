#include "headrace/graph/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <memory>
#include <span>
#include <utility>

#include "headrace/base/error.h"

namespace headrace::graph {
namespace {

int64_t first_byte(const TensorType& type) { return type.offset * type.item_bytes(); }

int64_t end_of(const Memory::Region& region) { return region.begin + region.type.extent_bytes(); }

bool contains(const Memory::Region& region, const TensorType& type) {
  const int64_t begin = first_byte(type);
  return type.numel() == 0 ||
         (begin >= region.begin && begin + type.extent_bytes() <= end_of(region) &&
          region.begin % type.item_bytes() == 0);
}

// All of the tensor's storage, in the tensor's own shape if it reaches that far.
TensorType whole_storage(const at::Tensor& tensor) {
  const TensorType type = TensorType::of(tensor);
  const auto bytes = static_cast<int64_t>(tensor.storage().nbytes());
  return type.offset == 0 && type.extent_bytes() == bytes
             ? type
             : TensorType::contiguous({bytes}, c10::kByte, type.device);
}

// Most are never touched, so whole pages are given back, and read as zeros after that.
void clear_fresh(const at::Tensor& tensor) {
  constexpr size_t kBlock = size_t{64} * 1024;
  if (!dispatch::is_plain(tensor) || tensor.is_meta()) return;
  if (!tensor.is_cpu()) {
    tensor.zero_();
    return;
  }
  const std::span bytes(static_cast<char*>(tensor.storage().mutable_data()),
                        tensor.storage().nbytes());
  void* pages = bytes.data();
  size_t size = bytes.size();
  if (std::align(kBlock, kBlock, pages, size) != nullptr &&
      madvise(pages, size - (size % kBlock), MADV_DONTNEED) == 0) {
    std::ranges::fill(bytes.first(bytes.size() - size), 0);
    std::ranges::fill(bytes.last(size % kBlock), 0);
  } else {
    std::ranges::fill(bytes, 0);
  }
}

}  // namespace

Memory::Block& Memory::block_of(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  const auto found = blocks_.find(storage.unsafeGetStorageImpl());
  if (found != blocks_.end()) return found->second;
  Block block{.storage = storage.getWeakStorageImpl(),
              .regions = decltype(Block::regions)(&heap_),
              .tensors = decltype(Block::tensors)(&heap_)};
  return blocks_.emplace(storage.unsafeGetStorageImpl(), std::move(block)).first->second;
}

ValueId Memory::add_value(Source source, const TensorType& type) {
  source.value = capture_.graph.add_value(type);
  Value& value = capture_.graph.values[source.value];
  value.depends_on_weights = source.is_parameter || source.kind == Source::Kind::cotangent;
  value.depends_on_buffers = source.kind == Source::Kind::state;
  value.depends_on_batch = source.kind == Source::Kind::argument;
  return capture_.sources.emplace_back(std::move(source)).value;
}

void Memory::add_source(Source source, const at::Tensor& tensor) {
  const TensorType type = TensorType::of(tensor);
  Block& block = block_of(tensor);
  block.is_phantom = dispatch::is_phantom(tensor);
  block.tensors.emplace_back(tensor);
  source.requires_grad = tensor.requires_grad();
  block.regions.push_back({.begin = first_byte(type),
                           .type = type.at_offset(0),
                           .value = add_value(std::move(source), type),
                           .source = capture_.sources.size() - 1});
}

// What is read of it before it is written becomes a literal, on which all ranks must agree.
void Memory::add_allocation(const at::Tensor& tensor, bool has_values) {
  if (!has_values) clear_fresh(tensor);
  Block& block = block_of(tensor);
  block.is_own = block.is_own || block.regions.empty();
  add_view(tensor);
}

void Memory::add_view(const at::Tensor& tensor) { block_of(tensor).tensors.emplace_back(tensor); }

at::Tensor Memory::make(const Ref& ref) {
  const TensorType& type = capture_.graph.type(ref.value);
  at::Tensor tensor = dispatch::view_of(dispatch::make_phantom(type), ref.type);
  Block& block = block_of(tensor);
  block.is_own = block.is_phantom = true;
  block.regions.push_back({.type = type, .value = ref.value});
  block.tensors.emplace_back(tensor);
  return tensor;
}

void Memory::move(const at::Tensor& tensor, ValueId value) {
  const at::Tensor fresh = make(capture_.graph.ref(value));
  dispatch::rebind(tensor, fresh.storage(), TensorType::of(fresh));
  add_view(tensor);
}

Memory::Region& Memory::add_constant(const at::Tensor& tensor) {
  // A view made before the capture passes its gradient on to its base.
  const at::Tensor root =
      tensor.is_leaf() || !tensor.is_view() ? tensor : at::Tensor(tensor._base());
  if (!root.is_leaf()) {
    fail<CaptureError>("it reads a tensor of shape ", root.sizes(), " that was computed earlier ",
                       "and requires grad. Pass it as an argument, or detach it.");
  }
  if (!root.storage().resizable()) borrowed_[capture_.sources.size()] = dispatch::snapshot(root);
  add_source({.kind = Source::Kind::constant,
              .index = constants_.size(),
              .name = "constant",
              .is_parameter = root.requires_grad()},
             root);
  constants_.push_back(root);
  capture_.graph.values.back().depends_on_buffers = true;
  return block_of(root).regions.back();
}

Memory::Region& Memory::region_of(const at::Tensor& tensor) {
  Block& block = block_of(tensor);
  if (!block.is_phantom && dispatch::is_phantom(tensor)) {
    fail<CarriedState>(
        "it reads a tensor that it kept from an earlier micro-batch, or from a call that failed, ",
        "and that has no data. Pass that tensor as an argument and return it.");
  }
  if (block.is_own && block.regions.empty()) block.regions.push_back({});
  if (block.is_own && block.regions.front().value == kBlank) {
    block.regions.front().type = whole_storage(tensor);
  }
  const TensorType type = TensorType::of(tensor);
  Region* found = nullptr;
  for (Region& region : block.regions) {
    const bool exact = region.begin == first_byte(type) && region.type == type.at_offset(0);
    if (exact) return region;
    if (found == nullptr && contains(region, type)) found = &region;
  }
  if (found != nullptr) return *found;
  if (block.is_own || block.is_phantom) {
    fail<CaptureError>("it makes a view, ", type, ", that reaches past its tensor.");
  }
  return add_constant(tensor);
}

void Memory::meet(const at::Tensor& tensor) {
  if (!block_of(tensor).is_own) region_of(tensor);
}

Ref Memory::peek(const at::Tensor& tensor) {
  const Region& region = region_of(tensor);
  const TensorType type = TensorType::of(tensor);
  const int64_t offset = type.numel() == 0 ? 0 : type.offset - (region.begin / type.item_bytes());
  return {.value = region.value, .type = type.at_offset(offset)};
}

Ref Memory::read(const at::Tensor& tensor) {
  if (Region& region = region_of(tensor); region.value == kBlank) {
    const at::Tensor copy =
        dispatch::snapshot(dispatch::tensor_over(tensor.storage(), region.type));
    region.value = capture_.graph.add_value(region.type);
    add_literal(region.value, copy);
  }
  return peek(tensor);
}

void Memory::write(const at::Tensor& tensor, ValueId value) {
  region_of(tensor).value = value;
  if (Block& block = block_of(tensor); block.is_own && !block.is_phantom) {
    dispatch::withhold_data(tensor.storage());
    block.is_phantom = true;
  }
}

void Memory::add_literal(ValueId value, const at::Tensor& contents) {
  capture_.sources.push_back({.kind = Source::Kind::constant,
                              .index = constants_.size(),
                              .value = value,
                              .name = "literal",
                              .is_temporary = true});
  constants_.push_back(contents);
}

std::vector<Update> Memory::updates() {
  std::vector<Update> updates;
  for (const auto& [storage, block] : blocks_) {
    for (const Region& region : block.regions) {
      if (!region.source) continue;
      Source& source = capture_.sources[*region.source];
      // A constant that only the capture still holds was a temporary of the model's.
      if (source.kind == Source::Kind::constant &&
          dispatch::is_sole_owner(constants_[source.index])) {
        source.is_temporary = true;
        const auto copy = borrowed_.find(*region.source);
        if (copy != borrowed_.end() && !source.requires_grad)
          constants_[source.index] = copy->second;
        continue;
      }
      const ValueId value = region.replacement != kBlank ? region.replacement : region.value;
      if (value == source.value) continue;
      const auto overlaps = [&](const Region& other) {
        return &other != &region && other.begin < end_of(region) && region.begin < end_of(other);
      };
      if (std::ranges::any_of(block.regions, overlaps)) {
        fail<CaptureError>("it writes to \"", source.name, "\", which shares memory with another ",
                           "of its tensors. Give each its own, with clone().");
      }
      updates.push_back({.source = *region.source, .ref = capture_.graph.ref(value)});
    }
  }
  std::ranges::sort(updates, {}, &Update::source);
  return updates;
}

std::vector<Survivor> Memory::survivors() const {
  std::vector<Survivor> found;
  for (const auto& [storage, block] : blocks_) {
    if (!block.is_phantom || block.storage.expired()) continue;
    found.push_back({.value = block.regions.front().value,
                     .storage = storage,
                     .tensors = {block.tensors.begin(), block.tensors.end()}});
  }
  std::ranges::sort(found, {}, &Survivor::value);
  return found;
}

}  // namespace headrace::graph
