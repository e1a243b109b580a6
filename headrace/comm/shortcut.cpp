// Each rank has a mailroom in shared memory, and invites every peer to it over the line. Once two
// ranks have each found the other's, their messages go that way, and as a rule wake no thread:
//
//   sender's thread  --copies-->  its slot in the receiver's mailroom  --copies-->  waiting thread
//
// If the slot's ring is full, the sender goes on, and the porter threads of the two ranks take
// turns to empty and fill it.
#include "headrace/comm/shortcut.h"

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <utility>

#include "headrace/base/error.h"
#include "headrace/comm/lanes.h"
#include "headrace/comm/ring_framing.h"
#include "headrace/comm/shared_memory.h"

namespace headrace::comm {
namespace {

// One peer's part of a mailroom, besides the bytes of its ring.
struct Slot {
  Ring::Counts counts;
  alignas(64) std::atomic<bool> is_found = false;  // by that peer
  std::atomic<bool> is_full = false;
  std::atomic<uint64_t> sent_by_line = 0;  // messages, which come before those in the ring
};

//   [ bell of the waits | bell of the porter | slot, slot, ... | ring's bytes, ring's bytes, ... ]
class Mailroom {
 public:
  static size_t size_for(int ranks) { return start_of_ring(ranks, ranks); }

  Mailroom(std::unique_ptr<SharedMemory> memory, int ranks)
      : memory_(std::move(memory)), ranks_(ranks) {}

  [[nodiscard]] const std::string& address() const { return memory_->address(); }
  [[nodiscard]] Bell& waits() const { return at<Bell>(0); }
  [[nodiscard]] Bell& porter() const { return at<Bell>(sizeof(Bell)); }
  [[nodiscard]] Slot& slot(int peer) const { return at<Slot>(start_of_slot(peer)); }
  [[nodiscard]] Ring ring(int peer) const {
    return {slot(peer).counts,
            memory_->bytes().subspan(start_of_ring(peer, ranks_), ring_bytes(ranks_))};
  }

 private:
  static size_t ring_bytes(int ranks) { return std::clamp(32 * 1024 / ranks, 128, 8192) * 1024; }
  static size_t start_of_slot(int peer) { return (2 * sizeof(Bell)) + (peer * sizeof(Slot)); }
  static size_t start_of_ring(int peer, int ranks) {
    return start_of_slot(ranks) + (peer * ring_bytes(ranks));
  }

  template <class Part>
  [[nodiscard]] Part& at(size_t start) const {
    return *reinterpret_cast<Part*>(&memory_->bytes()[start]);
  }

  std::unique_ptr<SharedMemory> memory_;
  int ranks_;
};

class ShortcutLine final : public Line, private Listener {
 public:
  ShortcutLine(std::unique_ptr<Line> line, Mailroom own, int rank, int ranks)
      : own_(std::move(own)), rank_(rank), pairs_(ranks), line_(std::move(line)) {}

  [[nodiscard]] Bell* bell() override { return &own_.waits(); }

  void open(Listener& listener) override {
    listener_ = &listener;
    line_->open(*this);
    for (int peer = 0; peer < ranks(); ++peer) {
      if (peer != rank_)
        line_->post(peer, {.kind = Frame::Kind::invitation, .record = own_.address()});
    }
  }

  void post(int peer, Frame frame) override {
    if (frame.kind != Frame::Kind::message) {
      line_->post(peer, std::move(frame));
      return;
    }
    Pair& pair = pairs_[peer];
    const std::scoped_lock lock(pair.sending);
    if (pair.is_lost) return;
    if (pair.theirs && own_.slot(peer).is_found) {
      pair.theirs->slot(rank_).sent_by_line = pair.sent_by_line;
      pair.writer.add(std::move(frame));
      write_on(pair);
    } else {
      line_->post(peer, std::move(frame));
      ++pair.sent_by_line;
    }
  }

  void hurry(int peer) override { line_->hurry(peer); }

  void fetch(int peer) override {
    try {
      read_on(peer);
    } catch (...) {
      lose(peer, describe(std::current_exception()));
      line_->post(peer, {.kind = Frame::Kind::hang_up});
    }
  }

  bool close(Seconds patience) override {
    const bool is_quiet = line_->close(patience);
    is_closed_ = true;
    own_.porter().ring();
    return lanes_.join(kCutPatience) && is_quiet;
  }

 private:
  struct Pair {
    // Both locks are held to change these two.
    std::optional<Mailroom> theirs;
    bool is_lost = false;

