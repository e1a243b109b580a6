#include "headrace/checkpoint/json.h"

#include <utility>

namespace headrace::checkpoint {
namespace {

bool nests_too_deeply(std::string_view text) {
  int depth = 0;
  bool is_quoted = false;
  for (size_t i = 0; i < text.size() && depth <= kMostJsonDepth; ++i) {
    const char letter = text[i];
    if (letter == '\\') ++i;
    if (letter == '"') is_quoted = !is_quoted;
    if (is_quoted) continue;
    if (letter == '[' || letter == '{') ++depth;
    if (letter == ']' || letter == '}') --depth;
  }
  return depth > kMostJsonDepth;
}

}  // namespace

std::string read_json_text(const File& file, int64_t offset, uint64_t count) {
  if (count > kMostJsonBytes) {
    refuse_damaged(file.path(), "it claims ", count, " bytes of JSON, and the limit is ",
                   kMostJsonBytes);
  }
  if (offset + static_cast<int64_t>(count) > file.size()) {
    refuse_damaged(file.path(), "it is cut short, at ", counted(file.size(), "byte"));
  }
  return file.read(offset, static_cast<int64_t>(count));
}

Json parse_json(std::string_view text, const std::filesystem::path& file) {
  if (nests_too_deeply(text)) {
    refuse_damaged(file, "its JSON is nested more than ", kMostJsonDepth, " deep");
  }
  // The parser's own messages quote the bytes, which need not be text.
  Json parsed = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (parsed.is_discarded()) refuse_damaged(file, "its JSON does not parse");
  return parsed;
}

int64_t natural(const Json& value) {
  if (value.is_number_unsigned() && std::in_range<int64_t>(value.get<uint64_t>())) {
    return value.get<int64_t>();
  }
  throw Json::type_error::create(0, "a size is not a whole number from 0 to 2^63 - 1", &value);
}

std::vector<int64_t> naturals(const Json& values) {
  std::vector<int64_t> numbers;
  for (const Json& value : values.get_ref<const Json::array_t&>()) {
    numbers.push_back(natural(value));
  }
  return numbers;
}

const Json::object_t& members(const Json& object) {
  if (object.is_object()) return object.get_ref<const Json::object_t&>();
  throw Json::type_error::create(0, concat("type must be object, but is ", object.type_name()),
                                 &object);
}

}  // namespace headrace::checkpoint
