#include "headrace/comm/ring.h"

#include <algorithm>

namespace headrace::comm {

bool Ring::write(std::span<const char>& rest) const {
  const uint64_t written = counts_->written;
  const uint64_t unread = written - counts_->read;
  if (unread == 0) counts_->front = written;
  const size_t count = std::min(rest.size(), bytes_.size() - unread);
  const size_t start = (written - counts_->front) % bytes_.size();
  const size_t before_end = std::min(count, bytes_.size() - start);
  std::copy_n(rest.data(), before_end, bytes_.data() + start);
  std::copy_n(rest.data() + before_end, count - before_end, bytes_.data());
  counts_->written = written + count;
  rest = rest.subspan(count);
  return rest.empty();
}

// `front` holds still from when there is something to read until it is counted as read.
bool Ring::read(std::span<char>& rest) const {
  const uint64_t read = counts_->read;
  const size_t count = std::min(rest.size(), counts_->written - read);
  if (count == 0) return rest.empty();
  const size_t start = (read - counts_->front) % bytes_.size();
  const size_t before_end = std::min(count, bytes_.size() - start);
  std::copy_n(bytes_.data() + start, before_end, rest.data());
  std::copy_n(bytes_.data(), count - before_end, rest.data() + before_end);
  counts_->read = read + count;
  rest = rest.subspan(count);
  return rest.empty();
}

}  // namespace headrace::comm