    std::mutex sending;
    uint64_t sent_by_line = 0;
    RingWriter writer;

    std::mutex receiving;  // held until a frame is delivered, so that they stay in order
    uint64_t received_by_line = 0;
    bool is_garbled = false;  // a frame could not be read, so the next cannot be found
    RingReader reader;
  };

  [[nodiscard]] int ranks() const { return static_cast<int>(pairs_.size()); }

  // No frame overtakes a message that is in the ring, and nor does the news of a loss.
  void on_frame(int peer, Frame frame) override {
    if (frame.kind == Frame::Kind::invitation) {
      accept(peer, frame.record);
    } else if (frame.kind == Frame::Kind::message) {
      listener_->on_frame(peer, std::move(frame));
      count_received(pairs_[peer]);
      fetch(peer);
    } else {
      fetch(peer);
      listener_->on_frame(peer, std::move(frame));
    }
  }

  void on_loss(int peer, const std::string& reason) override {
    fetch(peer);
    lose(peer, reason);
  }

  static void count_received(Pair& pair) {
    const std::scoped_lock lock(pair.receiving);
    ++pair.received_by_line;
  }

  void accept(int peer, const std::string& address) {
    auto memory = SharedMemory::find(address, Mailroom::size_for(ranks()));
    if (!memory) return;
    std::call_once(has_porter_, [this] { lanes_.start([this] { serve_as_porter(); }); });
    Pair& pair = pairs_[peer];
    const std::scoped_lock lock(pair.sending, pair.receiving);
    pair.theirs.emplace(std::move(memory), ranks()).slot(rank_).is_found = true;
  }

  void lose(int peer, const std::string& reason) {
    Pair& pair = pairs_[peer];
    listener_->on_loss(peer, reason);
    const std::scoped_lock lock(pair.sending, pair.receiving);
    pair.is_lost = true;
    pair.writer.clear();
  }

  // With `pair.sending` held.
  void write_on(Pair& pair) const {
    const Mailroom& theirs = *pair.theirs;
    if (!pair.writer.write(theirs.ring(rank_))) {
      theirs.slot(rank_).is_full = true;
      theirs.porter().ring();
    }
    theirs.waits().ring();
  }

  void read_on(int peer) {
    Pair& pair = pairs_[peer];
    const std::scoped_lock lock(pair.receiving);
    if (!pair.theirs || pair.is_garbled) return;
    Slot& slot = own_.slot(peer);
    const Ring ring = own_.ring(peer);
    // The count is final once the ring holds anything.
    if (!ring.is_empty()) {
      if (pair.received_by_line < slot.sent_by_line) return;
      pair.is_garbled = true;
      while (auto frame = pair.reader.read(ring)) listener_->on_frame(peer, std::move(*frame));
      pair.is_garbled = false;
    }
    if (slot.is_full && slot.is_full.exchange(false)) pair.theirs->porter().ring();
  }

  void serve_as_porter() {
    for (uint32_t heard = own_.porter().rings(); !is_closed_; heard = own_.porter().rings()) {
      for (int peer = 0; peer < ranks(); ++peer) {
        fetch(peer);
        const std::scoped_lock lock(pairs_[peer].sending);
        if (!pairs_[peer].writer.is_empty()) write_on(pairs_[peer]);
      }
      own_.porter().sleep(heard);
    }
  }

  Mailroom own_;  // first, since the receipts that the others hold ring its bell
  int rank_;
  std::vector<Pair> pairs_;
  std::unique_ptr<Line> line_;
  Listener* listener_ = nullptr;
  std::once_flag has_porter_;
  std::atomic<bool> is_closed_ = false;
  Lanes lanes_;
};

bool may_share_memory() {
  const char* setting = std::getenv("HEADRACE_SHARED_MEMORY");
  const std::string_view word = setting != nullptr ? setting : "";
  if (word.empty() || word == "0" || word == "1") return word != "0";
  fail<ArgumentError>("HEADRACE_SHARED_MEMORY is \"", word, "\". Set it to 0 to send every ",
                      "message through the process group, or to 1, the default.");
}

}  // namespace

std::unique_ptr<Line> with_shortcuts(std::unique_ptr<Line> line, int rank, int ranks) {
  if (!may_share_memory() || ranks == 1) return line;
  auto memory = SharedMemory::make(Mailroom::size_for(ranks));
  if (!memory) return line;
  return std::make_unique<ShortcutLine>(std::move(line), Mailroom(std::move(memory), ranks), rank,
                                        ranks);
}

}  // namespace headrace::comm
