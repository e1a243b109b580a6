// A message's frame in a ring, through which it may have to pass a little at a time.
//
//   [ tag | record's size | number of bodies ] [ each body's size ] [ record ] [ body ] [ body ]
#pragma once

#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "headrace/comm/frame.h"
#include "headrace/comm/ring.h"

namespace headrace::comm {

struct RingHead {
  Tag tag = 0;
  uint64_t record_bytes = 0;
  uint64_t bodies = 0;
};

/// The frames that have yet to enter a ring. Each is dropped, with its receipt, once it has.
class RingWriter {
 public:
  /// Bodies on an accelerator are copied now.
  void add(Frame frame);
  /// As far as there is room. Returns whether nothing is left.
  bool write(const Ring& ring);
  void clear();
  [[nodiscard]] bool is_empty() const { return frames_.empty(); }

 private:
  void begin(const Frame& frame);

  std::deque<Frame> frames_;
  // Of the first of them:
  RingHead head_;
  std::vector<int64_t> sizes_;
  std::deque<std::span<const char>> rest_;
};

/// The frame that is coming out of a ring.
class RingReader {
 public:
  RingReader() = default;
  RingReader(const RingReader&) = delete;
  RingReader& operator=(const RingReader&) = delete;

  /// Reads on, and gives the frame if it is now whole.
  std::optional<Frame> read(const Ring& ring);

 private:
  enum class Part : std::uint8_t { none, head, table, bodies };

  void expect_next_part();

  Part part_ = Part::none;
  RingHead head_;
  std::vector<int64_t> sizes_;
  Frame frame_;
  std::deque<std::span<char>> rest_;  // of that part
};

}  // namespace headrace::comm
