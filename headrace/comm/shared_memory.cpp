// Each rank has an inbox in shared memory, with a ring for each peer. As a rule no thread is woken:
//
//   sender's thread  --copies-->  its ring in the receiver's inbox  --copies-->  waiting thread
//
// If the ring is full the sender goes on, and the progress threads of the two ranks take turns to
// empty and fill it.
#include "headrace/comm/shared_memory.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <algorithm>
#include <bit>
#include <deque>
#include <filesystem>
#include <list>
#include <mutex>
#include <random>
#include <thread>
#include <utility>

#include "headrace/base/environment.h"
#include "headrace/base/error.h"
#include "headrace/comm/memory_work.h"
#include "headrace/comm/message.h"
#include "headrace/comm/record.h"
#include "headrace/dispatch/tensor_type.h"

namespace headrace::comm {

bool Ring::write(std::span<const char>& rest) const {
  const uint64_t written = counts_->written;
  const uint64_t unread = written - counts_->read;
  if (unread == 0) counts_->front = written;
  const size_t count = std::min(rest.size(), bytes_.size() - unread);
  const size_t start = (written - counts_->front) % bytes_.size();
  const size_t before_end = std::min(count, bytes_.size() - start);
  std::copy_n(rest.data(), before_end, bytes_.data() + start);
  std::copy_n(rest.data() + before_end, count - before_end, bytes_.data());
  counts_->written = written + count;
  rest = rest.subspan(count);
  return rest.empty();
}

// `front` holds still from when there is something to read until it is counted as read.
bool Ring::read(std::span<char>& rest) const {
  const uint64_t read = counts_->read;
  const size_t count = std::min(rest.size(), counts_->written - read);
  if (count == 0) return rest.empty();
  const size_t start = (read - counts_->front) % bytes_.size();
  const size_t before_end = std::min(count, bytes_.size() - start);
  std::copy_n(bytes_.data() + start, before_end, rest.data());
  std::copy_n(bytes_.data(), count - before_end, rest.data() + before_end);
  counts_->read = read + count;
  rest = rest.subspan(count);
  return rest.empty();
}

// The memory is a memfd with a random name, and its address leads to it through /proc. On another
// machine that path is missing or is some other file, so finding the name there is the proof.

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

namespace {

constexpr int64_t kAddressBytes = 256;

//   [ header | slot, slot, ... | ring's bytes, ring's bytes, ... ]
class Inbox {
 public:
  struct Header {
    EventCount waits;
    EventCount progress;
    pid_t process = 0;
  };
  struct Slot {
    Ring::Counts counts;
    alignas(64) std::atomic<bool> is_full = false;
  };

  static size_t size_for(int ranks) { return start_of_ring(ranks, ranks); }

  Inbox(std::unique_ptr<MemoryFile> memory, int ranks)
      : memory_(std::move(memory)), ranks_(ranks) {}

  [[nodiscard]] Header& header() const { return at<Header>(0); }
  [[nodiscard]] Slot& slot(int peer) const { return at<Slot>(start_of_slot(peer)); }
  [[nodiscard]] Ring ring(int peer) const {
    return {slot(peer).counts,
            memory_->bytes().subspan(start_of_ring(peer, ranks_), ring_bytes(ranks_))};
  }

 private:
  static size_t ring_bytes(int ranks) {
    return std::clamp(32 * 1024 / (ranks * ranks), 256, 8192) * 1024;
  }
  static size_t start_of_slot(int peer) { return sizeof(Header) + (peer * sizeof(Slot)); }
  static size_t start_of_ring(int peer, int ranks) {
    return start_of_slot(ranks) + (peer * ring_bytes(ranks));
  }

  template <class Part>
  [[nodiscard]] Part& at(size_t start) const {
    return *reinterpret_cast<Part*>(&memory_->bytes()[start]);
  }

  std::unique_ptr<MemoryFile> memory_;
  int ranks_;
};

// What goes before a message's bytes in a ring.
struct Envelope {
  int64_t tag = 0;
  size_t size = 0;

  std::span<char> bytes() { return {reinterpret_cast<char*>(this), sizeof(Envelope)}; }
};

using Transfer = c10::intrusive_ptr<MemoryWork>;

// This rank's end of the two rings that it has with one peer.
class Pair {
 public:
  Pair(const Inbox& own, const Inbox& theirs, int rank, int peer)
      : own_(own),
        theirs_(theirs),
        rank_(rank),
        peer_(peer),
        process_(static_cast<int>(syscall(SYS_pidfd_open, theirs.header().process, 0))) {}
  Pair(const Pair&) = delete;
  Pair& operator=(const Pair&) = delete;
  ~Pair() { close(process_); }

