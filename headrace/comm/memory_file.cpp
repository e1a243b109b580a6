// The memory is a memfd with a random name, and its address leads to it through /proc. On another
// machine that path is missing or is some other file, so finding the name there is the proof.
#include "headrace/comm/memory_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <random>

#include "headrace/comm/record.h"

namespace headrace::comm {
namespace {

// Empty if there is no such link.
std::string target_of_link(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::read_symlink(path, ignored);
}

// Processes that were given networks of their own are meant to talk through them.
std::string own_network() { return target_of_link("/proc/self/ns/net"); }

std::string unique_memory_name() {
  std::random_device entropy;
  return concat("headrace-", std::hex, entropy(), entropy(), entropy(), entropy());
}

}  // namespace

class MemoryFile::File {
 public:
  explicit File(int descriptor) : descriptor_(descriptor) {}
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() {
    if (descriptor_ >= 0) close(descriptor_);
  }

  /// Negative if it could not be opened, and then every call on it fails.
  [[nodiscard]] int descriptor() const { return descriptor_; }
  [[nodiscard]] std::string path() const { return "/proc/self/fd/" + std::to_string(descriptor_); }

 private:
  int descriptor_;
};

MemoryFile::MemoryFile() = default;

MemoryFile::~MemoryFile() { munmap(bytes_.data(), bytes_.size()); }

std::unique_ptr<MemoryFile> MemoryFile::map(const File& file, size_t size) {
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file.descriptor(), 0);
  if (start == MAP_FAILED) return nullptr;
  std::unique_ptr<MemoryFile> memory(new MemoryFile);
  memory->bytes_ = {static_cast<char*>(start), size};
  return memory;
}

std::unique_ptr<MemoryFile> MemoryFile::make(size_t size) {
  const std::string name = unique_memory_name();
  auto file = std::make_unique<File>(memfd_create(name.c_str(), MFD_CLOEXEC));
  const int descriptor = file->descriptor();
  if (fchmod(descriptor, S_IRUSR | S_IWUSR) != 0 || ftruncate(descriptor, size) != 0)
    return nullptr;
  std::unique_ptr<MemoryFile> memory = map(*file, size);
  if (!memory) return nullptr;
  memory->file_ = std::move(file);
  memory->address_ =
      RecordWriter().put_text(own_network()).put(getpid()).put(descriptor).put_text(name).take();
  return memory;
}

std::unique_ptr<MemoryFile> MemoryFile::find(std::string_view address, size_t size) {
  RecordReader fields(address);
  if (fields.get_text() != own_network()) return nullptr;
  const std::string process = std::to_string(fields.get<pid_t>());
  const std::string path = "/proc/" + process + "/fd/" + std::to_string(fields.get<int>());
  // It may be any file, even a device, so it is held and not opened until it is known.
  const File held(open(path.c_str(), O_PATH | O_CLOEXEC));
  struct stat status = {};
  if (target_of_link(held.path()) != concat("/memfd:", fields.get_text(), " (deleted)") ||
      fstat(held.descriptor(), &status) != 0 || status.st_uid != geteuid() ||
      static_cast<size_t>(status.st_size) != size) {
    return nullptr;
  }
  return map(File(open(held.path().c_str(), O_RDWR | O_CLOEXEC)), size);
}

}  // namespace headrace::comm
