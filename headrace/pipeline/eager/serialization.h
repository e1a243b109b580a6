// What eager stages send to other processes, where a parcel's pointers mean nothing.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "headrace/pipeline/eager/parcel.h"
#include "headrace/pipeline/loss.h"

namespace headrace::pipeline {

/// A `Parcel` with numbers in place of its pointers and of its skips' names.
struct Label {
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
  std::vector<Parcel::Place> value;
  std::optional<std::string> structure;
  std::vector<std::pair<size_t, Parcel::Place>> skips;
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
  /// As `LentArguments::take_back` returns them. Their contents are the message's last tensors.
  std::vector<std::pair<size_t, size_t>> written;
  // From the last stage:
  std::optional<double> divisor;
  std::vector<LossShare> shares;
  std::vector<Label> outputs;
  std::string barrier;  // these two as in `WholeLoss`
  std::vector<std::string> sync_points;
};

/// One rank's, for one batch.
class ParcelSerializer {
 public:
  /// Refers to `chain`.
  ParcelSerializer(const detail::Chain& chain, int rank);

  Label label_of(const Parcel& parcel);
  /// The message that a label came with, as its sender had it.
  comm::Message open(const Label& label, detail::Tensors tensors);

 private:
  using WeakStorage = decltype(dispatch::Extent::storage);

  Label::Extent write(const dispatch::Extent& extent);
  dispatch::Extent read(const Label::Extent& extent);
  [[nodiscard]] size_t number_of(const SkipName& skip) const;

  const detail::Chain& chain_;
  int rank_;
  std::vector<SkipName> skips_;  // in the order of the layers
  std::map<WeakStorage, Label::Storage> numbers_;
  std::map<Label::Storage, WeakStorage> storages_;
};

}  // namespace headrace::pipeline
