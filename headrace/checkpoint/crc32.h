// The checksum of tensors and of the index.
#pragma once

#include <cstdint>
#include <string_view>

namespace headrace::checkpoint {

/// The CRC-32 of zlib and PNG. `before` is that of the bytes which precede these.
uint32_t crc32(std::string_view bytes, uint32_t before = 0);

}  // namespace headrace::checkpoint
