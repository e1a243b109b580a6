// What the simulator's streams are known to have waited for, as vector clocks, and the check of
// each use of memory against that. All of it may be called from any thread.
#pragma once

#include <c10/core/Stream.h>

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <vector>

namespace headrace::simulator {

/// For each stream, how many of its operations are behind.
using Clock = std::unordered_map<c10::Stream, uint64_t>;

/// As a caching allocator's: once freed, it may at once be given out again on its `home` stream.
struct Block {
  c10::Stream home;
  std::vector<std::byte> bytes;
  std::unordered_set<c10::Stream> recorded;
  Clock write;  // the last one
  Clock reads;  // since then
};

Clock clock_of(c10::Stream stream);
void wait(c10::Stream stream, const Clock& event);

/// Nothing is known to be finished until the host has waited for it.
void finish(const Clock& event);
bool is_finished(const Clock& event);

enum class Use : std::uint8_t { read, write };

void note_allocation(const Block& block);
void note_use(Block& block, c10::Stream stream, Use use, std::string_view op);
void note_record(Block& block, c10::Stream stream);
void note_free(const Block& block);
void note_side_copy();

}  // namespace headrace::simulator
