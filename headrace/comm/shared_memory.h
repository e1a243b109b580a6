// A c10d backend for processes on one machine, with sends and receives only. A small message takes
// a few microseconds through it, and a few hundred through Gloo's sockets.
#pragma once

#include <c10/util/FunctionRef.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/comm/backend.h"

namespace headrace::comm {

// A queue of bytes from one writer to one reader, which may be different processes.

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

// Memory that another process of this user on this machine can map, given its address.

/// It is in no file system, so it needs no /dev/shm and ends with the last process that has it,
/// however that ends. It begins as zeros, and a page costs nothing until it is touched.
class MemoryFile {
 public:
  /// Null if the system refuses.
  static std::unique_ptr<MemoryFile> make(size_t size);
  /// Null unless the address is that of memory of this size, whose maker still lives, is this user,
  /// and is in this process's namespaces for the network and for process ids.
  static std::unique_ptr<MemoryFile> find(std::string_view address, size_t size);

  MemoryFile(const MemoryFile&) = delete;
  MemoryFile& operator=(const MemoryFile&) = delete;
  ~MemoryFile();

  [[nodiscard]] std::span<char> bytes() const { return bytes_; }
  /// Only its maker has one.
  [[nodiscard]] const std::string& address() const { return address_; }

 private:
  class File;

  MemoryFile();
  static std::unique_ptr<MemoryFile> map(const File& file, size_t size);

  std::span<char> bytes_;
  std::unique_ptr<File> file_;  // the maker's, through which others find it
  std::string address_;
};

/// Throws `ArgumentError` if `HEADRACE_SHARED_MEMORY` is neither 0 nor 1.
bool may_share_memory();

/// Gives each rank's vector of bytes, of which all have one size.
using Gather = c10::function_ref<std::vector<at::Tensor>(const at::Tensor& own)>;

/// Null on all ranks, unless each can map the memory of every other.
BackendPointer join_shared_memory(int rank, int ranks, Gather gather);

}  // namespace headrace::comm
