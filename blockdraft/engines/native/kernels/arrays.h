// NumPy arrays at the boundary. Whatever the kernels index by is checked here, or where it is first known.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <stdexcept>
#include <string>

#include "program.h"

namespace blockdraft {

namespace nb = nanobind;

using Array = nb::ndarray<nb::ro, nb::device::cpu>;
template <class T>
using Vector = nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

constexpr Size kMaxSize = 1 << 24;  // of any axis, so that no product of sizes overflows
constexpr Size kAny = -1;

inline void require(bool condition, const char* fault) {
    if (!condition) throw std::invalid_argument(fault);
}

inline Table as_table(const Array& array) {
    constexpr nb::dlpack::dtype kHalf{static_cast<uint8_t>(nb::dlpack::dtype_code::Float), 16, 1};
    const auto type = array.dtype();
    require(array.ndim() == 2 && (type == nb::dtype<float>() || type == kHalf || type == nb::dtype<int8_t>()),
            "a weight is not a matrix of a known type");
    const Format format = type == kHalf                ? Format::fp16
                          : type == nb::dtype<float>() ? Format::fp32
                                                       : Format::int8;
    const Table table{array.data(),         format,          Size(array.shape(0)),
                      Size(array.shape(1)), array.stride(0), array.stride(1)};
    require(0 < std::min(table.rows, table.columns) && std::max(table.rows, table.columns) < kMaxSize,
            "a weight is empty or too large");
    require(format == Format::int8 || table.column_step == 1 || table.columns == 1,
            "a weight's rows are not contiguous");
    require(reinterpret_cast<uintptr_t>(table.data) % array.itemsize() == 0, "a weight is misaligned");
    return table;
}

// A copy that is padded with zeros, or only zeros if there is no array.
inline Buffer<float> padded(const std::optional<Vector<float>>& array, Size size) {
    Buffer<float> copy(round_up(size, kPadding));
    require(!array || Size(array->size()) == size, "a vector does not have its layer's width");
    if (array) std::memcpy(copy.data(), array->data(), size * sizeof(float));
    return copy;
}

// One of a run's tensors, [rows, columns, width], or none.
template <class T>
class Cells {
  public:
    // `columns` may be kAny.
    Cells(const nb::dict& arrays, const char* name, Size rows, Size columns) {
        if (!arrays.contains(name)) return;
        const bool fits = nb::try_cast(arrays[name], array_, false) && array_.ndim() >= 2 &&
                          array_.ndim() <= 3 && Size(array_.shape(0)) == rows &&
                          (columns == kAny || Size(array_.shape(1)) == columns);
        if (!fits) throw std::invalid_argument(std::string(name) + " has the wrong type or shape");
        require(reinterpret_cast<uintptr_t>(array_.data()) % sizeof(T) == 0, "a tensor is misaligned");
        this->columns = Size(array_.shape(1)), width = array_.ndim() == 3 ? Size(array_.shape(2)) : 1;
    }

    explicit operator bool() const { return array_.is_valid(); }
    T* at(Size row, Size column) const {
        return width ? array_.data() + (row * columns + column) * width : nullptr;
    }
    std::span<T> list(Size row, Size column) const { return {at(row, column), size_t(width)}; }

    Size columns = 0, width = 0;

  private:
    nb::ndarray<T, nb::c_contig, nb::device::cpu> array_;
};

}  // namespace blockdraft
