// Errors and warnings. A message names the call, the values and the way out.
#pragma once

#include <functional>
#include <stdexcept>
#include <string>

#include "headrace/base/text.h"

namespace headrace {

/// Base of everything Headrace throws. `RuntimeError` in Python.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The caller passed something unusable. `ValueError` in Python.
class ArgumentError : public Error {
 public:
  using Error::Error;
};

/// The model does something that a graph cannot reproduce.
class CaptureError : public Error {
 public:
  using Error::Error;
};

/// Stashes and pops do not pair up. Also a `TypeError` in Python.
class SkipError : public ArgumentError {
 public:
  using ArgumentError::ArgumentError;
};

template <class Exception = Error, class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw Exception(concat(parts...));
}

using WarningHandler = std::function<void(const std::string&)>;

/// Returns the previous handler. The first one prints to standard error.
WarningHandler set_warning_handler(WarningHandler handler);

void warn(const std::string& message);

}  // namespace headrace
