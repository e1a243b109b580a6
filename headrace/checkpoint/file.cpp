#include "headrace/checkpoint/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstddef>
#include <utility>

namespace headrace::checkpoint {
namespace {

constexpr size_t kCrcBlock = 16;
constexpr size_t kCrcRow = 256;

// Row k holds the remainder of each byte followed by k zero bytes, so that the bytes of a block are
// looked up independently of each other.
constexpr auto kRemainders = [] {
  constexpr uint32_t kPolynomial = 0xedb88320;
  std::array<uint32_t, kCrcBlock * kCrcRow> table{};
  for (size_t i = 0; i < table.size(); ++i) {
    uint32_t value = i < kCrcRow ? i : table[i - kCrcRow];
    for (int bit = 0; bit < 8; ++bit) value = (value >> 1U) ^ ((value & 1U) * kPolynomial);
    table[i] = value;
  }
  return table;
}();

}  // namespace

uint32_t crc32(std::string_view bytes, uint32_t before) {
  const uint32_t* table = kRemainders.data();
  const auto* next = reinterpret_cast<const unsigned char*>(bytes.data());
  size_t left = bytes.size();
  uint32_t crc = ~before;
  for (; left >= kCrcBlock; left -= kCrcBlock, next += kCrcBlock) {
    uint32_t sum = 0;
#pragma GCC unroll 16
    for (size_t i = 0; i < kCrcBlock; ++i, crc >>= 8U) {
      sum ^= table[(kCrcBlock - 1 - i) * kCrcRow + ((next[i] ^ crc) & 0xffU)];
    }
    crc = sum;
  }
  for (; left > 0; --left, ++next) crc = (crc >> 8U) ^ table[(*next ^ crc) & 0xffU];
  return ~crc;
}

namespace fs = std::filesystem;

namespace {

template <class Call>
auto system_call(const fs::path& path, const Call& call) {
  const auto result = TEMP_FAILURE_RETRY(call());
  if (result >= 0) return result;
  const std::error_code error(errno, std::generic_category());
  throw fs::filesystem_error("checkpoint", path, error);
}

struct stat status_of(const fs::path& path, int descriptor) {
  struct stat status{};
  system_call(path, [&] { return fstat(descriptor, &status); });
  return status;
}

bool lies_in(const fs::path& path, const fs::path& folder) {
  return std::ranges::mismatch(folder, path).in1 == folder.end();
}

// The cache keeps REPOSITORY/snapshots/REVISION/NAME as a link to REPOSITORY/blobs/HASH.
bool is_link_to_blob(const fs::path& link) {
  if (!fs::is_symlink(link)) return false;
  const fs::path home = fs::canonical(link.parent_path());
  const fs::path blobs = (home / fs::read_symlink(link)).lexically_normal().parent_path();
  return blobs.filename() == "blobs" &&
         lies_in(home, fs::weakly_canonical(blobs.parent_path()) / "snapshots");
}

}  // namespace

File::File(fs::path path, unsigned flags)
    : path_(std::move(path)), descriptor_(static_cast<int>(system_call(path_, [&] {
        return ::open(path_.c_str(), static_cast<int>(flags | unsigned{O_CLOEXEC}), DEFFILEMODE);
      }))) {}

File::File(File&& other) noexcept
    : path_(std::move(other.path_)),
      descriptor_(std::exchange(other.descriptor_, -1)),
      is_locked_(std::exchange(other.is_locked_, false)) {}

File::~File() {
  if (is_locked_) flock(descriptor_, LOCK_UN);  // closing would leave it with a forked child
  if (descriptor_ >= 0) close(descriptor_);
}

File File::open(const fs::path& path) {
  File file(path, O_RDONLY | O_NONBLOCK);
  if (!S_ISREG(status_of(path, file.descriptor_).st_mode)) refuse(path, " is not a regular file.");
  return file;
}

File File::create(const fs::path& path) { return {path, O_WRONLY | O_CREAT | O_EXCL}; }

File File::open_folder(const fs::path& path) { return {path, O_RDONLY | O_DIRECTORY}; }

int64_t File::size() const { return status_of(path_, descriptor_).st_size; }

void File::read(int64_t offset, int64_t count, void* into) const {
  for (int64_t done = 0; done < count;) {
    const int64_t got = system_call(path_, [&] {
      return pread(descriptor_, static_cast<char*>(into) + done, count - done, offset + done);
    });
    if (got == 0) refuse_damaged(path_, "it is cut short, at ", counted(size(), "byte"));
    done += got;
  }
}

std::string File::read(int64_t offset, int64_t count) const {
  std::string bytes(count, '\0');
  read(offset, count, bytes.data());
  return bytes;
}

void File::write(int64_t offset, std::string_view bytes) const {
  while (!bytes.empty()) {
    const auto count =
        system_call(path_, [&] { return pwrite(descriptor_, bytes.data(), bytes.size(), offset); });
    bytes.remove_prefix(count);
    offset += count;
  }
}

void File::sync() const {
  // Some network file systems cannot sync a folder, and say so with EINVAL.
  system_call(path_, [&] { return fsync(descriptor_) == 0 || errno == EINVAL ? 0 : -1; });
}

bool File::try_lock() {
  is_locked_ = flock(descriptor_, LOCK_EX | LOCK_NB) == 0;
  return is_locked_ || errno != EWOULDBLOCK;
}

fs::path path_within(const fs::path& folder, const std::string& name) {
  const fs::path relative(name);
  if (name.empty() || name.find('\0') != std::string::npos || relative.is_absolute() ||
      std::ranges::count(relative, fs::path("..")) > 0) {
    refuse("the index of ", folder, " names the file ", relative, ", which is not in that folder.");
  }
  fs::path path = folder / relative;
  const fs::path home = fs::canonical(folder);
  const fs::path target = fs::weakly_canonical(home / relative);
  if (!lies_in(target, home) && !is_link_to_blob(home / relative)) {
    refuse(path, " leads out of its folder, to ", target, ". Put the file in place of the link.");
  }
  return path;
}

}  // namespace headrace::checkpoint
