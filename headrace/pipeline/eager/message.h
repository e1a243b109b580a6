// What an eager stage hands to a later one, as a message: its output, its stashed tensors, or both.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "headrace/comm/transport.h"
#include "headrace/dispatch/copies.h"
#include "headrace/dispatch/tape.h"
#include "headrace/pipeline/chain.h"
#include "headrace/pipeline/eager/rows.h"
#include "headrace/pipeline/loss.h"
#include "headrace/pipeline/stash.h"

namespace headrace::pipeline {

/// The note on such a message. It holds each tensor once, however often the value does.
struct Metadata {
  struct Item {
    bool requires_grad = false;
    int64_t version = 0;
    RowNote rows;
    /// Where it would lie had nothing been copied to another device.
    std::optional<dispatch::Extent> extent;
  };
  using Place = std::optional<size_t>;  // among the items, or nothing for an undefined tensor
  /// A stashed tensor on its way past the receiver, which must not write to its memory.
  struct Underway {
    SkipName skip;
    int destination = 0;
    dispatch::Extent extent;
  };

  std::vector<Item> items;
  std::vector<Place> value;
  std::shared_ptr<const void> structure;
  std::vector<std::pair<SkipName, Place>> skips;
  std::vector<Underway> underway;
  uint64_t next_stream = 0;   // of the micro-batch's random numbers
  bool is_postponed = false;  // in place of gradients: the loss waits for all micro-batches

  static const Metadata& of(const comm::Message& message) {
    return *static_cast<const Metadata*>(message.note.get());
  }
};

class Packer {
 public:
  /// Appends to `originals` each tensor that it packs, with its history. `rows` may be null, and
  /// `inputs` are the stage's.
  /// What lies in `buffer_memory` is copied, since the next micro-batch may write to it.
  Packer(detail::Tensors& originals, RowTracker* rows, std::span<const comm::Message> inputs = {},
         const std::unordered_set<const void*>* buffer_memory = nullptr)
      : originals_(originals), rows_(rows), inputs_(inputs), buffer_memory_(buffer_memory) {}

  void add_value(const detail::Value& value);
  void add_skip(const SkipName& skip, const at::Tensor& tensor);
  /// For the next stage, `stage`: notes the skips that go past it, of its inputs and this one.
  void pass_on_underway(int stage);
  void add_underway(const SkipRoute& route, const at::Tensor& tensor);
  comm::Message finish(uint64_t next_stream) &&;

 private:
  Metadata::Place add(const at::Tensor& tensor);

  detail::Tensors& originals_;
  RowTracker* rows_;
  std::span<const comm::Message> inputs_;
  const std::unordered_set<const void*>* buffer_memory_;
  Metadata parcel_;
  detail::Tensors tensors_;
  std::unordered_map<const void*, size_t> places_;
};

/// Admits the message's tensors to the tape, stashes its skips, and returns its value.
detail::Value unpack(const comm::Message& message, dispatch::Tape& tape, Stash& stash,
                     RowTracker* rows);

/// With copies of its tensors.
comm::Message duplicate(const comm::Message& message);

/// Autograd does not know that tensors of a stage share memory with each other, or with those on
/// their way to another. So writes to such tensors are refused, by these two.
void check_unwritten(const comm::Message& message);
void check_writes_are_private(const std::vector<comm::Message>& messages);

// What eager stages send to other processes, where a metadata's pointers mean nothing.

/// A `Metadata` with numbers in place of its pointers and of its skips' names.
struct Header {
  using Storage = std::pair<int, size_t>;  // the rank that first sent it, and a serial number
  struct Extent {
    Storage storage;
    int64_t begin = 0;
    int64_t end = 0;
  };
  struct Item {
    bool requires_grad = false;
    RowNote rows;
    std::optional<Extent> extent;
  };
  struct Underway {
    size_t skip = 0;
    int destination = 0;
    Extent extent;
  };

  std::vector<Item> items;
  std::vector<Metadata::Place> value;
  std::optional<std::string> structure;
  std::vector<std::pair<size_t, Metadata::Place>> skips;
  std::vector<Underway> underway;
  uint64_t next_stream = 0;
  bool is_postponed = false;
};

/// What each rank tells the others once its stages have run. Its message holds the tensors of the
/// shares, or of the outputs.
struct EagerReport {
  bool is_random = false;
  bool uses_half_precision = false;
  bool may_count_rows = false;  // these two as in `RowRegistry`
  bool keeps_rows = false;
  bool may_count_in_backward = false;
  bool has_threshold = false;  // as in `Checked`
  /// As `StageArguments::take_back` returns them. Their contents are the message's last tensors.
  std::vector<std::pair<size_t, size_t>> written;
  // From the last stage:
  std::optional<double> divisor;
  std::vector<LossShare> shares;
  std::vector<Header> outputs;
  std::string barrier;  // these two as in `WholeLoss`
  std::vector<std::string> sync_points;
};

/// One rank's, for one batch.
class HeaderCodec {
 public:
  /// Refers to `chain`.
  HeaderCodec(const detail::Chain& chain, int rank);

  Header header_of(const Metadata& metadata);
  /// The message that a header came with, as its sender had it.
  comm::Message open(const Header& header, detail::Tensors tensors);

 private:
  using WeakStorage = decltype(dispatch::Extent::storage);

  Header::Extent write(const dispatch::Extent& extent);
  dispatch::Extent read(const Header::Extent& extent);
  [[nodiscard]] size_t number_of(const SkipName& skip) const;

  const detail::Chain& chain_;
  int rank_;
  std::vector<SkipName> skips_;  // in the order of the layers
  std::map<WeakStorage, Header::Storage> numbers_;
  std::map<Header::Storage, WeakStorage> storages_;
};

}  // namespace headrace::pipeline
