// What all ranks of a group do together. Each calls them in the same order, one at a time.
// When one returns, the caller may write to the tensors that it gave.
#pragma once

#include <cstdint>
#include <vector>

#include "headrace/comm/peers.h"

namespace headrace::comm {

/// Collectives use the tags from here on.
inline constexpr Tag kFirstCollectiveTag = Tag{1} << 62U;

/// Gives each rank its entry of `messages`, and returns theirs by rank. It hands on their errors
/// and does not throw them. This rank's own entry comes back as it is.
std::vector<Message> all_to_all(Peers& peers, std::vector<Message> messages);

/// As `all_to_all` with one message for all.
std::vector<Message> all_gather(Peers& peers, const Message& message);

Message broadcast(Peers& peers, int root, const Message& message);

enum class Combine : std::uint8_t { sum, product, minimum, maximum };

/// In place, for a dense tensor. Every rank gets the same bits, whatever the timing.
void all_reduce(Peers& peers, const at::Tensor& tensor, Combine combine = Combine::sum);

}  // namespace headrace::comm
