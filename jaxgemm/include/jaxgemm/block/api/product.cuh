// block::Product and block::Pipeline, which wrap the components of kernel/sm80_gemm.cuh.
#pragma once

#include "jaxgemm/block/api/tile.cuh"
#include "jaxgemm/block/epilogue/epilogue.cuh"
#include "jaxgemm/block/epilogue/vector_store.cuh"
#include "jaxgemm/block/sm80/multistage_mainloop.cuh"

namespace jaxgemm {

// A Pipeline is large enough for its Product's stores too.
template <class Product, int kK, int kStages>
constexpr int kPipelineBytes =
    max_of((Product::kRows + Product::kColumns) * kK * kStages * sizeof(bf16),
           Product::kThreads / kWarpSize * kBufferBytesPerWarp);

namespace block {

// Shared memory for kStages blocks of kK elements of K, of both of a Product's operands.
template <class Product, int kK = 32, int kStages = 3>
class Pipeline : public SharedStorage<kPipelineBytes<Product, kK, kStages>> {
  static_assert(is_power_of_two(kK) && kK >= 32,
                "a Pipeline's tile_k must be a power of two, and at least 32");
  static_assert(kStages >= 3, "a Pipeline needs at least 3 stages");
  static_assert(Product::kThreads > kWarpSize, "a Pipeline needs a Product of at least 2 warps");
};

// A kRows x kColumns matrix of floats in the registers of a block of exactly kThreads threads,
// whose warps form a grid over it. Each thread declares it as a local variable. It starts as zero.
template <int kRows_, int kColumns_, int kWarpsM = 2, int kWarpsN = 2>
class Product {
  using Grid = WarpGrid<kRows_, kColumns_, kWarpsM, kWarpsN>;
  using Acc = typename Grid::Acc;
  static_assert(is_power_of_two(kWarpsM) && is_power_of_two(kWarpsN) && Grid::kThreads <= 1024,
                "a Product's warps must number a power of two each way, and at most 32 in all");
  static_assert(sizeof(Acc) <= 128 * sizeof(float),
                "a thread has registers for at most 128 elements of a Product: use more warps");
  static_assert(kRows_ * kColumns_ <= 128 * 256,
                "a block has registers for at most 32768 elements of a Product");

 public:
  static constexpr int kRows = kRows_;
  static constexpr int kColumns = kColumns_;
  static constexpr int kThreads = Grid::kThreads;

  JAXGEMM_DEVICE Product() : acc_{} {
    ptx::require(ptx::thread_count() == kThreads && ptx::is_block_flat(),
                 "the block has Product::kThreads threads, in one dimension");
  }

  // Collective. Adds the product of two Tiles.
  template <class TA, int kRowsA, int kK, Layout kLayoutA,  //
            class TB, int kRowsB, int kColumnsB, Layout kLayoutB>
  JAXGEMM_DEVICE void accumulate(const Tile<TA, kRowsA, kK, kLayoutA>& a,
                                 const Tile<TB, kRowsB, kColumnsB, kLayoutB>& b) {
    static_assert(kRowsA == kRows, "A must have as many rows as the Product");
    static_assert(kColumnsB == kColumns, "B must have as many columns as the Product");
    static_assert(kK == kRowsB, "A must have as many columns as B has rows");
    using Mma = typename Multiplier<TA, TB, kK, kLayoutA, kLayoutB>::Mma;
    ptx::sync_block();
    Mma(warp(), lane())
        .template multiply<min_of(Mma::kSteps, kUnrolledSteps)>(acc_, address_of(a), address_of(b));
    ptx::sync_block();
  }

  // Collective. Adds the product of the first kRows rows of a and the first kColumns columns of b,
  // for any K. It overwrites the pipeline.
  template <class TA, Layout kLayoutA, class TB, Layout kLayoutB, int kK, int kStages>
  JAXGEMM_DEVICE void accumulate(const Matrix<TA, kLayoutA>& a, const Matrix<TB, kLayoutB>& b,
                                 Pipeline<Product, kK, kStages>& pipeline) {
    using Mma = typename Multiplier<TA, TB, kK, kLayoutA, kLayoutB>::Mma;
    using Whole = MultistageMainloop<Mma, kStages, Edges::kNowhere>;
    using Clipped = MultistageMainloop<Mma, kStages, Edges::kAnywhere>;
    static_assert(Whole::Memory::kBytes <= sizeof(pipeline));
    ptx::require(a.columns == b.rows, "A has as many columns as B has rows");
    ptx::sync_block();
    if (a.columns <= 0) return;

    // K is a single slab, and an empty Divisor puts every block in slab 0.
    using T = const typename Mma::TA;
    const decltype(Whole::operands) operands{as_tensor<T>(a), as_tensor<T>(b), Divisor{}};
    const Work work{.k_end = (a.columns - 1) / kK + 1};
    Mma mma(warp(), lane());
    const typename Whole::Memory stages{address_of(pipeline)};
    const bool is_whole =
        operands.is_aligned() && a.rows >= kRows && b.columns >= kColumns && a.columns % kK == 0;
    // The usual loop must come first: see MultistageMainloop::run.
    if (is_whole) Whole{operands}.run_aligned(acc_, work, mma, stages);
    if (!ptx::opaque(is_whole)) Clipped{operands}.run(acc_, work, mma, stages);
    ptx::sync_block();
  }

