// The covariance of a table's columns in float64, for Whitening.
//
// torch has no symmetric product, and its general one wants a centred float64 copy of the table.
// Here a few rows at a time are widened and centred in the cache, and one triangle is computed.
#pragma once

#include <optional>
#include <vector>

#include "common/backend.h"
#include "cpu/products.h"
#include "cpu/walker.h"

namespace torchnorm::cpu {

// The sums that stay in registers are those of one vector's columns with a strip of so many
// vectors.
inline constexpr int kStripVectors = 3;

// Up to kProductRows rows of some columns, standardised, as [strip][row][vector].
class Panel {
  static constexpr int kWidth = kLanes<double>;

 public:
  Panel(const Standardised& table, int64_t first, int64_t columns)
      : table_(table),
        first_(first),
        columns_(columns),
        vectors_(ceil_div(columns, kWidth)),
        centre_(vectors_),
        gain_(vectors_),
        sums_(vectors_),
        values_(scratch_.reserve(round_up(vectors_, kStripVectors) * kProductRows)) {
    memcpy(centre_.data(), table.centre + first, columns * sizeof(double));
    memcpy(gain_.data(), table.gain + first, columns * sizeof(double));
  }

  int64_t columns() const { return columns_; }
  int64_t vectors() const { return vectors_; }
  // The v-th vector of the first row. That of the next row is kStripVectors further on.
  Doubles* vector(int64_t v) const {
    return values_ + v / kStripVectors * kStripVectors * kProductRows + v % kStripVectors;
  }
  // Of all the rows loaded so far.
  const double* sums() const { return reinterpret_cast<const double*>(sums_.data()); }

  void load(int64_t row, int64_t rows) {
    table_.dtype == DType::kFloat64 ? load_as<double>(row, rows) : load_as<float>(row, rows);
    ahead_ = row + rows;
  }

  // Asks for the next few rows. Spread among the products, this hides the wait for memory.
  void prefetch(int64_t rows) {
    prefetch_rows(table_, ahead_, ahead_ + rows, first_, columns_);
    ahead_ += rows;
  }

 private:
  template <class T>
  [[gnu::flatten]] void load_as(int64_t row, int64_t rows) {
    for (int64_t v = 0; v < vectors_; ++v) {
      const Doubles centre = centre_[v], gain = gain_[v];
      Doubles sum{}, *to = vector(v);
      // The products of lanes past the panel's last column are never used.
      read_down<T, double>(table_, row, rows, first_ + v * kWidth, [&](int64_t i, Doubles x) {
        const Doubles u = (x - centre) * gain;
        to[i * kStripVectors] = u;
        sum += u;
      });
      sums_[v] += sum;
    }
  }

  const Standardised& table_;
  const int64_t first_, columns_, vectors_;
  std::vector<Doubles> centre_, gain_, sums_;
  Scratch<Doubles> scratch_;
  Doubles* const values_;
  int64_t ahead_ = 0;  // the first row that has not been asked for
};

// The products of one panel's columns with another's, summed over rows. For a panel with itself,
// only the lower triangle.
class Products {
  static constexpr int kWidth = kLanes<double>;

 public:
  Products() = default;
  Products(const Panel& down, const Panel& across)
      : pitch_(across.vectors()), sums_(down.vectors() * kWidth * pitch_) {}

  double at(int64_t i, int64_t j) const { return sums_[i * pitch_ + j / kWidth][j % kWidth]; }

  void add(Panel& down, Panel& across, int64_t rows) {
    const bool triangle = &down == &across;
    const int64_t blocks = ceil_div(across.vectors(), kStripVectors) * down.vectors();
    const int64_t ahead = ceil_div(rows, triangle ? ceil_div(blocks, 2) : blocks);
    int64_t asked = 0;
    for (int64_t j = 0; j < across.vectors(); j += kStripVectors) {
      for (int64_t i = triangle ? j : 0; i < down.vectors(); ++i) {
        const int64_t wanted = (triangle ? i + 1 : across.vectors()) - j;
        const auto kernel = wanted == 1   ? &Products::add_block<1>
                            : wanted == 2 ? &Products::add_block<2>
                                          : &Products::add_block<kStripVectors>;
        if (asked < rows) {
          down.prefetch(ahead);
          if (!triangle) across.prefetch(ahead);
          asked += ahead;
        }
        (this->*kernel)(down, i, across, j, rows);
      }
    }
  }

 private:
  // The columns of `down`'s i-th vector, by those of kCount vectors of `across` from the j-th.
  template <int kCount>
  [[gnu::flatten, gnu::noinline]] void add_block(const Panel& down, int64_t i, const Panel& across,
                                                 int64_t j, int64_t rows) {
    const double* left = reinterpret_cast<const double*>(down.vector(i));
    const Doubles* right = across.vector(j);
    Doubles* sums = &sums_[i * kWidth * pitch_ + j];
    const int64_t pitch = pitch_;
#pragma GCC unroll 24
    for (int k = 0; k < kWidth * kCount; ++k)
      __builtin_prefetch(sums + k / kCount * pitch + k % kCount);
    Doubles block[kWidth * kCount] = {};
#pragma GCC unroll 2
    for (; rows > 0; --rows, left += kStripVectors * kWidth, right += kStripVectors) {
#pragma GCC unroll 24
      for (int k = 0; k < kWidth * kCount; ++k)
        block[k] = mad_quickly(splat<Doubles>(left[k / kCount]), right[k % kCount], block[k]);
    }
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
        threads_(threads_for_products(table.rows, table.columns, table.columns, host)) {
    for (int64_t down = 0; down < panels_; ++down) {
      for (int64_t across = 0; across <= down; ++across) squares_.push_back({down, across});
    }
    const int64_t wanted = panels_ == 1 ? threads_ : ceil_div(4 * threads_, std::ssize(squares_));
    parts_ = smaller(wanted, ceil_div(table.rows, kProductRows));
    products_.resize(squares_.size() * parts_);
    sums_.resize(parts_ * table.columns);
  }

  void run(double* mean, double* covariance) {
    // Which thread takes a task has no effect on the result.
    share_out(host_, threads_, std::ssize(products_), [&](int64_t task) { sum_part(task); });
    for (int64_t i = 0; i < table_.columns; ++i) {
      double sum = 0;
      for (int64_t part = 0; part < parts_; ++part) sum += sums_[part * table_.columns + i];
      mean[i] = sum / table_.rows;
    }
    share_out(host_, threads_, std::ssize(squares_),
              [&](int64_t square) { conclude(square, mean, covariance); });
  }

 private:
  struct Square {
    int64_t down, across;
  };

  int64_t columns_of(int64_t panel) const {
    return smaller(kProductColumns, table_.columns - panel * kProductColumns);
  }

  void sum_part(int64_t task) {
    const auto [i, j] = squares_[task / parts_];
    const int64_t part = task % parts_, end = table_.rows * (part + 1) / parts_;
    Panel down(table_, i * kProductColumns, columns_of(i));
    std::optional<Panel> other;
    Panel& across = i == j ? down : other.emplace(table_, j * kProductColumns, columns_of(j));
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
