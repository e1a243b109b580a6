// Memory that another process of this user on this machine can map, given its address.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace headrace::comm {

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

}  // namespace headrace::comm
