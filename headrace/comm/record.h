// Values as bytes, for a process of the same build and byte order.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "headrace/base/error.h"

namespace headrace::comm {

template <class Value>
concept Number = std::is_arithmetic_v<Value> || std::is_enum_v<Value>;

class RecordWriter {
 public:
  template <Number Value>
  RecordWriter& put(Value value) {
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
    return *this;
  }

  RecordWriter& put_text(std::string_view text) {
    put<uint64_t>(text.size());
    bytes_ += text;
    return *this;
  }

  template <class Range>
  RecordWriter& put_list(const Range& values) {
    put<uint64_t>(values.size());
    for (const int64_t value : values) put(value);
    return *this;
  }

  [[nodiscard]] size_t size() const { return bytes_.size(); }
  std::string take() { return std::move(bytes_); }

 private:
  std::string bytes_;
};

/// Throws `Error` rather than read past the end.
class RecordReader {
 public:
  explicit RecordReader(std::string_view bytes) : rest_(bytes) {}

  template <Number Value>
  Value get() {
    Value value;
    advance(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }

  [[nodiscard]] std::string_view rest() const { return rest_; }
  std::string_view get_text() { return advance(get<uint64_t>()); }

  template <class List>
  List get_list() {
    List values;
    for (auto left = get<uint64_t>(); left > 0; --left) values.push_back(get<int64_t>());
    return values;
  }

 private:
  std::string_view advance(size_t count) {
    if (count > rest_.size()) fail("A message ends early. Do all ranks run the same Headrace?");
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  std::string_view rest_;
};

}  // namespace headrace::comm
