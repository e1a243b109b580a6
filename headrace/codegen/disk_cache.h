// Built libraries on disk, shared by the processes of one user.
#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>

namespace headrace::codegen {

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