  void send(int tag, const Transfer& transfer) {
    const std::scoped_lock lock(mutex_);
    Outgoing& sent = outgoing_.emplace_back(Envelope{tag, transfer->bytes().size()}, transfer);
    sent.rest = {sent.envelope.bytes(), transfer->bytes()};
    write();
  }

  void receive(int tag, const Transfer& transfer) {
    const std::scoped_lock lock(mutex_);
    const auto early = std::ranges::find_if(
        incoming_, [&](const Incoming& each) { return each.tag == tag && !each.transfer; });
    if (early == incoming_.end()) {
      incoming_.push_back({.tag = tag, .transfer = transfer});
    } else {
      early->transfer = transfer;
      if (early != reading_) deliver(early);
    }
  }

  void advance() {
    const std::scoped_lock lock(mutex_);
    if (!outgoing_.empty()) write();
    read();
    Inbox::Slot& slot = own_.slot(peer_);
    if (slot.is_full && slot.is_full.exchange(false)) theirs_.header().progress.notify();
  }

  [[nodiscard]] bool has_exited() const {
    pollfd process{.fd = process_, .events = POLLIN};
    return poll(&process, 1, 0) > 0;
  }

 private:
  struct Outgoing {
    Envelope envelope;
    Transfer transfer;
    std::array<std::span<const char>, 2> rest;
  };
  // A receive that waits for its message, or a message that has come before its receive.
  struct Incoming {
    int64_t tag = 0;
    Transfer transfer;
    at::Tensor early;
  };

  void write() {
    const Ring ring = theirs_.ring(rank_);
    while (!outgoing_.empty() && ring.write(outgoing_[0].rest[0]) &&
           ring.write(outgoing_[0].rest[1])) {
      outgoing_[0].transfer->end();
      outgoing_.pop_front();
    }
    if (!outgoing_.empty()) {
      theirs_.slot(rank_).is_full = true;
      theirs_.header().progress.notify();
    }
    theirs_.header().waits.notify();
  }

  void read() {
    const Ring ring = own_.ring(peer_);
    while (ring.read(rest_)) {
      if (reading_ != incoming_.end()) {
        const auto whole = std::exchange(reading_, incoming_.end());
        if (whole->transfer) deliver(whole);
        rest_ = envelope_.bytes();
        continue;
      }
      reading_ = std::ranges::find_if(incoming_, [&](const Incoming& each) {
        return each.tag == envelope_.tag && !each.early.defined();
      });
      if (reading_ == incoming_.end())
        reading_ = incoming_.insert(reading_, {.tag = envelope_.tag});
      if (reading_->transfer && reading_->transfer->bytes().size() == envelope_.size) {
        rest_ = reading_->transfer->bytes();
      } else {
        reading_->early = take_spare(envelope_.size);
        rest_ = {static_cast<char*>(reading_->early.mutable_data_ptr()), envelope_.size};
      }
    }
  }

  void deliver(std::list<Incoming>::iterator incoming) {
    const std::span<char> bytes = incoming->transfer->bytes();
    if (const at::Tensor& early = incoming->early; early.defined()) {
      text_of(early).copy(bytes.data(), bytes.size());
      if (spares_.size() < kMostSpares && early.nbytes() <= kMostSpareBytes)
        spares_.push_back(early.storage());
    }
    incoming->transfer->end();
    incoming_.erase(incoming);
  }

  // Blocks of a few MB that came and went would leave holes in glibc's heap.
  at::Tensor take_spare(size_t size) {
    const auto count = static_cast<int64_t>(size);
    if (spares_.empty() || size > kMostSpareBytes) return allocate_bytes(count);
    c10::Storage spare = std::move(spares_.back());
    spares_.pop_back();
    if (spare.nbytes() < size)
      spare = allocate_bytes(static_cast<int64_t>(std::bit_ceil(size))).storage();
    return dispatch::tensor_over(std::move(spare),
                                 dispatch::TensorType::contiguous({count}, c10::kByte, c10::kCPU));
  }

  static constexpr size_t kMostSpares = 4;
  static constexpr size_t kMostSpareBytes = 4U << 20U;

