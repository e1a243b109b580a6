#include "headrace/comm/framing.h"

#include <cstring>
#include <string>

#include "headrace/comm/record.h"
#include "headrace/dispatch/copies.h"

namespace headrace::comm {
namespace {

// Changes with the protocol.
constexpr uint32_t kProtocol = 0x48520002;
// Room for the fields before the table.
constexpr int64_t kFieldBytes = 32;

at::Tensor part_from(const std::string& bytes, int64_t size, c10::Device device) {
  const at::Tensor part = allocate_bytes(size, c10::kCPU);
  auto* data = static_cast<char*>(part.mutable_data_ptr());
  std::memset(data + bytes.copy(data, bytes.size()), 0, size - bytes.size());
  return dispatch::bring_to(part, device);
}

RecordReader reader_of(const at::Tensor& part) {
  return RecordReader({static_cast<const char*>(part.const_data_ptr()), part.nbytes()});
}

void read_table(RecordReader table, Frame& frame, c10::Device device) {
  for (const int64_t size : table.get_list<c10::DimVector>()) {
    frame.bodies.push_back(allocate_bytes(size, device));
  }
  frame.record = table.get_text();
}

}  // namespace

std::vector<at::Tensor> parts_of(const Frame& frame, HeadSize size, c10::Device device) {
  c10::DimVector sizes;
  for (const at::Tensor& body : frame.bodies) sizes.push_back(body.numel());
  const std::string table = RecordWriter().put_list(sizes).put_text(frame.record).take();
  const bool fits = kFieldBytes + std::ssize(table) <= size.bytes;
  RecordWriter fields;
  fields.put(kProtocol).put(frame.kind).put(frame.tag).put<int64_t>(fits ? 0 : std::ssize(table));
  std::string head = fields.take();
  if (fits) head += table;
  std::vector parts{part_from(head, size.is_padded ? size.bytes : std::ssize(head), device)};
  if (!fits) parts.push_back(part_from(table, std::ssize(table), device));
  for (const at::Tensor& body : frame.bodies) parts.push_back(dispatch::bring_to(body, device));
  return parts;
}

Frame frame_after(const at::Tensor& head, Wire& wire, int peer) {
  const at::Tensor here = dispatch::bring_to(head, c10::kCPU);
  RecordReader fields = reader_of(here);
  if (fields.get<uint32_t>() != kProtocol) fail("it does not run the same version of Headrace");
  Frame frame{.kind = fields.get<Frame::Kind>(), .tag = fields.get<Tag>()};
  if (const auto size = fields.get<int64_t>(); size > 0) {
    const at::Tensor table = allocate_bytes(size, wire.device());
    wire.receive(peer, table)->wait();
    read_table(reader_of(dispatch::bring_to(table, c10::kCPU)), frame, wire.device());
  } else {
    read_table(fields, frame, wire.device());
  }
  return frame;
}

}  // namespace headrace::comm
