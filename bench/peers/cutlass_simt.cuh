// CUTLASS's multistage SGEMM on the CUDA cores.
#include <cutlass/cutlass.h>
#include <cutlass/gemm/device/gemm.h>

using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;

template <int kTileM, int kTileN, int kWarpM, int kWarpN, int kStages>
struct Simt {
  static constexpr int kTileK = 8;
  static constexpr int kBand = 8;  // This scheduler fixes it at compile time.

  template <class T, class LayoutA, class LayoutB>
  static cutlass::Status run(const T* a, const T* b, T* c, int m, int n, int k, int /*band*/) {
    using cutlass::gemm::GemmShape;
    using Gemm = cutlass::gemm::device::Gemm<
        T, LayoutA, T, LayoutB, T, RowMajor, T, cutlass::arch::OpClassSimt, cutlass::arch::Sm80,
        GemmShape<kTileM, kTileN, kTileK>, GemmShape<kWarpM, kWarpN, kTileK>, GemmShape<1, 1, 1>,
        cutlass::epilogue::thread::LinearCombination<T, 1>,
        cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<kBand>, kStages>;
    return Gemm()({{m, n, k},
                   {a, LayoutA::packed({m, k})},
                   {b, LayoutB::packed({k, n})},
                   {c, n},
                   {c, n},
                   {1.0f, 0.0f}});
  }
};
