// One head of attention and its gradients, a strip of queries at a time. It skips the last tiles of
// a strip if the mask discards them, as a causal one or padding does.
#pragma once

#include "headrace/linalg/tiles.h"

namespace headrace::linalg {

template <class Isa>
class Head {
  using V = Vectors<Isa>;
  using Floats = V::Floats;
  static constexpr float kLowest = -__builtin_inff();
  // The queries whose weights are kept until the keys' and the values' gradients have used them.
  static constexpr int64_t kBlock = 11 * kTileRows;

 public:
  static void attend(const Attention& head, const AttentionResults& results) {
    Space space(head, /*times=*/1, kTileRows);
    const float* keys = space.pack(head.key.transposed(), head.width, head.keys);
    const float* values = space.pack(head.value, head.keys, head.width);
    const Output weights = space.take_rows(kTileRows);
    for (int64_t first = 0; first < head.queries; first += kTileRows) {
      const int64_t rows = V::least(kTileRows, head.queries - first);
      const int64_t seen = keys_of_strip(head, first, rows);
      across_width(head, rows, seen, head.query.from(first, 0), keys, weights);
      for (int64_t i = 0; i < rows; ++i) {
        *results.log_sums.from(first + i, 0).data =
            softmax(head, first + i, seen, weights.from(i, 0).data);
      }
      across_keys(head, rows, seen, weights, values, results.output.from(first, 0));
    }
  }

  static void attend_backward(const Attention& head, const AttentionGradients& gradients) {
    Space space(head, /*times=*/2, 2 * kBlock);
    const float* turned_keys = space.pack(head.key.transposed(), head.width, head.keys);
    const float* turned_values = space.pack(head.value.transposed(), head.width, head.keys);
    const float* keys = space.pack(head.key, head.keys, head.width);
    const Output weights = space.take_rows(kBlock);
    const Output slopes = space.take_rows(kBlock);  // the gradients of the scores
    for (int64_t key = 0; key < head.keys; ++key) {
      __builtin_memset(gradients.key.from(key, 0).data, 0, head.width * sizeof(float));
      __builtin_memset(gradients.value.from(key, 0).data, 0, head.width * sizeof(float));
    }
    for (int64_t start = 0; start < head.queries; start += kBlock) {
      const int64_t end = V::least(start + kBlock, head.queries);
      Reach reach{};
      int64_t seen = 0;
      for (int64_t first = start; first < end; first += kTileRows) {
        const int64_t rows = V::least(kTileRows, end - first);
        const int64_t own_keys = keys_of_strip(head, first, rows);
        seen = reach.keys[(first - start) / kTileRows] = own_keys > seen ? own_keys : seen;
        const Output own = slopes.from(first - start, 0);
        across_width(head, rows, seen, head.query.from(first, 0), turned_keys,
                     weights.from(first - start, 0));
        across_width(head, rows, seen, gradients.cotangent.from(first, 0), turned_values, own);
        for (int64_t i = first; i < first + rows; ++i) {
          differentiate(head, gradients, i, seen, weights.from(i - start, 0).data,
                        slopes.from(i - start, 0).data);
        }
        across_keys(head, rows, seen, own, keys, gradients.query.from(first, 0));
      }
      across_queries(head, start, end, reach, weights, gradients.cotangent, space, gradients.value);
      across_queries(head, start, end, reach, slopes, head.query, space, gradients.key);
    }
  }

 private:
  // By strip of a block, how many keys it has scores for. They never get fewer.
  struct Reach {
    int64_t keys[kBlock / kTileRows];  // NOLINT(*-avoid-c-arrays): see tiles.h
  };

  // Hands out this thread's working memory.
  class Space {
   public:
    /// For so many `times` the keys and the values, one block of queries, and `rows` of scores.
    Space(const Attention& head, int64_t times, int64_t rows)
        : stride_(V::round_up(head.keys, V::kColumns) + kLineFloats),
          next_(scratch((V::round_up(head.width, V::kColumns) * ((2 * times * stride_) + kBlock)) +
                        (rows * stride_))) {}

    const float* pack(Input matrix, int64_t depth, int64_t columns) {
      Panels<Isa>::pack(matrix, depth, columns, next_);
      return take(Panels<Isa>::floats_for(depth, columns));
    }

    Output take_rows(int64_t rows) { return {take(rows * stride_), stride_}; }

   private:
    float* take(int64_t floats) {
      next_ += floats;
      return next_ - floats;
    }

    int64_t stride_;
    float* next_;
  };

  // How many keys the queries before `end` see.
  static int64_t keys_before(const Attention& head, int64_t end) {
    return head.is_causal ? V::least(end, head.keys) : head.keys;
  }

