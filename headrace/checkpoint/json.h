// Reads JSON that may be damaged. Only this layer's sources include it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/checkpoint/file.h"

namespace headrace::checkpoint {

using Json = nlohmann::json;

/// For a header or an index. The safetensors package has the same limit.
inline constexpr int64_t kMostJsonBytes = 100'000'000;
inline constexpr int kMostJsonDepth = 64;

/// Refuses more than `kMostJsonBytes` before reading any.
std::string read_json_text(const File& file, int64_t offset, uint64_t count);

Json parse_json(std::string_view text, const std::filesystem::path& file);

/// These throw as `Json`'s own accessors do, where those would convert.
int64_t natural(const Json& value);
std::vector<int64_t> naturals(const Json& values);
const Json::object_t& members(const Json& object);

/// Runs `interpret`, and refuses `file` if it finds a field missing or of another type.
template <class Interpret>
auto interpreting(const std::filesystem::path& file, const Interpret& interpret) {
  try {
    return interpret();
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();
    refuse_damaged(file, message.substr(message.find(' ') + 1));  // after the exception's number
  }
}

}  // namespace headrace::checkpoint
