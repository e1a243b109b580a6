// The 128-bit FNV-1a hash.
#include "headrace/codegen/digest.h"

namespace headrace::codegen {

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

}  // namespace headrace::codegen
