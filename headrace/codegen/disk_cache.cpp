// The layout of the cache folder, and the checks made before a file in it is trusted.
#include "headrace/codegen/disk_cache.h"

#include <chrono>
#include <system_error>

#include "headrace/base/error.h"
#include "headrace/codegen/digest.h"
#include "headrace/codegen/files.h"

namespace headrace::codegen {
namespace {

std::string library_name(const std::filesystem::path& library) {
  return digest(read_file(library)) + library.extension().string();
}

std::string entry_name(const std::string& key) { return key + ".kernel"; }

void publish(const std::filesystem::path& from, const std::filesystem::path& to) {
  using std::filesystem::perms;
  std::filesystem::permissions(from, perms::owner_read | perms::owner_write);
  std::filesystem::rename(from, to);
}

}  // namespace

DiskCache::DiskCache(const std::filesystem::path& folder) {
  if (folder.empty()) fail("neither XDG_CACHE_HOME nor HOME is set");
  make_private_folders(folder);
  folder_ = std::filesystem::canonical(folder);
  if (!std::filesystem::is_directory(folder_)) fail("it is not a folder");
  if (!is_ours_alone(folder_)) fail("another user owns it or can write to it");
}

std::optional<std::filesystem::path> DiskCache::find(const std::string& key) const {
  const std::string name = read_file(folder_ / entry_name(key));
  if (name.empty() || name.find('/') != std::string::npos) return std::nullopt;
  std::filesystem::path library = folder_ / name;
  if (!is_ours_alone(library) || library_name(library) != name) return std::nullopt;
  return library;
}

std::filesystem::path DiskCache::insert(const std::filesystem::path& library,
                                        std::span<const std::string> keys) const {
  const std::string name = library_name(library);
  publish(library, folder_ / name);
  const std::filesystem::path draft = library.parent_path() / "entry";
  for (const std::string& key : keys) {
    write_file(draft, name);
    publish(draft, folder_ / entry_name(key));
  }
  return folder_ / name;
}

void DiskCache::remove_abandoned_builds() const {
  const auto limit = std::filesystem::file_time_type::clock::now() - std::chrono::days(1);
  for (const auto& entry : std::filesystem::directory_iterator(folder_)) {
    if (!entry.path().filename().string().starts_with(ScratchFolder::kPrefix)) continue;
    std::error_code error;  // another process may be removing it too
    if (entry.last_write_time(error) < limit && !error) {
      std::filesystem::remove_all(entry.path(), error);
    }
  }
}

}  // namespace headrace::codegen
