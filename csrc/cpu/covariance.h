// The covariance of a table's columns in float64, for Whitening.
//
// torch has no symmetric product, and its general one wants a centred float64 copy of the table.
// Here a few rows at a time are widened and centred in the cache, and one triangle is computed.
#pragma once

#include <atomic>
#include <optional>
#include <vector>

#include "common/backend.h"
#include "cpu/walker.h"

namespace torchnorm::cpu {

// Up to kProductRows rows of some columns, standardised.
class Panel {
  static constexpr int kWidth = kLanes<double>;

 public:
  Panel(const Standardised& table, int64_t first, int64_t columns)
      : table_(table),
        first_(first),
        columns_(columns),
        vectors_(ceil_div(columns, kWidth)),
        pitch_(vectors_ | 1),  // odd, to spread over cache sets
        centre_(vectors_),
        gain_(vectors_),
        sums_(vectors_),
        values_(scratch_.reserve(pitch_ * kProductRows)) {
    memcpy(centre_.data(), table.centre + first, columns * sizeof(double));
    memcpy(gain_.data(), table.gain + first, columns * sizeof(double));
  }

  int64_t columns() const { return columns_; }
  int64_t vectors() const { return vectors_; }
  int64_t pitch() const { return pitch_; }
  const Doubles* values() const { return values_; }
  // Of all the rows loaded so far.
  const double* sums() const { return reinterpret_cast<const double*>(sums_.data()); }

  void load(int64_t row, int64_t rows) {
    table_.dtype == DType::kFloat64 ? load_as<double>(row, rows) : load_as<float>(row, rows);
  }

 private:
  template <class T>
  [[gnu::flatten]] void load_as(int64_t row, int64_t rows) {
    using Narrow = typename VectorOf<T, kWidth>::type;
    const T* data = static_cast<const T*>(table_.data);
    const int64_t stride = table_.columns, elements = table_.rows * stride, pitch = pitch_;
    for (int64_t v = 0; v < vectors_; ++v) {
      const Doubles centre = centre_[v], gain = gain_[v];
      Doubles sum{}, *to = values_ + v;
      int64_t offset = row * stride + first_ + v * kWidth;
      for (int64_t i = 0; i < rows; ++i, offset += stride) {
        __builtin_prefetch(data + smaller(offset + kProductRows * stride, elements - 1), 0, 2);
        // Lanes past the panel's last column hold other values, whose products are never used.
        const Narrow x = offset + kWidth <= elements
                             ? load_whole<Narrow>(data + offset)
                             : load_first<Narrow>(data + offset, elements - offset, false);
        const Doubles u = (__builtin_convertvector(x, Doubles) - centre) * gain;
        to[i * pitch] = u;
        sum += u;
      }
      sums_[v] += sum;
    }
  }

  const Standardised& table_;
  const int64_t first_, columns_, vectors_, pitch_;
  std::vector<Doubles> centre_, gain_, sums_;
  Scratch<Doubles> scratch_;
  Doubles* const values_;
};

// The products of one panel's columns with another's, summed over rows. For a panel with itself,
// only the lower triangle.
class Products {
  static constexpr int kWidth = kLanes<double>;
  // The sums that stay in registers: kWidth rows of so many vectors.
  static constexpr int kVectors = 3;

 public:
  Products() = default;
  Products(const Panel& down, const Panel& across)
      : pitch_(across.vectors()), sums_(down.vectors() * kWidth * pitch_) {}

  double at(int64_t i, int64_t j) const { return sums_[i * pitch_ + j / kWidth][j % kWidth]; }

  void add(const Panel& down, const Panel& across, int64_t rows) {
    const bool triangle = &down == &across;
    for (int64_t j = 0; j < across.vectors(); j += kVectors) {
      for (int64_t i = triangle ? j : 0; i < down.vectors(); ++i) {
        const int64_t wanted = (triangle ? i + 1 : across.vectors()) - j;
        const auto kernel = wanted == 1   ? &Products::add_block<1>
                            : wanted == 2 ? &Products::add_block<2>
                                          : &Products::add_block<kVectors>;
        (this->*kernel)(down, i, across, j, rows);
      }
    }
  }

