// Files that are read at an offset or written durably, and paths that stay in their folder.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace headrace::checkpoint {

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

  void append(std::string_view bytes) const;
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
