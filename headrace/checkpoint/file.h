// Files that are read at an offset or written durably, their checksums, and what is wrong with one.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "headrace/base/error.h"

namespace headrace::checkpoint {

// What is wrong with a file, said by code that does not know which call is reading it.

class Refusal : public Error {
 public:
  using Error::Error;
};

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  fail<Refusal>(parts...);
}

template <class... Parts>
[[noreturn]] void refuse_damaged(const std::filesystem::path& file, const Parts&... parts) {
  refuse(file, " is damaged: ", parts..., ". Restore it from a copy.");
}

/// Runs `work`, and names `caller` in its refusals and in the file system's errors.
template <class Work>
auto on_behalf_of(std::string_view caller, const Work& work) {
  try {
    return work();
  } catch (const Refusal& refusal) {
    fail<ArgumentError>(caller, ": ", refusal.what());
  } catch (const std::filesystem::filesystem_error& error) {
    fail(caller, ": ", error.path1(), ": ", error.code().message(), '.');
  }
}

// The checksum of tensors and of the index.

/// The CRC-32 of zlib and PNG. `before` is that of the bytes which precede these.
uint32_t crc32(std::string_view bytes, uint32_t before = 0);

// Files that are read at an offset or written durably, and paths that stay in their folder.

/// Errors of the system are thrown as `std::filesystem::filesystem_error`.
class File {
 public:
  /// Refuses what is not a regular file, since a pipe could block for ever.
  static File open(const std::filesystem::path& path);
  /// Nothing may have that name yet.
  static File create(const std::filesystem::path& path);
  static File open_folder(const std::filesystem::path& path);

  File(File&& other) noexcept;
  File& operator=(File&&) = delete;
  ~File();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] int64_t size() const;

  /// Refuses a file that ends sooner.
  void read(int64_t offset, int64_t count, void* into) const;
  [[nodiscard]] std::string read(int64_t offset, int64_t count) const;

  void write(int64_t offset, std::string_view bytes) const;
  /// Returns once the contents are on the disk.
  void sync() const;

  /// False if another `File` holds the lock. True where the file system has no locks.
  [[nodiscard]] bool try_lock();

 private:
  File(std::filesystem::path path, unsigned flags);

  std::filesystem::path path_;
  int descriptor_;
  bool is_locked_ = false;
};

/// `folder / name`, for a name that came from a file. Refuses one that leads out of the folder, by
/// itself or through a link, other than from a snapshot in Hugging Face's cache to its blobs.
std::filesystem::path path_within(const std::filesystem::path& folder, const std::string& name);

}  // namespace headrace::checkpoint
