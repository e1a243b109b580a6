// What carries frames between the ranks of a world.
#pragma once

#include <string>
#include <vector>

#include "headrace/comm/bell.h"
#include "headrace/comm/frame.h"
#include "headrace/comm/peers.h"

namespace headrace::comm {

/// A line calls it from any thread, and meanwhile holds no lock that `post` needs.
class Listener {
 public:
  Listener() = default;
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  virtual ~Listener() = default;

  virtual void on_frame(int peer, Frame frame) = 0;
  /// Nothing more will come from that peer on this line.
  virtual void on_loss(int peer, const std::string& reason) = 0;
};

/// One rank's end. Its peers are the other ranks. Nothing here waits for them but `close`.
class Line {
 public:
  Line() = default;
  Line(const Line&) = delete;
  Line& operator=(const Line&) = delete;
  virtual ~Line() = default;

  virtual void open(Listener& listener) = 0;
  /// A frame for a peer that is lost is dropped.
  virtual void post(int peer, Frame frame) = 0;
  /// Someone waits for the receipts of the frames to that peer.
  virtual void hurry(int /*peer*/) {}
  /// False if a thread is still stuck after `patience`. Then neither the line nor its listener may
  /// ever be destroyed.
  virtual bool close(Seconds patience) = 0;

  /// A line with a bell may leave a message where it is, and only ring. Whoever waits for a peer
  /// listens to that bell and calls `fetch`, which gives the listener what has come.
  [[nodiscard]] virtual Bell* bell() { return nullptr; }
  virtual void fetch(int /*peer*/) {}

  /// The rest is for lines that receive only on request. See `Peers`.
  [[nodiscard]] virtual bool is_ordered() const { return false; }
  virtual void follow(const std::vector<Transfer>& /*order*/) {}
  /// Asks for one more frame from that peer. It does not call the listener.
  virtual void request(int /*peer*/) {}
  /// The peers whose transfers now hold up the rest of a `follow`.
  [[nodiscard]] virtual std::vector<int> holdups() { return {}; }
  /// Whether a send was announced and has not been posted.
  [[nodiscard]] virtual bool owes_frames() { return false; }
};

}  // namespace headrace::comm
