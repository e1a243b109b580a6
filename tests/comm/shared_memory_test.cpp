// Shared memory, and bytes on their way through a ring.
#include <gmock/gmock.h>

#include <random>
#include <thread>

#include "headrace/comm/shared_memory.h"

namespace headrace::comm {
namespace {

// The next few of them.
template <class Byte>
std::span<Byte> take_some(std::span<Byte>& rest, std::mt19937& dice) {
  const std::span<Byte> some = rest.first(std::min<size_t>(dice() % 300, rest.size()));
  rest = rest.subspan(some.size());
  return some;
}

TEST(Ring, BytesPassThroughOneOfAnySizeWhileBothEndsRun) {
  for (const unsigned size : {1, 7, 100, 4096}) {
    std::mt19937 dice(size);
    std::string sent(20'000, '\0');
    for (char& each : sent) each = static_cast<char>(dice());
    std::string received(sent.size(), '\0');
    Ring::Counts counts;
    std::vector<char> bytes(size);
    const Ring ring(counts, bytes);
    const std::jthread writing([&, dice]() mutable {
      for (std::span<const char> rest = sent; !rest.empty();) {
        for (auto some = take_some(rest, dice); !ring.write(some);) std::this_thread::yield();
      }
    });
    dice.discard(1);
    for (std::span<char> rest = received; !rest.empty();) {
      for (auto some = take_some(rest, dice); !ring.read(some);) std::this_thread::yield();
    }
    EXPECT_EQ(received, sent) << size;
  }
}

TEST(MemoryFile, AnAddressLeadsOnlyToTheMemoryThatGaveIt) {
  auto memory = MemoryFile::make(4096);
  const std::string address = memory->address();
  MemoryFile::find(address, 4096)->bytes().back() = 'x';
  EXPECT_EQ(memory->bytes().back(), 'x');
  EXPECT_EQ(MemoryFile::find(address, 8192), nullptr);
  memory.reset();
  EXPECT_EQ(MemoryFile::find(address, 4096), nullptr);
  // It has the same process id and descriptor, as a rank in another container may.
  memory = MemoryFile::make(4096);
  EXPECT_EQ(MemoryFile::find(address, 4096), nullptr);
}

}  // namespace
}  // namespace headrace::comm