  // Calls `visit(row, column, value)` for each element that this thread holds. `value` is a
  // `float&`. Which thread holds which is unspecified, but is the same in Products of one type.
  template <class Function>
  JAXGEMM_DEVICE void for_each(Function visit) {
    for_each_pair(acc_, [&](int row, int column, float& left, float& right) {
      visit(row, column, left);
      visit(row, column + 1, right);
    });
  }

  // A const Product passes `value` as a `float`.
  template <class Function>
  JAXGEMM_DEVICE void for_each(Function visit) const {
    for_each_pair(acc_, [&](int row, int column, const float left, const float right) {
      visit(row, column, left);
      visit(row, column + 1, right);
    });
  }

  // Collective. Rounds the sums to T, and writes them to a Tile.
  template <class T, int kTileRows, int kTileColumns, Layout kLayout>
  JAXGEMM_DEVICE void store(Tile<T, kTileRows, kTileColumns, kLayout>& tile) const {
    static_assert(kTileRows == kRows && kTileColumns == kColumns,
                  "the Tile must have the Product's shape");
    ptx::sync_block();
    for_each_pair(acc_, [&](int row, int column, float left, float right) {
      if constexpr (kLayout == Layout::kRowMajor && kIsHalf<Native<T>>) {
        const uint32_t offset = TileOrder<T, kRows, kColumns, kLayout>::offset(row, column);
        ptx::store_shared(address_of(tile) + offset, pair_to_bits<Native<T>>(left, right));
      } else {
        tile.set(row, column, left);
        tile.set(row, column + 1, right);
      }
    });
    ptx::sync_block();
  }

  // Collective. Rounds to T, and writes the first rows and columns of a matrix element by element.
  template <class T, Layout kLayout>
  JAXGEMM_DEVICE void store(const Matrix<T, kLayout>& matrix) const {
    ptx::sync_block();
    for_each_pair(acc_, [&](int row, int column, float left, float right) {
      matrix.set(row, column, left);
      matrix.set(row, column + 1, right);
    });
    ptx::sync_block();
  }

  // Collective. Stores faster, because a row-major matrix gets whole rows. They pass through
  // `scratch`, which is a Pipeline or a Tile and is overwritten.
  template <class T, Layout kLayout, int kBytes>
  JAXGEMM_DEVICE void store(const Matrix<T, kLayout>& matrix,
                            SharedStorage<kBytes>& scratch) const {
    static_assert(!kIsSame<T, const T>, "a Matrix of const elements cannot be written");
    static_assert(kBytes >= kThreads / kWarpSize * kBufferBytesPerWarp,
                  "a store needs 2 KiB of scratch for each warp");
    if constexpr (kLayout == Layout::kColumnMajor) {
      store(matrix);
    } else {
      using OwnSubtile = Subtile<Native<T>>;
      const auto tensor = as_tensor<Native<T>>(matrix);
      ptx::sync_block();
      if (tensor.is_aligned() && min_of(matrix.columns, kColumns) % kChunkElements<T> == 0) {
        send(VectorStore<OwnSubtile, true>{.tensor = tensor}, address_of(scratch));
      } else {
        send(ClippedStore<OwnSubtile, kClippedRows>{.tensor = tensor}, address_of(scratch));
      }
      ptx::sync_block();
    }
  }

 private:
  static constexpr int kUnrolledSteps = 8;

  template <class TA, class TB, int kK, Layout kLayoutA, Layout kLayoutB>
  struct Multiplier {
    static_assert(kIsHalf<Native<TA>> && kIsSame<Native<TA>, Native<TB>>,
                  "the operands must both be bf16, or both be f16");
    // The kernels take B as N x K, which swaps its layout.
    using A = OperandTile<Native<TA>, kRows, kK, kLayoutA == Layout::kColumnMajor>;
    using B = OperandTile<Native<TB>, kColumns, kK, kLayoutB == Layout::kRowMajor>;
    using Mma = WarpMma<A, B, kWarpsM, kWarpsN>;
  };

  static JAXGEMM_DEVICE int warp() { return ptx::thread_index() / kWarpSize; }
  static JAXGEMM_DEVICE int lane() { return ptx::thread_index() % kWarpSize; }

  // Calls `visit(row, column, left, right)` for this thread's pairs of neighbours in a row.
  template <class MaybeConstAcc, class Function>
  static JAXGEMM_DEVICE void for_each_pair(MaybeConstAcc& acc, Function visit) {
    const WarpOrigin origin = Grid::origin(warp());
    const int row = origin.row + lane_row(lane());
    const int column = origin.column + lane_column(lane());
#pragma unroll
    for (int strip = 0; strip < Acc::kStrips; ++strip) {
#pragma unroll
      for (int i = 0; i < Acc::kValuesPerStrip; i += 2) {
        visit(row + strip * Acc::kStripPitch + value_row(i), column + value_column(i),
              acc.values[strip][i], acc.values[strip][i + 1]);
      }
    }
  }

  template <class Store>
  JAXGEMM_DEVICE void send(const Store& store, SharedAddress scratch) const {
    const Epilogue<Fusion<Identity>, Storing<Store>> epilogue{{}, {{store}}};
    auto writers = epilogue.start(scratch, warp());
    epilogue.run(acc_, Work{}, Grid::origin(warp()), writers);
    epilogue.finish();
  }

  Acc acc_;
};

}  // namespace block
}  // namespace jaxgemm