 private:
  // The columns of `down`'s i-th vector, by those of kCount vectors of `across` from the j-th.
  template <int kCount>
  [[gnu::flatten, gnu::noinline]] void add_block(const Panel& down, int64_t i, const Panel& across,
                                                 int64_t j, int64_t rows) {
    const double* left = reinterpret_cast<const double*>(down.values() + i);
    const Doubles* right = across.values() + j;
    Doubles block[kWidth * kCount] = {};
    for (; rows > 0; --rows, left += down.pitch() * kWidth, right += across.pitch()) {
#pragma GCC unroll 24
      for (int k = 0; k < kWidth * kCount; ++k)
        block[k] = mad_quickly(splat<Doubles>(left[k / kCount]), right[k % kCount], block[k]);
    }
    Doubles* sums = &sums_[i * kWidth * pitch_ + j];
    const int64_t pitch = pitch_;
#pragma GCC unroll 24
    for (int k = 0; k < kWidth * kCount; ++k) sums[k / kCount * pitch + k % kCount] += block[k];
  }

  int64_t pitch_ = 0;
  std::vector<Doubles> sums_;
};

// The matrix is cut into squares, and the rows into parts if there are too few squares to share
// out.
class Covariance {
 public:
  Covariance(const Standardised& table, const Host& host)
      : table_(table),
        host_(host),
        panels_(ceil_div(table.columns, kProductColumns)),
        threads_(std::clamp<int64_t>(
            table.rows * table.columns * (table.columns + 32) / kProductsPerThread, 1,
            host.threads)) {
    for (int64_t down = 0; down < panels_; ++down) {
      for (int64_t across = 0; across <= down; ++across) squares_.push_back({down, across});
    }
    const int64_t wanted = panels_ == 1 ? threads_ : ceil_div(4 * threads_, std::ssize(squares_));
    parts_ = smaller(wanted, ceil_div(table.rows, kProductRows));
    products_.resize(squares_.size() * parts_);
    sums_.resize(parts_ * table.columns);
  }

  void run(double* mean, double* covariance) {
    share_out(std::ssize(products_), [&](int64_t task) { sum_part(task); });
    for (int64_t i = 0; i < table_.columns; ++i) {
      double sum = 0;
      for (int64_t part = 0; part < parts_; ++part) sum += sums_[part * table_.columns + i];
      mean[i] = sum / table_.rows;
    }
    share_out(std::ssize(squares_), [&](int64_t square) { conclude(square, mean, covariance); });
  }

 private:
  struct Square {
    int64_t down, across;
  };

  // Tasks differ in length. Which thread takes one has no effect on the result.
  template <class F>
  void share_out(int64_t tasks, F&& f) const {
    std::atomic<int64_t> next = 0;
    host_.parallel(smaller(threads_, tasks), [&](int64_t) {
      for (int64_t task; (task = next++) < tasks;) f(task);
    });
  }

  int64_t columns_of(int64_t panel) const {
    return smaller(kProductColumns, table_.columns - panel * kProductColumns);
  }

  void sum_part(int64_t task) {
    const auto [i, j] = squares_[task / parts_];
    const int64_t part = task % parts_, end = table_.rows * (part + 1) / parts_;
    Panel down(table_, i * kProductColumns, columns_of(i));
    std::optional<Panel> other;
    const Panel& across = i == j ? down : other.emplace(table_, j * kProductColumns, columns_of(j));
    Products& products = products_[task] = Products(down, across);
    for (int64_t row = table_.rows * part / parts_; row < end; row += kProductRows) {
      const int64_t rows = smaller(kProductRows, end - row);
      down.load(row, rows);
      if (other) other->load(row, rows);
      products.add(down, across, rows);
    }
    if (i == j)
      std::copy_n(down.sums(), down.columns(), &sums_[part * table_.columns + i * kProductColumns]);
  }

  void conclude(int64_t square, const double* mean, double* covariance) const {
    const auto [down, across] = squares_[square];
    const int64_t columns = table_.columns;
    for (int64_t i = 0; i < columns_of(down); ++i) {
      for (int64_t j = 0; j < (down == across ? i + 1 : columns_of(across)); ++j) {
        double sum = 0;
        for (int64_t part = 0; part < parts_; ++part)
          sum += products_[square * parts_ + part].at(i, j);
        const int64_t a = down * kProductColumns + i, b = across * kProductColumns + j;
        covariance[a * columns + b] = covariance[b * columns + a] =
            sum / table_.rows - mean[a] * mean[b];
      }
    }
  }

  const Standardised& table_;
  const Host& host_;
  const int64_t panels_, threads_;
  int64_t parts_;
  std::vector<Square> squares_;
  std::vector<Products> products_;  // [square][part]
  std::vector<double> sums_;        // [part][column]
};

inline void covariance(const Standardised& table, double* mean, double* matrix, const Host& host) {
  Covariance(table, host).run(mean, matrix);
}

}  // namespace torchnorm::cpu
