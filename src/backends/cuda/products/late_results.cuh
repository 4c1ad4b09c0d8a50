// A tile's epilogue, done a piece at a time while the tensor cores multiply the next tile.
//
// The sums wait in half their registers, rounded to 16 bits. So an activation or a gate sees the rounded product, as
// it does in PyTorch. A gate must have an activation. There is no residual: with no registers left to load it early, a
// piece would wait for it.
#pragma once

#include "backends/cuda/products/activations.cuh"
#include "backends/cuda/products/product.h"

namespace headrace::cuda {

// One thread's share: two rows, eight apart, of kBands vectors each.
template <class T, int kBands>
class LateResults {
 public:
  // A piece is two vectors of one row, half a tile apart, as a value and its gate are.
  static constexpr int kPieces = kBands;

  __device__ __forceinline__ explicit LateResults(const Product& product) : product_(product) {}

  // Takes the place of the thread's first result, and how many rows and columns there are from it on.
  __device__ __forceinline__ void begin(T* address, int rows, int columns) {
    address_ = address;
    rows_ = rows;
    columns_ = columns;
  }

  __device__ __forceinline__ Vector<T>& at(int row, int band) {
    return pieces_[band % (kBands / 2) * 2 + row][band / (kBands / 2)];
  }

  __device__ __forceinline__ void store_piece(int number) const {
    Piece piece;
    fetch<0, kPieces>(piece, number);
    if (product_.gated) {
      gate(piece);
    } else {
      activate(piece);
      store_vector(piece[1], number, kBands / 2);
    }
    store_vector(piece[0], number, 0);
  }

  __device__ __forceinline__ void store_all() const {
#pragma unroll 1
    for (int number = 0; number < kPieces; ++number) store_piece(number);
  }

 private:
  using Piece = Vector<T>[2];
  static constexpr int kWords = Vector<T>::kWords;

  // Registers cannot be indexed, so this branches.
  template <int kFirst, int kCount>
  __device__ __forceinline__ void fetch(Piece& piece, int number) const {
    if constexpr (kCount == 1) {
#pragma unroll
      for (int i = 0; i < 2 * kWords; ++i) {
        asm volatile("mov.b32 %0, %1;"
                     : "=r"(piece[i / kWords].words[i % kWords])
                     : "r"(pieces_[kFirst][i / kWords].words[i % kWords]));
      }
    } else if (number < kFirst + kCount / 2) {
      fetch<kFirst, kCount / 2>(piece, number);
    } else {
      fetch<kFirst + kCount / 2, kCount / 2>(piece, number);
    }
  }

  __device__ __forceinline__ void gate(Piece& piece) const {
    with_activation<T, true>(product_.activation, [&](auto function) {
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        const float2 values = unpack_pair<T>(piece[0].words[i]), gates = unpack_pair<T>(piece[1].words[i]);
        piece[0].words[i] = pack_pair<T>(values.x * function(gates.x), values.y * function(gates.y));
      }
    });
  }

  __device__ __forceinline__ void activate(Piece& piece) const {
    with_activation<T, false>(product_.activation, [&](auto function) {
#pragma unroll
      for (int i = 0; i < 2 * kWords; ++i) {
        uint32_t& word = piece[i / kWords].words[i % kWords];
        const float2 values = unpack_pair<T>(word);
        word = pack_pair<T>(function(values.x), function(values.y));
      }
    });
  }

  __device__ __forceinline__ void store_vector(const Vector<T>& vector, int number, int first_band) const {
    const int row = number % 2 * 8, column = (first_band + number / 2) * kBandColumns;
    if (row < rows_ && column < columns_) vector.store(address_ + row * product_.result_strides.x + column);
  }

  const Product& product_;
  Piece pieces_[kPieces] = {};
  T* address_ = nullptr;
  int rows_ = 0, columns_ = 0;
};

}  // namespace headrace::cuda
