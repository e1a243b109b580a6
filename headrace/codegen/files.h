// Private files and folders.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace headrace::codegen {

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

}  // namespace headrace::codegen
