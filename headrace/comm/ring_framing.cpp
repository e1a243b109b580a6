#include "headrace/comm/ring_framing.h"

#include <utility>

#include "headrace/dispatch/copies.h"

namespace headrace::comm {
namespace {

template <class Value>
std::span<char> memory_of(Value* first, size_t count) {
  return {reinterpret_cast<char*>(first), count * sizeof(Value)};
}

}  // namespace

void RingWriter::add(Frame frame) {
  for (at::Tensor& body : frame.bodies) body = dispatch::bring_to(body, c10::kCPU);
  frames_.push_back(std::move(frame));
}

void RingWriter::begin(const Frame& frame) {
  head_ = {.tag = frame.tag, .record_bytes = frame.record.size(), .bodies = frame.bodies.size()};
  sizes_.clear();
  for (const at::Tensor& body : frame.bodies) sizes_.push_back(body.numel());
  rest_ = {memory_of(&head_, 1), memory_of(sizes_.data(), sizes_.size()), frame.record};
  for (const at::Tensor& body : frame.bodies) {
    rest_.emplace_back(static_cast<const char*>(body.const_data_ptr()), body.nbytes());
  }
}

bool RingWriter::write(const Ring& ring) {
  for (; !frames_.empty(); frames_.pop_front()) {
    if (rest_.empty()) begin(frames_.front());
    for (; !rest_.empty(); rest_.pop_front()) {
      if (!ring.write(rest_.front())) return false;
    }
  }
  return true;
}

void RingWriter::clear() {
  rest_.clear();
  frames_.clear();
}

void RingReader::expect_next_part() {
  if (part_ == Part::none) {
    part_ = Part::head;
    rest_ = {memory_of(&head_, 1)};
  } else if (part_ == Part::head) {
    part_ = Part::table;
    frame_ = {.tag = head_.tag, .record = std::string(head_.record_bytes, '\0')};
    sizes_.resize(head_.bodies);
    rest_ = {memory_of(sizes_.data(), sizes_.size()), frame_.record};
  } else {
    part_ = Part::bodies;
    for (const int64_t size : sizes_) {
      const at::Tensor& body = frame_.bodies.emplace_back(allocate_bytes(size, c10::kCPU));
      rest_.emplace_back(static_cast<char*>(body.mutable_data_ptr()), size);
    }
  }
}

std::optional<Frame> RingReader::read(const Ring& ring) {
  while (true) {
    for (; !rest_.empty(); rest_.pop_front()) {
      if (!ring.read(rest_.front())) return std::nullopt;
    }
    if (part_ == Part::bodies) break;
    expect_next_part();
  }
  part_ = Part::none;
  return std::move(frame_);
}

}  // namespace headrace::comm