  // Whole tiles of them, and at least one.
  static int64_t keys_of_strip(const Attention& head, int64_t first, int64_t rows) {
    if (head.mask.data == nullptr) return keys_before(head, first + rows);
    int64_t count = 1;
    for (int64_t query = first + rows; query-- > first;) {
      const float* mask = head.mask.from(query, 0).data;
      int64_t own = keys_before(head, query + 1);
      while (own > count && mask[own - 1] == kLowest) --own;
      count = own > count ? own : count;
    }
    return V::least(V::round_up(count, kTileRows), head.keys);
  }

  // Scales and masks a vector of one query's scores.
  static Floats scores_at(const Attention& head, int64_t query, int64_t key, int64_t visible,
                          const float* row) {
    Floats scores = V::load(row + key) * head.scale;
    if (head.mask.data != nullptr && key + V::kLanes <= head.keys) {
      scores += V::load(head.mask.from(query, key).data);
    } else if (head.mask.data != nullptr) {
      Floats last{};
      __builtin_memcpy(&last, head.mask.from(query, key).data, (head.keys - key) * sizeof(float));
      scores += last;
    }
    return V::first_lanes(scores, visible - key, kLowest);
  }

  static void across_width(const Attention& head, int64_t rows, int64_t seen, Input a,
                           const float* panels, Output c) {
    Tiles<Isa>::run({rows, V::round_up(seen, V::kColumns), head.width, a, panels, head.width, c});
  }

  static void across_keys(const Attention& head, int64_t rows, int64_t seen, Output a,
                          const float* panels, Output c) {
    Tiles<Isa>::run({rows, head.width, seen, {a.data, a.row_stride}, panels, head.keys, c});
  }

  // c += a' b, over the queries from `start` to `end`, which are all that a holds.
  static void across_queries(const Attention& head, int64_t start, int64_t end, const Reach& reach,
                             Output a, Input b, Space space, Output c) {
    const float* panels = space.pack(b.from(start, 0), end - start, head.width);
    const int64_t seen = reach.keys[(end - start - 1) / kTileRows];
    int64_t skipped = 0;
    for (int64_t key = 0; key < seen; key += kTileRows) {
      while (reach.keys[skipped / kTileRows] <= key) skipped += kTileRows;
      Tiles<Isa>::run({.rows = V::least(kTileRows, seen - key),
                       .columns = head.width,
                       .depth = end - start - skipped,
                       .a = {a.from(skipped, key).data, 1, a.row_stride},
                       .panels = panels + (skipped * V::kColumns),
                       .panel_depth = end - start,
                       .c = c.from(key, 0),
                       .accumulates = true});
    }
  }

  // Of the scores that the query sees, with zeros up to `seen`. Returns the log of the denominator.
  // As in ATen, a row that is all minus infinity gives zeros.
  static float softmax(const Attention& head, int64_t query, int64_t seen, float* row) {
    const int64_t visible = V::least(seen, keys_before(head, query + 1));
    Floats tops = V::splat(kLowest);
    for (int64_t i = 0; i < seen; i += V::kLanes) {
      const Floats scores = scores_at(head, query, i, visible, row);
      V::store(row + i, scores);
      tops = scores > tops ? scores : tops;
    }
    const float largest = V::largest(tops);
    const float top = largest == kLowest ? 0 : largest;
    Floats sums{};
    for (int64_t i = 0; i < seen; i += V::kLanes) {
      const Floats weights = V::exp(V::load(row + i) - top);
      V::store(row + i, weights);
      sums += weights;
    }
    const float sum = V::sum(sums);
    if (sum == 0) return 0;
    const float share = 1 / sum;
    for (int64_t i = 0; i < seen; i += V::kLanes) V::store(row + i, V::load(row + i) * share);
    return top + __builtin_logf(sum);
  }

  // Turns one query's scores into its weights, and their gradients into the scores'.
  static void differentiate(const Attention& head, const AttentionGradients& gradients,
                            int64_t query, int64_t seen, float* weights, float* slopes) {
    const int64_t visible = V::least(seen, keys_before(head, query + 1));
    const float scale = head.scale;
    const float log_sum = *gradients.log_sums.from(query, 0).data;
    const float mean = dot(gradients.output.from(query, 0).data,
                           gradients.cotangent.from(query, 0).data, head.width);
    for (int64_t i = 0; i < seen; i += V::kLanes) {
      const Floats scores = scores_at(head, query, i, visible, weights);
      const Floats weight = V::exp(scores - log_sum);
      V::store(weights + i, weight);
      V::store(slopes + i, weight * (V::load(slopes + i) - mean) * scale);
    }
  }

  static float dot(const float* x, const float* y, int64_t size) {
    Floats sums{};
    int64_t i = 0;
    for (; i + V::kLanes <= size; i += V::kLanes) sums += V::load(x + i) * V::load(y + i);
    float sum = V::sum(sums);
    for (; i < size; ++i) sum += x[i] * y[i];
    return sum;
  }
};

}  // namespace headrace::linalg
