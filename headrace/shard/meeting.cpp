#include "headrace/shard/meeting.h"

#include <atomic>
#include <utility>

#include "headrace/comm/collectives.h"

namespace headrace::shard {
namespace {

std::atomic<void (*)(c10::function_ref<void()>)> trade_wrapper{
    [](c10::function_ref<void()> wait) { wait(); }};

}  // namespace

std::vector<Parcel> trade(comm::Peers& peers, const std::string& purpose,
                          std::vector<Parcel> parcels) {
  std::vector<comm::Message> messages;
  messages.reserve(parcels.size());
  for (Parcel& parcel : parcels) {
    messages.push_back({.tensors = std::move(parcel), .text = purpose, .may_compact = true});
  }
  trade_wrapper.load()([&] { messages = comm::all_to_all(peers, std::move(messages)); });
  for (int rank = 0; rank < peers.ranks(); ++rank) {
    if (messages[rank].error) std::rethrow_exception(messages[rank].error);
    if (messages[rank].text != messages[0].text) {
      fail<ArgumentError>("The ranks disagree. Rank ", peers.world_rank(0), " is at ",
                          messages[0].text, ", but rank ", peers.world_rank(rank), " is at ",
                          messages[rank].text, ". All ranks of a mesh must make the same calls, ",
                          "with the same shapes, dtypes and placements, on the same tensors. That ",
                          "includes item(), full_tensor and to_local.");
    }
    parcels[rank] = std::move(messages[rank].tensors);
  }
  return parcels;
}

std::vector<Parcel> shake_hands(const Grid& grid, const std::string& purpose,
                                const Parcel& parcel) {
  if (dispatch::current_handler() != nullptr) {
    fail<CaptureError>("it calls ", purpose, ", for which the ranks must meet. Call that outside, ",
                       "or use from_local with the whole shape.");
  }
  comm::Peers& peers = *grid.mesh().group().peers();
  const dispatch::Bypass bypass;
  if (peers.ranks() > 1) grid.rank()->count(Traffic::handshake);
  return trade(peers, concat(purpose, " on a mesh of [", join(grid.shape()), ']'),
               std::vector(peers.ranks(), parcel));
}

void set_trade_wrapper(void (*around)(c10::function_ref<void()>)) { trade_wrapper = around; }

}  // namespace headrace::shard