  const Inbox& own_;
  const Inbox& theirs_;
  int rank_;
  int peer_;
  int process_;
  std::mutex mutex_;
  std::deque<Outgoing> outgoing_;
  std::list<Incoming> incoming_;
  std::list<Incoming>::iterator reading_ = incoming_.end();  // unless it is at an envelope
  std::vector<c10::Storage> spares_;                         // of early messages
  Envelope envelope_;
  std::span<char> rest_ = envelope_.bytes();
};

class SharedMemoryWork final : public MemoryWork {
 public:
  SharedMemoryWork(const at::Tensor& tensor, EventCount& events, Pair& pair)
      : MemoryWork(tensor, events), pair_(pair) {}

 protected:
  void advance() override { pair_.advance(); }
  void check_peer() override {
    if (!pair_.has_exited()) return;
    advance();
    if (!isCompleted()) fail("its process has exited");
  }

 private:
  Pair& pair_;
};

class SharedMemoryBackend final : public c10d::Backend {
 public:
  SharedMemoryBackend(int rank, std::vector<Inbox> inboxes)
      : Backend(rank, static_cast<int>(inboxes.size())), inboxes_(std::move(inboxes)) {
    for (int peer = 0; peer < getSize(); ++peer)
      pairs_.emplace_back(inboxes_[rank], inboxes_[peer], rank, peer);
    progress_ = std::thread(&SharedMemoryBackend::make_progress, this);
  }
  ~SharedMemoryBackend() override { stop(); }

  // NOLINTNEXTLINE(readability-const-return-type): as it is declared
  const std::string getBackendName() const override { return kSharedMemoryBackend; }

  c10::intrusive_ptr<c10d::Work> send(std::vector<at::Tensor>& tensors, int peer,
                                      int tag) override {
    const Transfer transfer = transfer_of(tensors.at(0), peer);
    pairs_[peer].send(tag, transfer);
    return transfer;
  }
  c10::intrusive_ptr<c10d::Work> recv(std::vector<at::Tensor>& tensors, int peer,
                                      int tag) override {
    const Transfer transfer = transfer_of(tensors.at(0), peer);
    pairs_[peer].receive(tag, transfer);
    return transfer;
  }
  void shutdown() override { stop(); }

 private:
  [[nodiscard]] Inbox::Header& own() const { return inboxes_[getRank()].header(); }

  Transfer transfer_of(const at::Tensor& tensor, int peer) {
    return c10::make_intrusive<SharedMemoryWork>(tensor, own().waits, pairs_.at(peer));
  }

  void make_progress() {
    for (uint32_t seen = own().progress.epoch(); !is_stopping_; seen = own().progress.epoch()) {
      try {
        for (Pair& pair : pairs_) pair.advance();
      } catch (const std::exception&) {
        return;  // out of memory, which the waits will find too
      }
      own().waits.notify();
      own().progress.sleep(seen);
    }
  }

  void stop() {
    is_stopping_ = true;
    own().progress.notify();
    if (progress_.joinable()) progress_.join();
  }

  std::vector<Inbox> inboxes_;
  std::deque<Pair> pairs_;
  std::atomic<bool> is_stopping_ = false;
  std::thread progress_;
};

}  // namespace

bool may_share_memory() {
  return is_switched_on("HEADRACE_SHARED_MEMORY", "send every message through the process group");
}

BackendPointer join_shared_memory(int rank, int ranks, Gather gather) {
  const size_t size = Inbox::size_for(ranks);
  std::unique_ptr<MemoryFile> own = may_share_memory() ? MemoryFile::make(size) : nullptr;
  if (own) reinterpret_cast<Inbox::Header*>(own->bytes().data())->process = getpid();
  const std::vector<at::Tensor> addresses =
      gather(padded(own ? own->address() : "", kAddressBytes));
  const auto address_of = [](const at::Tensor& bytes) {
    return RecordReader(text_of(bytes)).get_text();
  };
  if (std::ranges::any_of(addresses, &std::string_view::empty, address_of)) return nullptr;
  std::vector<Inbox> inboxes;
  for (int peer = 0; peer < ranks; ++peer) {
    auto memory = peer == rank ? std::exchange(own, nullptr)
                               : MemoryFile::find(address_of(addresses[peer]), size);
    if (memory) inboxes.emplace_back(std::move(memory), ranks);
  }
  const std::vector<at::Tensor> verdicts =
      gather(padded(std::ssize(inboxes) == ranks ? "all" : "", 16));
  if (std::ranges::any_of(verdicts, &std::string_view::empty, address_of)) return nullptr;
  return std::make_shared<Backend>(
      c10::make_intrusive<SharedMemoryBackend>(rank, std::move(inboxes)));
}

}  // namespace headrace::comm
