#include "headrace/runtime/flat_collectives.h"

#include <ATen/ceil_div.h>

#include <algorithm>
#include <utility>

namespace headrace::runtime {
namespace {

using dispatch::TensorType;

constexpr int64_t kShardAlignment = 64;

TensorType chunk_type(const Chunked& tensor, int64_t ranks) {
  c10::DimVector sizes = tensor.whole.sizes;
  sizes[tensor.dim] = at::ceil_div<int64_t>(sizes[tensor.dim], ranks);
  return TensorType::contiguous(sizes, tensor.whole.dtype, tensor.whole.device);
}

}  // namespace

at::Tensor Chunked::shard_in(const at::Tensor& tensor, int rank, int ranks) const {
  const auto chunk = at::ceil_div<int64_t>(whole.sizes[dim], ranks);
  return tensor.slice(dim, rank * chunk, (rank + 1) * chunk);
}

FlatBuffer::FlatBuffer(std::vector<Chunked> tensors, int ranks, compile::Arena& arena,
                       const at::Tensor& lone)
    : tensors_(std::move(tensors)), ranks_(ranks), arena_(&arena) {
  for (const Chunked& tensor : tensors_) {
    offsets_.push_back(row_bytes_);
    const int64_t bytes = chunk_type(tensor, ranks).extent_bytes();
    row_bytes_ += tensors_.size() == 1 ? bytes : at::round_up(bytes, kShardAlignment);
  }
  const int64_t size = ranks * row_bytes_;
  bytes_ =
      lone.defined() && is_whole() && lone.storage_offset() == 0 &&
              tensors_[0].whole.describes(lone) && std::cmp_equal(lone.nbytes(), size)
          ? dispatch::bytes_of(lone)
          : arena.allocate(TensorType::contiguous({size}, c10::kByte, tensors_[0].whole.device));
}

bool FlatBuffer::is_whole() const {
  return tensors_.size() == 1 && tensors_[0].dim == 0 && tensors_[0].whole.is_contiguous();
}

// By rank.
at::Tensor FlatBuffer::chunks(size_t tensor) const {
  TensorType type = chunk_type(tensors_[tensor], ranks_);
  type.sizes.insert(type.sizes.begin(), ranks_);
  type.strides.insert(type.strides.begin(), row_bytes_ / type.item_bytes());
  return dispatch::tensor_over(bytes_.storage(),
                               type.at_offset(offsets_[tensor] / type.item_bytes()));
}

at::Tensor FlatBuffer::shard(size_t tensor, int rank) const {
  const auto& [whole, dim] = tensors_[tensor];
  const at::Tensor padded = chunks(tensor)[rank];
  return padded.slice(dim, 0, std::max<int64_t>(whole.sizes[dim] - (rank * padded.size(dim)), 0));
}

// The full chunks are one block, and a short one is another.
void FlatBuffer::pair_blocks(
    size_t tensor, const at::Tensor& whole,
    c10::function_ref<void(const at::Tensor&, const at::Tensor&)> visit) const {
  const int64_t dim = tensors_[tensor].dim;
  const at::Tensor all = chunks(tensor);
  const int64_t chunk = all.size(dim + 1);
  const int64_t full = whole.size(dim) / chunk;
  visit(all.narrow(0, 0, full),
        whole.narrow(dim, 0, full * chunk).unflatten(dim, {full, chunk}).movedim(dim, 0));
  if (full * chunk < whole.size(dim))
    visit(shard(tensor, static_cast<int>(full)), whole.slice(dim, full * chunk));
}

void FlatBuffer::write(size_t tensor, const at::Tensor& whole) const {
  if (whole.defined() && whole.is_alias_of(bytes_)) return;
  // Padding is summed too, and old bits there could be slow to add.
  const Chunked& own = tensors_[tensor];
  const bool is_full = whole.defined() && own.whole.sizes[own.dim] % ranks_ == 0;
  const int64_t begin = offsets_[tensor] + (is_full ? own.whole.extent_bytes() / ranks_ : 0);
  const int64_t end = tensor + 1 < offsets_.size() ? offsets_[tensor + 1] : row_bytes_;
  if (begin < end) bytes_.view({ranks_, row_bytes_}).slice(1, begin, end).zero_();
  if (whole.defined())
    pair_blocks(tensor, whole, [](const auto& flat, const auto& block) { flat.copy_(block); });
}

at::Tensor FlatBuffer::read(size_t tensor) const {
  if (is_whole()) return dispatch::tensor_over(bytes_.storage(), tensors_[0].whole);
  at::Tensor whole = arena_->allocate(tensors_[tensor].whole);
  pair_blocks(tensor, whole, [](const auto& flat, const auto& block) { block.copy_(flat); });
  return whole;
}

AllGather::AllGather(const comm::Communicator& peers, std::vector<Chunked> tensors,
                     const std::vector<at::Tensor>& shards, compile::Arena& arena)
    : peers_(peers), buffer_(std::move(tensors), peers.ranks(), arena) {
  for (size_t i = 0; i < shards.size(); ++i) buffer_.shard(i, peers.rank()).copy_(shards[i]);
  request_ = peers.all_gather(buffer_.bytes(), buffer_.bytes().chunk(peers.ranks())[peers.rank()]);
}

void AllGather::wait() { peers_.wait(std::exchange(request_, {})); }

at::Tensor AllGather::read(size_t tensor) {
  wait();
  return buffer_.read(tensor);
}

ReduceScatter::ReduceScatter(const comm::Communicator& peers, const std::vector<Chunked>& tensors,
                             std::vector<at::Tensor> terms, compile::Arena& arena)
    : peers_(peers), buffer_(tensors, peers.ranks(), arena, terms[0]) {
  for (size_t i = 0; i < terms.size(); ++i) buffer_.write(i, std::exchange(terms[i], {}));
  request_ = peers.reduce_scatter(buffer_.bytes().view(tensors[0].whole.dtype));
}

at::Tensor ReduceScatter::read(size_t tensor) {
  peers_.wait(std::exchange(request_, {}));
  return buffer_.shard(tensor, peers_.rank());
}

}  // namespace headrace::runtime
