// Copies x and the weights into the layout that the product reads, where they do not have it already.
#include "core/conv/plan.h"
#include "core/conv/split_float.cuh"
#include "core/launch.cuh"

namespace dk {
namespace {

constexpr int kThreads = 256, kBlockPixels = 32, kBlockOctets = kThreads / kBlockPixels;

struct PackJob {
  Tensor from;
  PixelList to;
  int64_t pixels;
  int octets;  // in a pixel
  bool splits_floats;

  __host__ __device__ int64_t blocks() const { return ceil_div(pixels, kBlockPixels) * ceil_div(octets, kBlockOctets); }
};

template <class Element>
__device__ __forceinline__ void pack_block(const PackJob& job, unsigned block, int segment_channels) {
  // A warp reads along 16 pixels, and writes two octets of each: whole sectors on both sides.
  const unsigned across = ceil_div(job.octets, kBlockOctets), lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int64_t pixel = int64_t{block / across} * kBlockPixels + warp % 2 * 16 + lane / 2;
  const unsigned octet = block % across * kBlockOctets + warp / 2 * 2 + lane % 2;
  if (pixel >= job.pixels || octet >= unsigned(job.octets)) return;

  const unsigned segment_octets = ceil_div(segment_channels, kOctet), within = octet % segment_octets * kOctet;
  const unsigned height = job.from.shape[2], width = job.from.shape[3], row = unsigned(pixel) / width;
  const Element* from =
      job.from.as<Element>() + job.from.at(row / height, octet / segment_octets * segment_channels + within,
                                           row % height, unsigned(pixel) % width);
  Pack<Element, kOctet> values;
#pragma unroll
  for (int i = 0; i < kOctet; ++i)
    values[i] = within + i < unsigned(segment_channels) ? from[i * job.from.strides[1]] : Element{};
  if constexpr (sizeof(Element) == 4)
    if (job.splits_floats) values = as_bits<Pack<Element, kOctet>>(split_floats(values));
  reinterpret_cast<Pack<Element, kOctet>*>(const_cast<char*>(job.to.data) + pixel * job.to.pitch)[octet] = values;
}

template <class Element>
__global__ void __launch_bounds__(kThreads)
    pack_kernel(const __grid_constant__ PackJob weight, const __grid_constant__ PackJob x, int segment_channels) {
  let_next_kernel_start();
  const unsigned weight_blocks = weight.blocks();
  if (blockIdx.x < weight_blocks)
    pack_block<Element>(weight, blockIdx.x, segment_channels);
  else
    pack_block<Element>(x, blockIdx.x - weight_blocks, segment_channels);
}

}  // namespace

bool pack_operands(const ConvProblem& problem, const ConvPlan& plan, const Launch& launch) {
  const auto job = [](const Tensor& from, PixelList to, bool wanted, bool splits_floats) {
    const int64_t pixels = wanted ? from.shape[0] * from.shape[2] * from.shape[3] : 0;
    require(pixels <= UINT32_MAX, "the weights are too large for one launch");
    return PackJob{from, to, pixels, int(to.pitch / (kOctet * element_size(from.dtype))), splits_floats};
  };
  const PackJob weight = job(problem.weight, plan.weight, plan.packs_weight, true);
  const PackJob x = job(problem.x, plan.x, plan.packs_x, false);
  const int64_t blocks = weight.blocks() + x.blocks();
  if (blocks)
    launch_kernel(problem.x.dtype == DK_FLOAT32 ? pack_kernel<float> : pack_kernel<uint16_t>, {blocks, kThreads},
                  launch.stream, weight, x, plan.reduction.segment_channels);
  return blocks;
}

}  // namespace dk
