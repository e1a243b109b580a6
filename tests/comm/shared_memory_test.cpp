// Shared memory, and frames on their way through a ring.
#include "headrace/comm/shared_memory.h"

#include <ATen/ops/equal.h>
#include <ATen/ops/randint.h>
#include <gmock/gmock.h>

#include <random>
#include <thread>

#include "headrace/comm/ring_framing.h"

namespace headrace::comm {
namespace {

std::vector<Frame> random_frames(unsigned seed) {
  std::mt19937 dice(seed);
  std::vector<Frame> frames(200);
  for (Frame& frame : frames) {
    frame.tag = dice();
    for (auto left = dice() % 50; left > 0; --left) frame.record += static_cast<char>(dice());
    for (auto left = dice() % 3; left > 0; --left) {
      frame.bodies.push_back(at::randint(256, {1 + static_cast<int>(dice() % 300)}, c10::kByte));
    }
  }
  return frames;
}

void expect_same_frame(const Frame& got, const Frame& sent) {
  EXPECT_EQ(got.tag, sent.tag);
  EXPECT_EQ(got.record, sent.record);
  EXPECT_TRUE(std::ranges::equal(got.bodies, sent.bodies, at::equal));
}

TEST(Ring, FramesPassWholeThroughOneOfAnySize) {
  for (const unsigned size : {1, 7, 24, 100, 4096}) {
    SCOPED_TRACE(size);
    const std::vector<Frame> frames = random_frames(size);
    Ring::Counts counts;
    std::vector<char> bytes(size);
    const Ring ring(counts, bytes);
    RingWriter writer;
    RingReader reader;
    std::mt19937 dice(size);
    for (size_t added = 0, taken = 0; taken < frames.size();) {
      const auto move = dice() % 4;
      if (move == 0 && added < frames.size()) writer.add(frames[added++]);
      if (move == 1) writer.write(ring);
      if (move < 2) continue;
      if (const auto frame = reader.read(ring)) expect_same_frame(*frame, frames[taken++]);
    }
    EXPECT_TRUE(ring.is_empty() && writer.is_empty());
  }
}

TEST(Ring, ItsEndsMayRunAtOnce) {
  const std::vector<Frame> frames = random_frames(0);
  Ring::Counts counts;
  std::vector<char> bytes(1000);
  const Ring ring(counts, bytes);
  const std::jthread writing([&] {
    RingWriter writer;
    for (const Frame& frame : frames) {
      writer.add(frame);
      while (!writer.write(ring)) std::this_thread::yield();
    }
  });
  RingReader reader;
  for (size_t taken = 0; taken < frames.size();) {
    const std::optional<Frame> frame = reader.read(ring);
    frame ? expect_same_frame(*frame, frames[taken++]) : std::this_thread::yield();
  }
}

TEST(SharedMemory, AnAddressLeadsOnlyToTheMemoryThatGaveIt) {
  auto memory = SharedMemory::make(4096);
  const std::string address = memory->address();
  SharedMemory::find(address, 4096)->bytes().back() = 'x';
  EXPECT_EQ(memory->bytes().back(), 'x');
  EXPECT_EQ(SharedMemory::find(address, 8192), nullptr);
  memory.reset();
  EXPECT_EQ(SharedMemory::find(address, 4096), nullptr);
  // It has the same process id and descriptor, as a rank in another container may.
  memory = SharedMemory::make(4096);
  EXPECT_EQ(SharedMemory::find(address, 4096), nullptr);
}

}  // namespace
}  // namespace headrace::comm
