// The few file operations that std::filesystem lacks.
#include "headrace/codegen/files.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <system_error>

namespace headrace::codegen {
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

}  // namespace headrace::codegen
