// The product of two tiles in shared memory, on wgmma where the code is compiled for Hopper and on mma.sync elsewhere.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>
#include <cute/tensor.hpp>

#include "core/conv/tile.cuh"

namespace dk {

// A row holds 64 halves, or twice over the high and then the low parts of 16 floats.
template <class ConvTile>
class TileProduct {
  using T = typename ConvTile::T;
  static constexpr int kRows = ConvTile::kRows, kColumns = ConvTile::kColumns;
  using Element = std::conditional_t<std::is_same_v<T, __half>, cute::half_t, cute::bfloat16_t>;

  DK_INLINE static constexpr auto make_mma() {
    using namespace cute;
    constexpr int kDown = kRows / 64, kAcross = kConvThreads / 128 / kDown;
#ifdef CUTE_ARCH_MMA_SM90A_ENABLED
    using WarpgroupTile = Shape<_64, Int<kColumns / kAcross>, _64>;
    return make_tiled_mma(GMMA::ss_op_selector<Element, Element, float, WarpgroupTile>(),
                          Layout<Shape<Int<kDown>, Int<kAcross>, _1>>{});
#else
    using Atom =
        std::conditional_t<std::is_same_v<T, __half>, SM80_16x8x16_F32F16F16F32_TN, SM80_16x8x16_F32BF16BF16F32_TN>;
    return make_tiled_mma(Atom{}, Layout<Shape<Int<2 * kDown>, Int<2 * kAcross>, _1>>{},
                          Tile<Int<32 * kDown>, Int<32 * kAcross>, _16>{});
#endif
  }

  template <int kLines>
  __device__ __forceinline__ static auto tile(char* address) {
    using namespace cute;
    return make_tensor(make_smem_ptr(reinterpret_cast<Element*>(address)),
                       tile_to_shape(GMMA::Layout_K_SW128_Atom<Element>{}, Shape<Int<kLines>, _64>{}));
  }

  // Calls multiply(block of A, block of B) for the blocks of 16 columns whose products count.
  template <class Multiply>
  __device__ __forceinline__ static void for_each_term(Multiply multiply) {
#pragma unroll
    for (int block = 0; block < 4; block += sizeof(T) / 2) {
      multiply(block, block);
      if constexpr (sizeof(T) == 4) multiply(block + 1, block), multiply(block, block + 1);
    }
  }

  using Mma = decltype(make_mma());
  using TileShape = cute::Shape<cute::Int<kRows>, cute::Int<kColumns>>;
  decltype(cute::partition_fragment_C(Mma{}, TileShape{})) sums_;
  // Shuffled so that the compiler knows it is uniform, and keeps the descriptors in uniform registers.
  const unsigned warpgroup_ = uniform(threadIdx.x / 128);

 public:
  __device__ __forceinline__ TileProduct() { cute::clear(sums_); }

  // Each thread calls this between writing to the tiles and the barrier before start().
  __device__ __forceinline__ static void publish_tiles() {
#ifdef CUTE_ARCH_MMA_SM90A_ENABLED
    cute::tma_store_fence();
#endif
  }

  // The tiles are in use until finish() returns.
  __device__ __forceinline__ void start(char* a_address, char* b_address) {
    using namespace cute;
    Mma mma;
    const auto a_tile = tile<kRows>(a_address);
    const auto b_tile = tile<kColumns>(b_address);
#ifdef CUTE_ARCH_MMA_SM90A_ENABLED
    const auto slice = mma.get_slice(warpgroup_ * 128);
    const auto a = slice.make_fragment_A(slice.partition_A(a_tile));
    const auto b = slice.make_fragment_B(slice.partition_B(b_tile));
    warpgroup_fence_operand(sums_);
    warpgroup_arrive();
    for_each_term([&](int i, int j) { gemm(mma, a(_, _, i), b(_, _, j), sums_); });
    warpgroup_commit_batch();
#else
    const auto slice = mma.get_slice(threadIdx.x);
    auto a = slice.partition_fragment_A(a_tile);
    auto b = slice.partition_fragment_B(b_tile);
    const auto a_copy = make_tiled_copy_A(Copy_Atom<SM75_U32x4_LDSM_N, Element>{}, mma);
    const auto b_copy = make_tiled_copy_B(Copy_Atom<SM75_U32x4_LDSM_N, Element>{}, mma);
    const auto a_slice = a_copy.get_slice(threadIdx.x);
    const auto b_slice = b_copy.get_slice(threadIdx.x);
    for_each_term([&](int i, int j) {
      copy(a_copy, a_slice.partition_S(a_tile)(_, _, i), a_slice.retile_D(a)(_, _, i));
      copy(b_copy, b_slice.partition_S(b_tile)(_, _, j), b_slice.retile_D(b)(_, _, j));
      gemm(mma, a(_, _, i), b(_, _, j), sums_);
    });
#endif
  }

  // Waits for all but the last kRunning products.
  template <int kRunning = 0>
  __device__ __forceinline__ void finish() {
#ifdef CUTE_ARCH_MMA_SM90A_ENABLED
    cute::warpgroup_wait<kRunning>();
    cute::warpgroup_fence_operand(sums_);
#endif
  }

  // Calls visit(row, column, sums) for this thread's pairs of columns among the kCount from `first`.
  template <int kCount, class Visit>
  __device__ __forceinline__ void for_each_pair(int first, Visit visit) const {
    const auto places = Mma{}.get_slice(threadIdx.x).partition_C(cute::make_identity_tensor(TileShape{}));
#pragma unroll
    for (int i = 0; i < cute::size(decltype(sums_){}); i += 2) {
      const unsigned column = cute::get<1>(places(i));
      if (column / kCount == unsigned(first) / kCount)
        visit(int(cute::get<0>(places(i))), column, float2{sums_(i), sums_(i + 1)});
    }
  }
};

}  // namespace dk
