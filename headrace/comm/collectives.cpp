#include "headrace/comm/collectives.h"

#include <ATen/ops/maximum.h>
#include <ATen/ops/minimum.h>

#include <array>
#include <utility>

#include "headrace/base/error.h"
#include "headrace/dispatch/copies.h"
#include "headrace/dispatch/interceptor.h"
#include "headrace/dispatch/tensor_type.h"

namespace headrace::comm {
namespace {

// Each kind has its own, so that ranks in different collectives never take each other's messages.
constexpr Tag kExchangeTag = kFirstCollectiveTag;
constexpr Tag kBroadcastTag = kFirstCollectiveTag + 1;
constexpr Tag kReductionTag = kFirstCollectiveTag + 2;

// Up to here, one round in which everyone gets everything beats two rounds of slices.
constexpr size_t kWholeReductionBytes = 64 * 1024;

// Every rank takes the pairs in one order, by lower rank and then higher, and the lower sends
// first.
std::vector<Transfer> pairwise_order(const Peers& peers, Tag tag) {
  std::vector<Transfer> order;
  for (int peer = 0; peer < peers.ranks(); ++peer) {
    if (peer == peers.rank()) continue;
    order.push_back({.peer = peer, .tag = tag, .is_sent = peers.rank() < peer});
    order.push_back({.peer = peer, .tag = tag, .is_sent = peers.rank() > peer});
  }
  return order;
}

std::vector<Message> exchange(Peers& peers, Tag tag, std::vector<Message> messages) {
  if (peers.is_ordered()) peers.follow(pairwise_order(peers, tag));
  for (int step = 1; step < peers.ranks(); ++step) {
    const int peer = (peers.rank() + step) % peers.ranks();
    peers.send(peer, tag, std::move(messages[peer]));
  }
  for (int peer = 0; peer < peers.ranks(); ++peer) {
    if (peer != peers.rank()) messages[peer] = peers.receive(peer, tag);
  }
  peers.reclaim();
  return messages;
}

// Gives each rank its piece. Throws on every rank unless all agree about the call.
std::vector<at::Tensor> trade_pieces(Peers& peers, std::vector<at::Tensor> pieces,
                                     const std::string& call) {
  const c10::Device device = pieces.front().device();
  std::vector<Message> messages;
  messages.reserve(pieces.size());
  for (const at::Tensor& piece : pieces) messages.push_back({.tensors = {piece}, .text = call});
  messages = exchange(peers, kReductionTag, std::move(messages));
  for (int rank = 0; rank < peers.ranks(); ++rank) {
    if (messages[rank].error) std::rethrow_exception(messages[rank].error);
    if (messages[rank].text != messages[0].text) {
      fail<ArgumentError>("all_reduce: rank ", peers.world_rank(0), " asks for ", messages[0].text,
                          ", but rank ", peers.world_rank(rank), " for ", messages[rank].text, ".");
    }
    pieces[rank] = dispatch::bring_to(messages[rank].tensors.at(0), device);
  }
  return pieces;
}

void combine_into(at::Tensor& total, const at::Tensor& term, Combine combine) {
  if (combine == Combine::sum) total.add_(term);
  if (combine == Combine::product) total.mul_(term);
  if (combine == Combine::minimum) at::minimum_out(total, total, term);
  if (combine == Combine::maximum) at::maximum_out(total, total, term);
}

// In the order of the ranks, and rounded to a short float only once. It overwrites the first term.
at::Tensor fold_terms(const std::vector<at::Tensor>& terms, Combine combine) {
  const c10::ScalarType dtype = terms.front().scalar_type();
  const bool is_short = terms.size() > 2 && c10::isReducedFloatingType(dtype);
  at::Tensor total = is_short ? terms.front().to(c10::kFloat) : terms.front();
  for (size_t i = 1; i < terms.size(); ++i) combine_into(total, terms[i], combine);
  return total;
}

std::string describe_reduction(const at::Tensor& tensor, Combine combine) {
  constexpr std::array kNames{"sum", "product", "minimum", "maximum"};
  return concat("the ", kNames.at(static_cast<size_t>(combine)), " of ",
                dispatch::TensorType::contiguous(tensor.sizes(), tensor.scalar_type(), c10::kCPU));
}

void reduce_flat(Peers& peers, const at::Tensor& flat, Combine combine, const std::string& call) {
  const auto ranks = static_cast<size_t>(peers.ranks());
  if (flat.nbytes() * (ranks - 1) <= kWholeReductionBytes) {
    flat.copy_(fold_terms(trade_pieces(peers, std::vector(ranks, flat), call), combine));
    return;
  }
  const std::vector<at::Tensor> slices = flat.tensor_split(peers.ranks());
  const at::Tensor& own = slices[peers.rank()];
  own.copy_(fold_terms(trade_pieces(peers, slices, call), combine));
  const std::vector<at::Tensor> totals = trade_pieces(peers, std::vector(ranks, own), call);
  for (size_t rank = 0; rank < ranks; ++rank) slices[rank].copy_(totals[rank]);
}

}  // namespace

std::vector<Message> all_to_all(Peers& peers, std::vector<Message> messages) {
  if (std::ssize(messages) != peers.ranks()) {
    fail<ArgumentError>("all_to_all: got ", counted(messages.size(), "message"), " for ",
                        counted(peers.ranks(), "rank"), ".");
  }
  return exchange(peers, kExchangeTag, std::move(messages));
}

std::vector<Message> all_gather(Peers& peers, const Message& message) {
  return all_to_all(peers, std::vector(peers.ranks(), message));
}

Message broadcast(Peers& peers, int root, const Message& message) {
  if (peers.rank() != root) return peers.receive(root, kBroadcastTag);
  for (int peer = 0; peer < peers.ranks(); ++peer) {
    if (peer != root) peers.send(peer, kBroadcastTag, message);
  }
  peers.reclaim();
  return message;
}

void all_reduce(Peers& peers, const at::Tensor& tensor, Combine combine) {
  if (!tensor.defined() || !dispatch::is_plain(tensor)) {
    fail<ArgumentError>("all_reduce: needs a dense tensor, not ", tensor.toString(), ".");
  }
  if (peers.ranks() == 1) return;
  const dispatch::Bypass bypass;
  // Ranks may differ in their strides.
  const at::Tensor packed = tensor.contiguous();
  reduce_flat(peers, packed.view(-1), combine, describe_reduction(tensor, combine));
  if (!packed.is_same(tensor)) tensor.copy_(packed);
  if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
}

}  // namespace headrace::comm
