#include "headrace/checkpoint/crc32.h"

#include <array>
#include <cstddef>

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

}  // namespace headrace::checkpoint
