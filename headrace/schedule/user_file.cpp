// Bounded reads, and writes that go through a temporary file and a rename.
#include "headrace/schedule/user_file.h"

#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <fstream>
#include <random>
#include <system_error>

#include "headrace/base/error.h"
#include "headrace/schedule/label.h"

namespace headrace::schedule {
namespace {

namespace fs = std::filesystem;

void require_success(bool succeeded) {
  if (!succeeded) throw std::system_error(errno, std::generic_category());
}

/// The system would stop at the NUL and open another file.
void require_no_nul(const fs::path& path) {
  if (path.native().find('\0') != std::string::npos) {
    throw std::system_error(std::make_error_code(std::errc::invalid_argument));
  }
}

/// Stops soon after `most` bytes.
std::string read_past(const fs::path& path, size_t most) {
  std::ifstream file(path, std::ios::binary);
  require_success(file.is_open());
  std::string bytes;
  std::array<char, 65'536> block{};
  while (file && bytes.size() <= most) {
    file.read(block.data(), block.size());
    bytes.append(block.data(), file.gcount());
  }
  require_success(!file.bad());
  return bytes;
}

void write_bytes(const fs::path& path, const char* mode, std::string_view bytes) {
  std::FILE* file = std::fopen(path.c_str(), mode);
  require_success(file != nullptr);
  const bool written = std::fwrite(bytes.data(), 1, bytes.size(), file) == bytes.size();
  require_success(std::fclose(file) == 0 && written);
}

void replace_file(const fs::path& path, std::string_view bytes) {
  const fs::file_status old = fs::status(path);
  require_success(!fs::exists(old) || access(path.c_str(), W_OK) == 0);
  const fs::path draft = path.parent_path() / concat(".headrace-", std::random_device()());
  try {
    write_bytes(draft, "wbx", bytes);
    if (fs::exists(old)) fs::permissions(draft, old.permissions());
    fs::rename(draft, path);
  } catch (const std::system_error&) {
    std::error_code ignored;
    fs::remove(draft, ignored);
    throw;
  }
}

}  // namespace

std::string quoted_path(const fs::path& path) { return '"' + printable(path.native()) + '"'; }

std::string read_user_file(std::string_view call, const fs::path& path, size_t most) {
  try {
    require_no_nul(path);
    if (!fs::is_regular_file(path) || fs::file_size(path) <= most) {
      std::string bytes = read_past(path, most);
      if (bytes.size() <= most) return bytes;
    }
  } catch (const std::system_error& error) {
    fail<ArgumentError>(call, ": cannot read ", quoted_path(path), ": ", error.code().message(),
                        ". Pass the path of a readable file.");
  }
  fail<ArgumentError>(call, ": ", quoted_path(path), " is over the limit of ", most,
                      " bytes. Check that it is the right file.");
}

void write_user_file(std::string_view call, const fs::path& path, std::string_view bytes) {
  try {
    require_no_nul(path);
    if (fs::exists(path) && !fs::is_regular_file(path)) {
      write_bytes(path, "wb", bytes);
    } else {
      replace_file(fs::weakly_canonical(path), bytes);
    }
  } catch (const std::system_error& error) {
    fail<ArgumentError>(call, ": cannot write ", quoted_path(path), ": ", error.code().message(),
                        ". Name a file in a folder that exists and that you can write to.");
  }
}

}  // namespace headrace::schedule
