// Defines `encode` and `decode`, for the few source files that list their types.
#pragma once

#include <nlohmann/json.hpp>

#include "headrace/runtime/records.h"

namespace headrace::runtime {

template <class Record>
std::string encode(const Record& record) {
  std::string bytes;
  nlohmann::json::to_cbor(nlohmann::json(record), bytes);
  return bytes;
}

template <class Record>
Record decode(std::string_view bytes) {
  return nlohmann::json::from_cbor(bytes).get<Record>();
}

#define HEADRACE_RECORD(...)                       \
  template std::string encode(const __VA_ARGS__&); \
  template __VA_ARGS__ decode(std::string_view);

}  // namespace headrace::runtime
