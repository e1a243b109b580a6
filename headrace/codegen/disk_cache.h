// Built libraries on disk, shared by the processes of one user.
#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace headrace::codegen {

// Short names for long texts.

/// 32 hexadecimal digits, the same in every process. It detects accidents, not forgery.
std::string digest(std::string_view bytes);

// Private files and folders.

/// Empty if the file cannot be read.
std::string read_file(const std::filesystem::path& file);

/// Throws `std::filesystem::filesystem_error`, as all below do.
void write_file(const std::filesystem::path& file, std::string_view bytes);

/// Makes the folder and its missing parents with mode 0700. One that exists is left as it is.
void make_private_folders(const std::filesystem::path& folder);

/// Whether the path exists, belongs to this user, and can be written by nobody else.
bool is_ours_alone(const std::filesystem::path& path);

/// A new folder with mode 0700, removed with its contents at the end of the scope.
class ScratchFolder {
 public:
  static constexpr std::string_view kPrefix = "headrace-scratch-";

  explicit ScratchFolder(const std::filesystem::path& parent);
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder(ScratchFolder&&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ScratchFolder& operator=(ScratchFolder&&) = delete;
  ~ScratchFolder();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

/// A library is named after the digest of its bytes, and each kernel in it has an entry, a small
/// file that holds that name. Both appear by an atomic rename, so there are no locks to go stale.
/// A failing file system shows as `std::filesystem::filesystem_error`.
class DiskCache {
 public:
  /// Makes the folder if it is missing. Throws `Error` if others can write to it.
  explicit DiskCache(const std::filesystem::path& folder);

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }

  /// The library stored under `key`, unless it is missing, damaged or open to others.
  [[nodiscard]] std::optional<std::filesystem::path> find(const std::string& key) const;

  /// Moves in a library from a `ScratchFolder` of `folder()`, and returns its new path.
  [[nodiscard]] std::filesystem::path insert(const std::filesystem::path& library,
                                             std::span<const std::string> keys) const;

  /// Removes the scratch folders that killed processes left more than a day ago.
  void remove_abandoned_builds() const;

 private:
  std::filesystem::path folder_;
};

}  // namespace headrace::codegen
