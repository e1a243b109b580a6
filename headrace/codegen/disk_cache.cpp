// The layout of the cache folder, and the checks made before a file in it is trusted.
#include "headrace/codegen/disk_cache.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <system_error>

#include "headrace/base/error.h"

namespace headrace::codegen {

// The 128-bit FNV-1a hash.

std::string digest(std::string_view bytes) {
  using Hash = __uint128_t;
  constexpr Hash kPrime = (Hash{1} << 88U) + 0x13bU;
  constexpr std::string_view kDigits = "0123456789abcdef";
  Hash hash = (Hash{0x6c62272e07bb0142U} << 64U) + 0x62b821756295c58dU;
  for (const char byte : bytes) hash = (hash ^ static_cast<unsigned char>(byte)) * kPrime;
  std::string text;
  for (; text.size() < 32; hash <<= 4U) text += kDigits[static_cast<size_t>(hash >> 124U)];
  return text;
}

// The few file operations that std::filesystem lacks.

namespace {

[[noreturn]] void fail_with_errno(const char* action, const std::filesystem::path& path) {
  const std::error_code error(errno, std::generic_category());
  throw std::filesystem::filesystem_error(action, path, error);
}

}  // namespace

std::string read_file(const std::filesystem::path& file) {
  std::ostringstream bytes;
  bytes << std::ifstream(file, std::ios::binary).rdbuf();
  return bytes.str();
}

void write_file(const std::filesystem::path& file, std::string_view bytes) {
  std::ofstream out(file, std::ios::binary);
  out << bytes;
  out.close();
  if (!out) fail_with_errno("cannot write", file);
}

void make_private_folders(const std::filesystem::path& folder) {
  std::filesystem::path partial;
  for (const std::filesystem::path& part : folder) {
    partial /= part;
    if (std::filesystem::exists(partial)) continue;
    if (mkdir(partial.c_str(), S_IRWXU) != 0 && errno != EEXIST) {
      fail_with_errno("cannot make a folder", partial);
    }
  }
}

bool is_ours_alone(const std::filesystem::path& path) {
  constexpr mode_t kWritableByOthers = 0022;
  struct stat status{};
  return stat(path.c_str(), &status) == 0 && status.st_uid == geteuid() &&
         (status.st_mode & kWritableByOthers) == 0;
}

ScratchFolder::ScratchFolder(const std::filesystem::path& parent) {
  std::string name = (parent / kPrefix).string() + "XXXXXX";
  if (mkdtemp(name.data()) == nullptr) fail_with_errno("cannot make a folder in", parent);
  path_ = name;
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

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
