// A queue of bytes from one writer to one reader, which may be different processes.
#pragma once

#include <atomic>
#include <cstdint>
#include <span>

namespace headrace::comm {

/// A view of memory that begins as zeros. Neither end ever waits, so neither can hold up the other
/// by dying. Whenever the ring is empty the writer starts again at its front, so only as much of
/// the memory is ever touched as was in use at one time.
class Ring {
 public:
  struct Counts {
    alignas(64) std::atomic<uint64_t> written = 0;
    std::atomic<uint64_t> front = 0;  // how many were written when it last started again
    alignas(64) std::atomic<uint64_t> read = 0;
  };

  Ring(Counts& counts, std::span<char> bytes) : counts_(&counts), bytes_(bytes) {}

  /// Each takes as much as it can off the start of `rest`, and returns whether that was all.
  bool write(std::span<const char>& rest) const;
  bool read(std::span<char>& rest) const;

 private:
  Counts* counts_;
  std::span<char> bytes_;
};

}  // namespace headrace::comm
