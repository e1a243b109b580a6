#include "headrace/comm/memory_wire.h"

#include <condition_variable>
#include <cstring>
#include <deque>
#include <mutex>
#include <utility>

#include "headrace/base/error.h"

namespace headrace::comm {
namespace {

struct Offer;

struct Switchboard {
  explicit Switchboard(int ranks) : offers(ranks), is_cut(ranks) {
    for (auto& row : offers) row.resize(ranks);
  }

  std::mutex mutex;
  std::vector<std::vector<std::deque<std::shared_ptr<Offer>>>> offers;  // by rank, then by peer
  std::vector<bool> is_cut;
};

struct Offer final : Pending {
  Offer(Switchboard& owner, int own_rank, int own_peer, at::Tensor own_bytes, bool sends)
      : board(owner), rank(own_rank), peer(own_peer), bytes(std::move(own_bytes)), is_sent(sends) {}

  void wait() override {
    std::unique_lock lock(board.mutex);
    changed.wait(lock, [&] { return is_met || board.is_cut[rank] || board.is_cut[peer]; });
    if (!is_met) fail("the wire was cut");
  }

  Switchboard& board;
  int rank;
  int peer;
  at::Tensor bytes;
  bool is_sent;
  bool is_met = false;
  std::condition_variable changed;
};

class MemoryWire final : public Wire {
 public:
  MemoryWire(std::shared_ptr<Switchboard> board, int rank)
      : board_(std::move(board)), rank_(rank) {}

  std::shared_ptr<Pending> send(int peer, const at::Tensor& bytes) override {
    return offer(peer, std::make_shared<Offer>(*board_, rank_, peer, bytes, true));
  }

  std::shared_ptr<Pending> receive(int peer, const at::Tensor& bytes) override {
    return offer(peer, std::make_shared<Offer>(*board_, rank_, peer, bytes, false));
  }

  void cut() override {
    const std::scoped_lock lock(board_->mutex);
    board_->is_cut[rank_] = true;
    for (size_t peer = 0; peer < board_->offers.size(); ++peer) {
      for (auto* queue : {&board_->offers[rank_][peer], &board_->offers[peer][rank_]}) {
        for (; !queue->empty(); queue->pop_front()) queue->front()->changed.notify_all();
      }
    }
  }

 private:
  std::shared_ptr<Pending> offer(int peer, std::shared_ptr<Offer> made) {
    const std::scoped_lock lock(board_->mutex);
    if (board_->is_cut[rank_] || board_->is_cut[peer]) return made;
    auto& own = board_->offers[rank_][peer];
    auto& other = board_->offers[peer][rank_];
    if (!own.empty() || other.empty() || other.front()->is_sent == made->is_sent) {
      return own.emplace_back(std::move(made));
    }
    meet(made->is_sent ? *made : *other.front(), made->is_sent ? *other.front() : *made);
    other.pop_front();
    return made;
  }

  static void meet(Offer& send, Offer& receive) {
    if (send.bytes.nbytes() != receive.bytes.nbytes()) {
      fail("a send of ", send.bytes.nbytes(), " bytes met a receive of ", receive.bytes.nbytes());
    }
    std::memcpy(receive.bytes.mutable_data_ptr(), send.bytes.const_data_ptr(), send.bytes.nbytes());
    for (Offer* each : {&send, &receive}) {
      each->is_met = true;
      each->changed.notify_all();
    }
  }

  std::shared_ptr<Switchboard> board_;
  int rank_;
};

}  // namespace

std::vector<std::shared_ptr<Wire>> memory_wires(int ranks) {
  const auto board = std::make_shared<Switchboard>(ranks);
  std::vector<std::shared_ptr<Wire>> wires(ranks);
  for (int rank = 0; rank < ranks; ++rank) wires[rank] = std::make_shared<MemoryWire>(board, rank);
  return wires;
}

}  // namespace headrace::comm
